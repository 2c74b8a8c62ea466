//! Writes one cell, from PostgreSQL's text to Avro bytes. Only invalid UTF-8 and a numeric of over 38 digits allocate.

use std::borrow::Cow;

use super::wire::{END_OF_BLOCKS, NULL_BRANCH, VALUE_BRANCH, insert_long, write_bytes, write_long};
use crate::message::fields::EncodedColumn;
use crate::message::text::array::{ArrayElement, parse_array, unescape_element};
use crate::message::text::binary::append_decoded_hex;
use crate::message::text::calendar::{UTC_SUFFIX, parse_date, parse_time, parse_timestamp};
use crate::message::text::decimal::{UnscaledDecimal, parse_money, parse_numeric};
use crate::message::text::scalar::{Unfit, is_uuid, parse_bool, parse_float, parse_integer, strip_bytea_prefix};
use crate::message::text::utf8::escape_invalid_utf8;
use crate::model::column_type::ColumnType;

/// Applies the column's transform, if it has one. That never fails, so a masked column's text never reaches `unfit`.
#[inline]
pub fn write_column(column: &EncodedColumn, text: &[u8], out: &mut Vec<u8>) -> Result<(), Unfit> {
    let (text, mask) = column.split_transform(text);
    let Some(transform) = mask else { return write_cell(&column.column_type, text, out) };
    transform.apply_to_text(text, |[prefix, suffix]| {
        write_long((prefix.len() + suffix.len()) as i64, out);
        out.extend_from_slice(prefix);
        out.extend_from_slice(suffix);
    });
    Ok(())
}

/// After an error the caller must discard what was appended.
#[inline]
fn write_cell(ty: &ColumnType, text: &[u8], out: &mut Vec<u8>) -> Result<(), Unfit> {
    match ty {
        ColumnType::Text | ColumnType::Box => write_string(text, out),
        ColumnType::Int => {
            write_long(parse_integer(text).filter(|&long| i32::try_from(long).is_ok()).ok_or(Unfit::Other)?, out);
        }
        ColumnType::Long => write_long(parse_integer(text).ok_or(Unfit::Other)?, out),
        ColumnType::Bool => out.push(parse_bool(text).ok_or(Unfit::Other)?.into()),
        ColumnType::Float => out.extend_from_slice(&parse_float::<f32>(text).ok_or(Unfit::Other)?.to_le_bytes()),
        ColumnType::Double => out.extend_from_slice(&parse_float::<f64>(text).ok_or(Unfit::Other)?.to_le_bytes()),
        ColumnType::Bytes => write_bytea(text, out).ok_or(Unfit::Other)?,
        ColumnType::Decimal(precision, scale) => {
            write_decimal(&parse_numeric(text, *precision, *scale).ok_or(Unfit::Other)?, out);
        }
        ColumnType::Money(_) => {
            write_decimal(&UnscaledDecimal::Small(parse_money(text).ok_or(Unfit::Other)?.into()), out)
        }
        ColumnType::Date => write_long(parse_date(text)?, out),
        ColumnType::Time => write_long(parse_time(text).ok_or(Unfit::Other)?, out),
        ColumnType::Timestamp => write_long(parse_timestamp(text, "")?, out),
        ColumnType::Timestamptz => write_long(parse_timestamp(text, UTC_SUFFIX)?, out),
        ColumnType::TimeMillis => write_long(parse_time(text).ok_or(Unfit::Other)? / 1000, out),
        ColumnType::TimestampMillis => write_long(parse_timestamp(text, "")?.div_euclid(1000), out),
        ColumnType::TimestamptzMillis => write_long(parse_timestamp(text, UTC_SUFFIX)?.div_euclid(1000), out),
        ColumnType::Uuid if is_uuid(text) => write_bytes(text, out),
        ColumnType::Uuid => return Err(Unfit::Other),
        ColumnType::Array(element_type) => write_array(element_type, text, out).ok_or(Unfit::Other)?,
    }
    Ok(())
}

#[inline]
pub fn write_string(text: &[u8], out: &mut Vec<u8>) {
    if text.is_ascii() { write_bytes(text, out) } else { write_bytes(escape_invalid_utf8(text).as_bytes(), out) }
}

fn write_bytea(text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let hex_digits = strip_bytea_prefix(text)?;
    write_long(hex_digits.len() as i64 / 2, out);
    append_decoded_hex(hex_digits, out)
}

#[inline]
fn write_decimal(unscaled: &UnscaledDecimal, out: &mut Vec<u8>) {
    unscaled.visit_bytes(|bytes| write_bytes(bytes, out));
}

/// An array with one unfit element is unfit as a whole.
fn write_array(element_type: &ColumnType, text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let start = out.len();
    let element_count =
        parse_array(text, element_type.get_array_delimiter(), |element| write_element(element_type, element, out))?;
    if element_count > 0 {
        insert_long(element_count as i64, start, out);
    }
    out.push(END_OF_BLOCKS);
    Some(())
}

fn write_element(ty: &ColumnType, element: ArrayElement, out: &mut Vec<u8>) -> Option<()> {
    out.push(if matches!(element, ArrayElement::Null) { NULL_BRANCH } else { VALUE_BRANCH });
    match element {
        ArrayElement::Null => {}
        ArrayElement::Plain(text) => write_cell(ty, text, out).ok()?,
        ArrayElement::Escaped(escaped) if matches!(ty, ColumnType::Text | ColumnType::Box) => {
            let start = out.len();
            unescape_element(escaped, out);
            if let Cow::Owned(valid) = escape_invalid_utf8(&out[start..]) {
                out.splice(start.., valid.into_bytes());
            }
            insert_long((out.len() - start) as i64, start, out);
        }
        // The only other escape is that of the backslash with which a bytea starts.
        ArrayElement::Escaped(escaped) => write_cell(ty, escaped.strip_prefix(b"\\")?, out).ok()?,
    }
    Some(())
}
