//! Writes the types of hstore, PostGIS and pgvector as Debezium does. A map's entries are in the order of the Java
//! `HashMap` from which Debezium writes them.

use super::compound::{CollectionWriter, StructWriter};
use super::schema::{ConnectSchema, ConnectType};
use super::sink::ValueSink;
use crate::message::text::array::{ArrayElement, take_element, unescape_element};
use crate::message::text::binary::append_decoded_hex;
use crate::message::text::scalar::{parse_float, parse_integer};
use crate::message::text::utf8::escape_invalid_utf8;

const DEFAULT_HASH_MAP_CAPACITY: usize = 16;
/// In the type word of extended well-known binary, it says that an SRID follows.
const SRID_FLAG: u32 = 0x2000_0000;

pub fn write_hstore_as_json<S: ValueSink>(text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let object: serde_json::Map<_, _> =
        parse_hstore(text)?.into_iter().map(|(key, value)| (key, value.into())).collect();
    S::write_string_with(out, |out| serde_json::to_writer(out, &object).ok())
}

pub fn write_hstore_as_map<S: ValueSink>(schema: &ConnectSchema, text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let mut entries = CollectionWriter::<S>::new(schema, out);
    for (key, value) in parse_hstore(text)? {
        entries.write_string_entry(key.as_bytes(), value.as_deref().map(str::as_bytes), out);
    }
    entries.end_collection(out);
    Some(())
}

/// Parses `"a"=>"1", "b"=>NULL`, whose strings are quoted like an array's elements.
fn parse_hstore(mut text: &[u8]) -> Option<Vec<(String, Option<String>)>> {
    let take_string = |text: &mut &[u8]| {
        let mut unescaped = Vec::new();
        match take_element(text, b',')? {
            ArrayElement::Null => return Some(None),
            ArrayElement::Plain(escaped) => unescaped.extend_from_slice(escaped),
            ArrayElement::Escaped(escaped) => unescape_element(escaped, &mut unescaped),
        }
        Some(Some(escape_invalid_utf8(&unescaped).into_owned()))
    };
    let mut entries = Vec::new();
    while !text.is_empty() {
        if !entries.is_empty() {
            text = text.strip_prefix(b", ")?;
        }
        let key = take_string(&mut text)??;
        text = text.strip_prefix(b"=>")?;
        entries.push((key, take_string(&mut text)?));
    }
    sort_like_hash_map(&mut entries, DEFAULT_HASH_MAP_CAPACITY, |(key, _)| {
        key.encode_utf16().fold(0, |hash: u32, unit| hash.wrapping_mul(31).wrapping_add(unit.into()))
    });
    Some(entries)
}

/// `entries` are in insertion order, which a bucket keeps.
fn sort_like_hash_map<T>(entries: &mut [T], initial_capacity: usize, compute_hash_code: impl Fn(&T) -> u32) {
    let bucket_count = initial_capacity.max((entries.len() * 4).div_ceil(3)).next_power_of_two();
    entries.sort_by_cached_key(|entry| {
        let hash_code = compute_hash_code(entry);
        (hash_code ^ hash_code >> 16) as usize % bucket_count
    });
}

pub fn write_ewkb<S: ValueSink>(schema: &ConnectSchema, text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let mut header = [0; 9];
    hex::decode_to_slice(text.get(..2 * header.len())?, &mut header).ok()?;
    let [byte_order, words @ ..] = header;
    let read_word = if byte_order == 0 { u32::from_be_bytes } else { u32::from_le_bytes };
    let [type_word, srid] = [0, 1].map(|index| read_word(words.as_chunks().0[index]));
    let (mut fields, mut result) = (StructWriter::<S>::new(schema, out), None);
    fields.write_value(|_, out| result = S::write_bytes_with(out, |out| append_decoded_hex(text, out)));
    if type_word & SRID_FLAG != 0 {
        fields.write_integer((srid as i32).into());
    }
    fields.end_struct();
    result
}

/// Converts `[1,2.5]`.
pub fn write_vector<S: ValueSink>(schema: &ConnectSchema, text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let mut items = CollectionWriter::<S>::new(schema, out);
    let is_float = items.get_item_schema().kind == ConnectType::Float32;
    for number in split_list(text.strip_prefix(b"[")?.strip_suffix(b"]")?) {
        let write_number = |out: &mut Vec<u8>| {
            if is_float {
                parse_float(number).map(|value| S::write_float(value, out))
            } else {
                parse_float(number).map(|value| S::write_double(value, out))
            }
        };
        items.write_item(out, Some(write_number))??;
    }
    items.end_collection(out);
    Some(())
}

/// Converts `{1:0.5,3:2}/5`.
pub fn write_sparse_vector<S: ValueSink>(schema: &ConnectSchema, text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let parse_short = |text: &str| parse_integer(text.as_bytes()).filter(|&value| i16::try_from(value).is_ok());
    let (list, dimension_count) = str::from_utf8(text).ok()?.strip_prefix('{')?.split_once("}/")?;
    let parse_entry = |entry| {
        let (index, value) = str::from_utf8(entry).ok()?.split_once(':')?;
        Some((parse_short(index)?, value.parse::<f64>().ok()?))
    };
    let mut values: Vec<_> = split_list(list.as_bytes()).map(parse_entry).collect::<Option<_>>()?;
    sort_like_hash_map(&mut values, 1, |&(index, _)| index as u32);
    let mut fields = StructWriter::<S>::new(schema, out);
    fields.write_integer(parse_short(dimension_count)?);
    fields.write_value(|schema, out| {
        let mut entries = CollectionWriter::<S>::new(schema, out);
        for (index, value) in values {
            entries.write_entry(
                out,
                |out| S::write_integer(index, out),
                Some(|out: &mut _| S::write_double(value, out)),
            );
        }
        entries.end_collection(out);
    });
    fields.end_struct();
    Some(())
}

fn split_list(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    list.split(|&byte| byte == b',').filter(|_| !list.is_empty())
}
