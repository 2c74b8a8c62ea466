//! Converts one cell from PostgreSQL's text to a Connect value, and writes it to a sink.

use super::compound::{CollectionWriter, StructWriter};
use super::conversion::{CellConversion, DecimalForm};
use super::document::write_document;
use super::extensions::{write_ewkb, write_hstore_as_json, write_hstore_as_map, write_sparse_vector, write_vector};
use super::geometry::write_shape;
use super::schema::{CellSource, ConnectSchema};
use super::sink::ValueSink;
use super::temporal::write_temporal;
use crate::message::digest::trim_fraction_zeros;
use crate::message::text::array::{ArrayElement, parse_array, unescape_element};
use crate::message::text::binary::{append_bytea, encode_base64_in_place, encode_hex_in_place};
use crate::message::text::decimal::{UnscaledDecimal, format_decimal, parse_money, parse_numeric};
use crate::message::text::scalar::{Unfit, parse_bool, parse_float, parse_integer};
use crate::model::message_options::BinaryMode;

/// Applies the column's transform, if it has one. That never fails, so a masked column's text never reaches `unfit`.
/// After an error the caller must discard what was appended.
#[inline]
pub fn write_cell<S: ValueSink>(
    source: &CellSource,
    schema: &ConnectSchema,
    text: &[u8],
    out: &mut Vec<u8>,
) -> Result<(), Unfit> {
    S::begin_value(schema, out);
    let (text, mask) = source.column.split_transform(text);
    let Some(transform) = mask else {
        return convert_text::<S>(&source.conversion, schema, text, out);
    };
    transform.apply_to_text(text, |parts| {
        S::write_string_with(out, |out| parts.iter().for_each(|part| out.extend_from_slice(part)));
    });
    Ok(())
}

/// Writes a value that is not null, after [`ValueSink::begin_value`].
pub fn convert_text<S: ValueSink>(
    conversion: &CellConversion,
    schema: &ConnectSchema,
    text: &[u8],
    out: &mut Vec<u8>,
) -> Result<(), Unfit> {
    let result = match conversion {
        CellConversion::Temporal(temporal_type, form) => {
            return write_temporal::<S>(*temporal_type, *form, schema, text, out);
        }
        CellConversion::Text => {
            S::write_string(text, out);
            Some(())
        }
        CellConversion::Boolean => parse_bool(text).map(|value| S::write_boolean(value, out)),
        CellConversion::Integer => parse_integer(text).map(|value| S::write_integer(value, out)),
        CellConversion::Float => parse_float(text).map(|value| S::write_float(value, out)),
        CellConversion::Double => parse_float(text).map(|value| S::write_double(value, out)),
        CellConversion::Bytea(mode) => write_binary::<S>(*mode, out, |out| append_bytea(text, out)),
        CellConversion::TextAsBinary(mode) => write_binary::<S>(*mode, out, |out| {
            out.extend_from_slice(text);
            Some(())
        }),
        CellConversion::Numeric(form) => write_numeric::<S>(*form, schema, text, out),
        CellConversion::Money(form, scale) => write_money::<S>(*form, *scale, text, out),
        CellConversion::Bit => matches!(text, b"0" | b"1").then(|| S::write_boolean(text == b"1", out)),
        CellConversion::Bits => S::write_bytes_with(out, |out| append_bits(text, out)),
        CellConversion::HstoreAsJson => write_hstore_as_json::<S>(text, out),
        CellConversion::HstoreAsMap => write_hstore_as_map::<S>(schema, text, out),
        CellConversion::Shape(shape_type) => write_shape::<S>(*shape_type, schema, text, out),
        CellConversion::Ewkb => write_ewkb::<S>(schema, text, out),
        CellConversion::Vector => write_vector::<S>(schema, text, out),
        CellConversion::SparseVector => write_sparse_vector::<S>(schema, text, out),
        CellConversion::Document => str::from_utf8(text).ok().and_then(|json| write_document::<S>(schema, json, out)),
        CellConversion::Array(element, delimiter) => write_array::<S>(element, *delimiter, schema, text, out),
    };
    result.ok_or(Unfit::Other)
}

fn write_binary<S: ValueSink>(
    mode: BinaryMode,
    out: &mut Vec<u8>,
    append_bytes: impl FnOnce(&mut Vec<u8>) -> Option<()>,
) -> Option<()> {
    let start = out.len();
    append_bytes(out)?;
    match mode {
        BinaryMode::Bytes => {}
        BinaryMode::Base64 => encode_base64_in_place(start, false, out),
        BinaryMode::Base64UrlSafe => encode_base64_in_place(start, true, out),
        BinaryMode::Hex => encode_hex_in_place(start, out),
    }
    if mode == BinaryMode::Bytes {
        S::finish_bytes(start, out)
    } else {
        S::finish_string(start, out)
    }
    Some(())
}

