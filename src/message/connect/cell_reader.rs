//! Converts a field's JSON back to the value of its column, as PostgreSQL prints it.
//!
//! After a conversion that loses precision, the result differs from the column's text, but encodes to the same value.

use super::conversion::{CellConversion, DecimalForm, TemporalForm, TemporalRange, TemporalType, TimeUnit};
use super::provenance::strip_json_schema;
use crate::message::datum::Datum;
use crate::message::json::reader::{JsonReader, JsonToken, decode_string, find_member, parse_string};
use crate::message::text::binary::decode_base64;
use crate::message::text::calendar::{UTC_SUFFIX, format_date, format_time, format_timestamp};
use crate::message::text::decimal::{UnscaledDecimal, format_decimal};
use crate::message::text::scalar::{format_bytea, parse_float, parse_integer};
use crate::model::message_options::BinaryMode;

/// None if `json` is not a result of `conversion`, or the conversion has no inverse.
pub fn read_cell(conversion: &CellConversion, json: &[u8]) -> Option<Datum<'static>> {
    let token = JsonReader::new(json).read_token()?;
    let text = match (conversion, token) {
        (_, JsonToken::Null) => return Some(Datum::Null),
        (CellConversion::Boolean, JsonToken::Boolean(value)) => return Some(Datum::Bool(value)),
        (CellConversion::Integer, JsonToken::Number(digits)) => return parse_integer(digits).map(Datum::Long),
        (CellConversion::Float, JsonToken::Number(text) | JsonToken::String(text)) => {
            return parse_float(text).map(Datum::from_f32);
        }
        (
            CellConversion::Double | CellConversion::Numeric(DecimalForm::Double),
            JsonToken::Number(text) | JsonToken::String(text),
        ) => return parse_float(text).map(Datum::from_f64),
        (CellConversion::Array(element, delimiter), JsonToken::Array)
            if *delimiter == b',' || **element == CellConversion::Text =>
        {
            return read_list(json, |item| read_cell(element, item)).map(Datum::List);
        }
        (CellConversion::Text, JsonToken::String(escaped)) => decode_string(escaped)?,
        (CellConversion::Bit, JsonToken::Boolean(value)) => u8::from(value).to_string(),
        (CellConversion::Bits, JsonToken::String(text)) => {
            decode_base64(text)?.iter().rev().map(|byte| format!("{byte:08b}")).collect()
        }
        (CellConversion::Bytea(mode), JsonToken::String(text)) => {
            let bytes = decode_binary(*mode, text)?;
            build_text(|out| format_bytea(&bytes, out))?
        }
        (CellConversion::TextAsBinary(mode), JsonToken::String(text)) => {
            match String::from_utf8(decode_binary(*mode, text)?) {
                Ok(text) => text,
                Err(error) => build_text(|out| format_bytea(error.as_bytes(), out))?,
            }
        }
        (CellConversion::Money(DecimalForm::Double, scale), JsonToken::Number(text)) => {
            format!("{:.*}", usize::from(*scale), parse_float::<f64>(text)?)
        }
        (CellConversion::Numeric(form) | CellConversion::Money(form, _), _) => read_decimal(*form, token, json)?,
        (CellConversion::Temporal(temporal_type, TemporalForm::Count(unit, range)), JsonToken::Number(digits)) => {
            format_count(*temporal_type, *unit, *range, parse_integer(digits)?)?
        }
        (CellConversion::Temporal(temporal_type, TemporalForm::Iso(_)), JsonToken::String(escaped)) => {
            convert_iso_text(*temporal_type, &decode_string(escaped)?)?
        }
        (CellConversion::HstoreAsJson, JsonToken::String(escaped)) => {
            format_hstore(decode_string(escaped)?.as_bytes())?
        }
        (CellConversion::HstoreAsMap, JsonToken::Object) => format_hstore(json)?,
        (CellConversion::Ewkb, JsonToken::Object) => {
            hex::encode_upper(decode_base64(parse_string(find_member(json, "wkb")?)?.as_bytes())?)
        }
        (CellConversion::Vector, JsonToken::Array) => str::from_utf8(json).ok()?.to_owned(),
        _ => return None,
    };
    Some(Datum::Text(text.into()))
}

/// Decodes a JSON key or value of an unknown table, with or without its schema.
pub fn decode_untyped_json(json: &[u8]) -> Option<Datum<'static>> {
    read_untyped(strip_json_schema(json))
}

/// For JSON that has no description.
pub fn read_untyped(json: &[u8]) -> Option<Datum<'static>> {
    Some(match JsonReader::new(json).read_token()? {
        JsonToken::Null => Datum::Null,
        JsonToken::Boolean(value) => Datum::Bool(value),
        JsonToken::Number(text) => {
            parse_integer(text).map(Datum::Long).or_else(|| parse_float(text).map(Datum::from_f64))?
        }
        JsonToken::String(escaped) => Datum::Text(decode_string(escaped)?.into()),
        JsonToken::Array => Datum::List(read_list(json, read_untyped)?),
        JsonToken::Object => {
            let mut members = Vec::new();
            JsonReader::new(json).read_members(|name, reader| {
                members.push((decode_string(name)?.into(), read_untyped(reader.read_raw_value()?)?));
                Some(())
            })?;
            Datum::Record(members)
        }
    })
}

