//! The operations by which an encoding receives a Connect value. Each appends to `out`, and none has other state, so a
//! partial value is discarded by truncating `out`.

use super::schema::{ConnectField, ConnectSchema};
use crate::message::text::decimal::UnscaledDecimal;

#[derive(Clone, Copy, PartialEq)]
pub enum CollectionKind {
    Array,
    /// A map whose keys are strings.
    StringMap,
    /// Any other map, which Connect's converters write as an array of pairs.
    PairMap,
}

pub trait ValueSink {
    /// Whether a struct's null fields are left out.
    const OMITS_NULL_FIELDS: bool = false;
    /// Whether copying the last record's `source` is faster than encoding it.
    const CACHES_SOURCE: bool = false;

    fn write_null(schema: &ConnectSchema, out: &mut Vec<u8>);
    /// Precedes each value that is not null, including items, map keys and map values.
    fn begin_value(_schema: &ConnectSchema, _out: &mut Vec<u8>) {}

    fn write_boolean(value: bool, out: &mut Vec<u8>);
    fn write_integer(value: i64, out: &mut Vec<u8>);
    fn write_float(value: f32, out: &mut Vec<u8>);
    fn write_double(value: f64, out: &mut Vec<u8>);
    /// `text` can be invalid UTF-8.
    fn write_string(text: &[u8], out: &mut Vec<u8>);
    /// Replaces the text at `out[start..]`, which can be invalid UTF-8, by its encoding as a string.
    fn finish_string(start: usize, out: &mut Vec<u8>);
    /// Replaces the bytes at `out[start..]` by their encoding.
    fn finish_bytes(start: usize, out: &mut Vec<u8>);

    fn write_decimal(unscaled: &UnscaledDecimal, _scale: u16, _is_json_number: bool, out: &mut Vec<u8>) {
        Self::write_bytes_with(out, |out| unscaled.append_bytes(out));
    }

    fn begin_struct(_out: &mut Vec<u8>) {}
    fn begin_field(_field: &ConnectField, _is_first: bool, _out: &mut Vec<u8>) {}
    fn end_struct(_out: &mut Vec<u8>) {}

    fn begin_collection(_kind: CollectionKind, _out: &mut Vec<u8>) {}
    /// Precedes an array's item, or a map's key.
    fn begin_item(_kind: CollectionKind, _is_first: bool, _out: &mut Vec<u8>) {}
    /// Between a map's key and its value.
    fn begin_map_value(_kind: CollectionKind, _out: &mut Vec<u8>) {}
    fn end_item(_kind: CollectionKind, _out: &mut Vec<u8>) {}
    /// `start` is the length that `out` had before `begin_collection`.
    fn end_collection(kind: CollectionKind, start: usize, item_count: usize, out: &mut Vec<u8>);

    /// Writes what `append_text` appends as a string.
    #[inline]
    fn write_string_with<T>(out: &mut Vec<u8>, append_text: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let start = out.len();
        let result = append_text(out);
        Self::finish_string(start, out);
        result
    }

    /// Writes what `append_bytes` appends as bytes.
    #[inline]
    fn write_bytes_with<T>(out: &mut Vec<u8>, append_bytes: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let start = out.len();
        let result = append_bytes(out);
        Self::finish_bytes(start, out);
        result
    }
}
