//! Row digests, by which a topic is compared with its table.
//!
//! A digest hashes each value's canonical form, which is PostgreSQL's text with two exceptions: a float is its bits,
//! and a decimal or money is a plain number without trailing zeros. A decoder derives that form from a record's bytes.
//! [`TextDigester`] derives it from the table's text, and must call no encoder and no parser in `text`, or a bug there
//! would affect both sides equally.
//!
//! A digest is a sum over the columns that are not null, so it does not depend on their order or on added null columns.
//! It is keyed with a secret of the process, so two rows that collide in one process do not in the next.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::fields::SchemaField;
use super::operation::Op;
use super::text::utf8::escape_invalid_utf8;
use crate::error::Result;
use crate::model::column_type::ColumnType;
use crate::model::row::Cell;

/// A record's value with a digest in place of each row.
#[derive(Clone, Copy)]
pub struct ValueSummary {
    pub op: Op,
    pub before_digest: Option<u64>,
    pub after_digest: Option<u64>,
    pub commit_ms: i64,
    pub xid: Option<u32>,
    pub has_reread: bool,
    pub has_missing: bool,
}

/// It is random, and never leaves the process's memory.
#[inline]
pub fn get_hash_secret() -> u64 {
    static SECRET: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(()));
    *SECRET
}

/// Computes the digest that a table's row must have in its topic.
pub struct TextDigester {
    /// Each with its seed.
    fields: Vec<(SchemaField, u64)>,
    buffer: Vec<u8>,
}

impl TextDigester {
    /// `fields` are those of the table's value encoder.
    pub fn new(fields: &[SchemaField]) -> Self {
        Self { fields: fields.iter().map(|field| (field.clone(), compute_seed(field))).collect(), buffer: Vec::new() }
    }

    /// It fails only if `row` has too few cells.
    pub fn compute_digest(&mut self, row: &[Cell]) -> Result<u64> {
        let mut digest = 0u64;
        for (field, seed) in &self.fields {
            let Cell::Text(text) = field.get_cell(row)? else { continue };
            let (text, mask) = field.column.split_transform(text);
            digest = digest.wrapping_add(match mask {
                None => hash_text(&field.column.column_type, text, *seed, &mut self.buffer),
                Some(transform) => transform.apply_to_text(text, |parts| {
                    self.buffer.clear();
                    parts.iter().for_each(|part| self.buffer.extend_from_slice(part));
                    hash_scalar(&self.buffer, *seed)
                }),
            });
        }
        Ok(digest)
    }
}

/// Hashes the column's name and type, such that widening the type keeps the seed.
pub(super) fn compute_seed(field: &SchemaField) -> u64 {
    let description = format!("{}\0{:?}", field.column.name, to_widest_type(&field.column.column_type));
    xxh3_64_with_seed(description.as_bytes(), get_hash_secret())
}

/// A schema does not distinguish money from a decimal, or a box from text.
fn to_widest_type(ty: &ColumnType) -> ColumnType {
    match ty {
        ColumnType::Int => ColumnType::Long,
        ColumnType::Box => ColumnType::Text,
        ColumnType::Decimal(_, scale) => ColumnType::Decimal(u16::MAX, *scale),
        ColumnType::Money(scale) => ColumnType::Decimal(u16::MAX, (*scale).into()),
        ColumnType::Array(element) => ColumnType::from_element(to_widest_type(element)),
        other => other.clone(),
    }
}

/// An array's hash starts as its seed, and each element's hash is the seed of the next.
#[inline]
pub(super) fn hash_scalar(canonical_form: &[u8], seed: u64) -> u64 {
    xxh3_64_with_seed(canonical_form, seed)
}

pub(super) fn hash_null_element(seed: u64) -> u64 {
    hash_scalar(b"", !seed)
}

pub(super) fn trim_fraction_zeros(mut number: &[u8]) -> &[u8] {
    if number.contains(&b'.') {
        while let [rest @ .., b'0'] = number {
            number = rest;
        }
    }
    number.strip_suffix(b".").unwrap_or(number)
}

/// Hashes a value that PostgreSQL printed. A decoder uses it for the text in `unfit`.
pub(super) fn hash_text(ty: &ColumnType, text: &[u8], seed: u64, buffer: &mut Vec<u8>) -> u64 {
    let text_as_str = || str::from_utf8(text).ok();
    let hash = match ty {
        ColumnType::Text | ColumnType::Box if !text.is_ascii() => {
            Some(hash_scalar(escape_invalid_utf8(text).as_bytes(), seed))
        }
        ColumnType::Float => {
            text_as_str().and_then(|text| Some(hash_scalar(&text.parse::<f32>().ok()?.to_le_bytes(), seed)))
        }
        ColumnType::Double => {
            text_as_str().and_then(|text| Some(hash_scalar(&text.parse::<f64>().ok()?.to_le_bytes(), seed)))
        }
        ColumnType::Decimal(..) => Some(hash_scalar(trim_fraction_zeros(text), seed)),
        ColumnType::Money(scale) => text_as_str().map(|text| hash_scalar(normalize_money(text, *scale, buffer), seed)),
        ColumnType::Array(element_type) => hash_array(element_type, text, seed, buffer),
        _ => None,
    };
    hash.unwrap_or_else(|| hash_scalar(text, seed))
}

/// Removes the locale's currency symbol and separators.
fn normalize_money<'a>(text: &str, scale: u8, buffer: &'a mut Vec<u8>) -> &'a [u8] {
    let digits = text.bytes().filter(u8::is_ascii_digit).skip_while(|&digit| digit == b'0');
    buffer.clear();
    buffer.extend(text.contains(['-', '(', '\u{2212}']).then_some(b'-'));
    buffer.extend(std::iter::repeat_n(b'0', (usize::from(scale) + 1).saturating_sub(digits.clone().count())));
    buffer.extend(digits);
    buffer.insert(buffer.len() - usize::from(scale), b'.');
    trim_fraction_zeros(buffer)
}

/// None for an array with explicit bounds or several dimensions.
fn hash_array(element_type: &ColumnType, text: &[u8], seed: u64, buffer: &mut Vec<u8>) -> Option<u64> {
    let body = text.strip_prefix(b"{")?.strip_suffix(b"}")?;
    let delimiter = element_type.get_array_delimiter();
    let mut bytes = body.iter().copied().chain((!body.is_empty()).then_some(delimiter));
    let (mut hash, mut is_in_quotes, mut has_quotes, mut element_buffer) = (seed, false, false, Vec::new());
    buffer.clear();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => (is_in_quotes, has_quotes) = (!is_in_quotes, true),
            b'\\' => buffer.push(bytes.next()?),
            b'{' if !is_in_quotes => return None,
            _ if byte == delimiter && !is_in_quotes => {
                let is_null = !std::mem::take(&mut has_quotes) && buffer == b"NULL";
                hash = if is_null {
                    hash_null_element(hash)
                } else {
                    hash_text(element_type, buffer, hash, &mut element_buffer)
                };
                buffer.clear();
            }
            _ => buffer.push(byte),
        }
    }
    (!is_in_quotes).then_some(hash)
}