fn read_list(json: &[u8], read_item: impl Fn(&[u8]) -> Option<Datum<'static>>) -> Option<Vec<Datum<'static>>> {
    let mut items = Vec::new();
    JsonReader::new(json).read_items(|reader| read_item(reader.read_raw_value()?).map(|item| items.push(item)))?;
    Some(items)
}

fn build_text(append_text: impl FnOnce(&mut Vec<u8>)) -> Option<String> {
    let mut text = Vec::new();
    append_text(&mut text);
    String::from_utf8(text).ok()
}

fn decode_binary(mode: BinaryMode, text: &[u8]) -> Option<Vec<u8>> {
    if mode == BinaryMode::Hex { hex::decode(text).ok() } else { decode_base64(text) }
}

fn read_decimal(form: DecimalForm, token: JsonToken, json: &[u8]) -> Option<String> {
    let format_bytes = |base64: &[u8], scale| {
        let unscaled = UnscaledDecimal::from_bytes(&decode_base64(base64)?);
        build_text(|out| format_decimal(&unscaled, scale, out))
    };
    match (form, token) {
        (DecimalForm::Fixed { scale, .. }, JsonToken::String(base64)) => format_bytes(base64, scale),
        (DecimalForm::Fixed { .. }, JsonToken::Number(text)) => remove_exponent(str::from_utf8(text).ok()?),
        (DecimalForm::VariableScale, JsonToken::Object) => {
            let scale = parse_integer(find_member(json, "scale")?)?.try_into().ok()?;
            format_bytes(parse_string(find_member(json, "value")?)?.as_bytes(), scale)
        }
        (DecimalForm::Text(_), JsonToken::String(b"NAN")) => Some("NaN".into()),
        (DecimalForm::Text(_), JsonToken::String(b"POSITIVE_INFINITY")) => Some("Infinity".into()),
        (DecimalForm::Text(_), JsonToken::String(b"NEGATIVE_INFINITY")) => Some("-Infinity".into()),
        (DecimalForm::Text(_), JsonToken::String(escaped)) => decode_string(escaped),
        _ => None,
    }
}

/// Converts `1.5E-8` to `0.000000015`.
fn remove_exponent(number: &str) -> Option<String> {
    let Some((mantissa, exponent)) = number.split_once("E-") else { return Some(number.into()) };
    let (sign, digits) = mantissa.strip_prefix('-').map_or(("", mantissa), |digits| ("-", digits));
    let zero_count = exponent.parse::<u16>().ok()?.checked_sub(1)?;
    Some(format!("{sign}0.{}{}", "0".repeat(zero_count.into()), digits.replace('.', "")))
}

fn format_count(temporal_type: TemporalType, unit: TimeUnit, range: TemporalRange, count: i64) -> Option<String> {
    let micros = match (range, unit) {
        (TemporalRange::Complete([lowest, _]), _) if count == lowest => return Some("-infinity".into()),
        (TemporalRange::Complete([_, highest]), _) if count == highest => return Some("infinity".into()),
        (_, TimeUnit::Millis) => count.checked_mul(1000)?,
        (_, TimeUnit::Micros) => count,
        (_, TimeUnit::Nanos) => count.div_euclid(1000),
    };
    match temporal_type {
        TemporalType::Date => {
            let days = count.try_into().ok()?;
            build_text(|out| format_date(days, out))
        }
        TemporalType::Time | TemporalType::Timetz => build_text(|out| format_time(micros, out)),
        TemporalType::Timestamp => build_text(|out| format_timestamp(micros, "", out)),
        TemporalType::Timestamptz => build_text(|out| format_timestamp(micros, UTC_SUFFIX, out)),
        TemporalType::Interval => build_text(|out| format_decimal(&UnscaledDecimal::Small(micros.into()), 6, out))
            .map(|seconds| format!("PT{seconds}S")),
    }
}

fn convert_iso_text(temporal_type: TemporalType, text: &str) -> Option<String> {
    let Some(text) = text.strip_suffix('Z') else { return Some(text.into()) };
    let zone = if matches!(temporal_type, TemporalType::Timetz | TemporalType::Timestamptz) { UTC_SUFFIX } else { "" };
    let text = text.trim_start_matches('+').replace('T', " ");
    let text = if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { &text };
    Some(match text.strip_prefix('-').or(text.starts_with("0000-").then_some(text)) {
        Some(unsigned) => {
            let (year, rest) = unsigned.split_once('-')?;
            format!("{:04}-{rest}{zone} BC", u64::from(year.parse::<u32>().ok()?) + 1)
        }
        None => format!("{text}{zone}"),
    })
}

fn format_hstore(json: &[u8]) -> Option<String> {
    let quote_text = |text: &str| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""));
    let entries = read_untyped(json)?;
    let entries = entries
        .get_members()
        .iter()
        .map(|(key, value)| format!("{}=>{}", quote_text(key), value.as_str().map_or("NULL".into(), quote_text)));
    Some(Vec::from_iter(entries).join(", "))
}
