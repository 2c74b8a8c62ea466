//! Writes Connect values as Kafka Connect's `StringConverter` does: `7`, `[a, b]` or `Struct{id=7,region=eu}`.
//!
//! Bytes are written as they are, like `ByteArrayConverter`. `StringConverter` prints an object's address for them.

use std::borrow::Cow;

use super::schema::{ConnectField, ConnectSchema};
use super::sink::{CollectionKind, ValueSink};
use crate::message::text::decimal::UnscaledDecimal;
use crate::message::text::java_number::{
    format_java_decimal, format_java_double, format_java_float, format_java_integer,
};
use crate::message::text::utf8::escape_invalid_utf8;

pub const STRUCT_PREFIX: &str = "Struct{";

pub struct StringSink;

impl ValueSink for StringSink {
    const OMITS_NULL_FIELDS: bool = true;

    fn write_null(_: &ConnectSchema, out: &mut Vec<u8>) {
        out.extend_from_slice(b"null");
    }

    fn write_boolean(value: bool, out: &mut Vec<u8>) {
        out.extend_from_slice(if value { b"true" } else { b"false" });
    }

    fn write_integer(value: i64, out: &mut Vec<u8>) {
        format_java_integer(value, out);
    }

    fn write_float(value: f32, out: &mut Vec<u8>) {
        format_java_float(value, out);
    }

    fn write_double(value: f64, out: &mut Vec<u8>) {
        format_java_double(value, out);
    }

    fn write_string(text: &[u8], out: &mut Vec<u8>) {
        out.extend_from_slice(escape_invalid_utf8(text).as_bytes());
    }

    fn finish_string(start: usize, out: &mut Vec<u8>) {
        if let Cow::Owned(valid) = escape_invalid_utf8(&out[start..]) {
            out.splice(start.., valid.into_bytes());
        }
    }

    fn finish_bytes(_: usize, _: &mut Vec<u8>) {}

    fn write_decimal(unscaled: &UnscaledDecimal, scale: u16, _: bool, out: &mut Vec<u8>) {
        format_java_decimal(unscaled, scale, out);
    }

    fn begin_struct(out: &mut Vec<u8>) {
        out.extend_from_slice(STRUCT_PREFIX.as_bytes());
    }

    fn begin_field(field: &ConnectField, is_first: bool, out: &mut Vec<u8>) {
        out.extend((!is_first).then_some(b','));
        out.extend_from_slice(field.get_name().as_bytes());
        out.push(b'=');
    }

    fn end_struct(out: &mut Vec<u8>) {
        out.push(b'}');
    }

    fn begin_collection(kind: CollectionKind, out: &mut Vec<u8>) {
        out.push(if kind == CollectionKind::Array { b'[' } else { b'{' });
    }

    fn begin_item(_: CollectionKind, is_first: bool, out: &mut Vec<u8>) {
        out.extend_from_slice(if is_first { b"" } else { b", " });
    }

    fn begin_map_value(_: CollectionKind, out: &mut Vec<u8>) {
        out.push(b'=');
    }

    fn end_collection(kind: CollectionKind, _: usize, _: usize, out: &mut Vec<u8>) {
        out.push(if kind == CollectionKind::Array { b']' } else { b'}' });
    }
}