fn write_numeric<S: ValueSink>(
    form: DecimalForm,
    schema: &ConnectSchema,
    text: &[u8],
    out: &mut Vec<u8>,
) -> Option<()> {
    let parse_unscaled = |text, scale| parse_numeric(text, u16::MAX, scale);
    match (form, text) {
        (DecimalForm::Fixed { scale, is_json_number }, _) => {
            S::write_decimal(&parse_unscaled(text, scale)?, scale, is_json_number, out);
        }
        (DecimalForm::VariableScale, _) => {
            let text = trim_fraction_zeros(text);
            let scale = text.iter().rev().position(|&byte| byte == b'.').unwrap_or(0).try_into().ok()?;
            let (unscaled, mut fields) = (parse_unscaled(text, scale)?, StructWriter::<S>::new(schema, out));
            fields.write_integer(scale.into());
            fields.write_value(|_, out| S::write_bytes_with(out, |out| unscaled.append_bytes(out)));
            fields.end_struct();
        }
        (DecimalForm::Double, _) => S::write_double(parse_float(text)?, out),
        (DecimalForm::Text(_), b"NaN") => S::write_string(b"NAN", out),
        (DecimalForm::Text(_), b"Infinity") => S::write_string(b"POSITIVE_INFINITY", out),
        (DecimalForm::Text(_), b"-Infinity") => S::write_string(b"NEGATIVE_INFINITY", out),
        (DecimalForm::Text(None), _) => S::write_string(text, out),
        (DecimalForm::Text(Some(scale)), _) => {
            let unscaled = parse_unscaled(text, scale)?;
            S::write_string_with(out, |out| format_decimal(&unscaled, scale, out));
        }
    }
    Some(())
}

fn write_money<S: ValueSink>(form: DecimalForm, currency_scale: u8, text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let (unscaled, currency_scale) = (i128::from(parse_money(text)?), u16::from(currency_scale));
    let append_text = |out: &mut Vec<u8>| format_decimal(&UnscaledDecimal::Small(unscaled), currency_scale, out);
    match form {
        DecimalForm::Fixed { scale, is_json_number } => {
            let factor = 10i128.checked_pow(scale.abs_diff(currency_scale).into())?;
            let rescaled = if scale < currency_scale {
                (unscaled + unscaled.signum() * (factor / 2)) / factor
            } else {
                unscaled.checked_mul(factor)?
            };
            S::write_decimal(&UnscaledDecimal::Small(rescaled), scale, is_json_number, out);
        }
        DecimalForm::Double => {
            let start = out.len();
            append_text(out);
            let value = parse_float(&out[start..])?;
            out.truncate(start);
            S::write_double(value, out);
        }
        DecimalForm::Text(_) | DecimalForm::VariableScale => S::write_string_with(out, append_text),
    }
    Some(())
}

fn append_bits(text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let significant_bits = &text[text.iter().take_while(|&&digit| digit == b'0').count()..];
    for digits in significant_bits.rchunks(8) {
        out.push(digits.iter().try_fold(0, |byte, digit| matches!(digit, b'0' | b'1').then(|| byte << 1 | digit & 1))?);
    }
    Some(())
}

/// An array with one unfit element is unfit as a whole.
fn write_array<S: ValueSink>(
    conversion: &CellConversion,
    delimiter: u8,
    schema: &ConnectSchema,
    text: &[u8],
    out: &mut Vec<u8>,
) -> Option<()> {
    let mut items = CollectionWriter::<S>::new(schema, out);
    let item_schema = items.get_item_schema();
    parse_array(text, delimiter, |element| {
        let convert_element =
            |text: &[u8], out: &mut Vec<u8>| convert_text::<S>(conversion, item_schema, text, out).ok();
        let is_null = matches!(element, ArrayElement::Null);
        let write_element = |out: &mut Vec<u8>| match (element, conversion) {
            (ArrayElement::Null, _) => None,
            (ArrayElement::Plain(text), _) => convert_element(text, out),
            (ArrayElement::Escaped(escaped), CellConversion::Text) => {
                S::write_string_with(out, |out| unescape_element(escaped, out));
                Some(())
            }
            (ArrayElement::Escaped(escaped), CellConversion::Bytea(_)) => {
                convert_element(escaped.strip_prefix(b"\\")?, out)
            }
            (ArrayElement::Escaped(escaped), _) => {
                let mut text = Vec::new();
                unescape_element(escaped, &mut text);
                convert_element(&text, out)
            }
        };
        items.write_item(out, (!is_null).then_some(write_element)).unwrap_or(item_schema.is_optional.then_some(()))
    })?;
    items.end_collection(out);
    Some(())
}
