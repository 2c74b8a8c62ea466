//! Converts a value as a person types it to the text that PostgreSQL prints for it.

use jiff::civil::DateTime;
use jiff::tz::Offset;

use super::calendar::{UTC_SUFFIX, format_time, format_timestamp, parse_date, parse_time, parse_timestamp};
use super::decimal::{format_decimal, parse_numeric};
use super::scalar::format_float;
use crate::model::column_type::ColumnType;

/// The error describes the expected text. A value of a type that is encoded as text is returned unchanged.
pub fn normalize_value(column_type: &ColumnType, text: &str) -> Result<String, &'static str> {
    let trimmed = text.trim();
    match *column_type {
        ColumnType::Bool => normalize_bool(trimmed).ok_or("true or false"),
        ColumnType::Int | ColumnType::Long => {
            trimmed.parse().map(|number: i64| number.to_string()).or(Err("an integer"))
        }
        ColumnType::Float => normalize_float(trimmed, f32::DIGITS).ok_or("a number"),
        ColumnType::Double => normalize_float(trimmed, f64::DIGITS).ok_or("a number"),
        ColumnType::Decimal(_, scale) => normalize_decimal(trimmed, scale).ok_or("a number within the column's scale"),
        ColumnType::Money(scale) => normalize_decimal(trimmed, scale.into()).ok_or("a number without a currency"),
        ColumnType::Uuid => uuid::Uuid::parse_str(trimmed).map(|uuid| uuid.to_string()).or(Err("a UUID")),
        ColumnType::Bytes => {
            let bytes = hex::decode(trimmed.strip_prefix("\\x").unwrap_or(trimmed)).or(Err("hex digits"))?;
            Ok(format!("\\x{}", hex::encode(bytes)))
        }
        ColumnType::Date if trimmed.ends_with("infinity") || parse_date(trimmed.as_bytes()).is_ok() => {
            Ok(trimmed.into())
        }
        ColumnType::Date => Err("a date, as in 2030-01-31"),
        ColumnType::Time => {
            let micros = parse_time(trimmed.as_bytes()).ok_or("a time, as in 09:30:00")?;
            Ok(format_to_string(|out| format_time(micros, out)))
        }
        ColumnType::Timestamp => normalize_timestamp(trimmed, "").ok_or("a timestamp, as in 2030-01-31T09:30:00"),
        ColumnType::Timestamptz => {
            normalize_timestamp(trimmed, UTC_SUFFIX).ok_or("a timestamp with its offset, as in 2030-01-31T09:30:00Z")
        }
        _ => Ok(text.into()),
    }
}

fn format_to_string(format: impl FnOnce(&mut Vec<u8>)) -> String {
    let mut bytes = Vec::new();
    format(&mut bytes);
    String::from_utf8(bytes).expect("a number and a time are ASCII")
}

fn normalize_bool(text: &str) -> Option<String> {
    match &*text.to_ascii_lowercase() {
        "t" | "true" | "y" | "yes" | "on" | "1" => Some("t".into()),
        "f" | "false" | "n" | "no" | "off" | "0" => Some("f".into()),
        _ => None,
    }
}

fn normalize_float(text: &str, precision: u32) -> Option<String> {
    let value: f64 = text.parse().ok()?;
    Some(format_float(value, precision).replace("inf", "Infinity"))
}

fn normalize_decimal(text: &str, scale: u16) -> Option<String> {
    let text = if text.contains('.') { text.trim_end_matches('0') } else { text };
    let unscaled = parse_numeric(text.trim_start_matches('+').as_bytes(), u16::MAX, scale)?;
    Some(format_to_string(|out| format_decimal(&unscaled, scale, out)))
}

fn normalize_timestamp(text: &str, zone_suffix: &str) -> Option<String> {
    let parse_rfc3339 = || match zone_suffix {
        "" => Offset::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok(),
        _ => text.parse::<jiff::Timestamp>().ok(),
    };
    let micros = match text {
        "infinity" => i64::MAX,
        "-infinity" => i64::MIN,
        _ => parse_timestamp(text.as_bytes(), zone_suffix).ok().or_else(|| Some(parse_rfc3339()?.as_microsecond()))?,
    };
    Some(format_to_string(|out| format_timestamp(micros, zone_suffix, out)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_spellings_become_the_text_of_postgresql() {
        let uuid = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";
        for (column_type, input, expected) in [
            (ColumnType::Bool, "TRUE", Some("t")),
            (ColumnType::Int, " +007", Some("7")),
            (ColumnType::Long, "7.0", None),
            (ColumnType::Double, "1.50", Some("1.5")),
            (ColumnType::Decimal(9, 2), "1.5", Some("1.50")),
            (ColumnType::Decimal(9, 2), "-010.000", Some("-10.00")),
            (ColumnType::Decimal(9, 2), "1.005", None),
            (ColumnType::Uuid, "A0EEBC999C0B4EF8BB6D6BB9BD380A11", Some(uuid)),
            (ColumnType::Bytes, "\\xAB", Some("\\xab")),
            (ColumnType::Date, "31/01/2030", None),
            (ColumnType::Time, "09:30:00.500", Some("09:30:00.5")),
            (ColumnType::Timestamp, "2030-01-31T09:30", Some("2030-01-31 09:30:00")),
            (ColumnType::Timestamptz, "2030-01-31T09:30:00+02:00", Some("2030-01-31 07:30:00+00")),
            (ColumnType::Timestamptz, "0044-03-15 12:00:00+00 BC", Some("0044-03-15 12:00:00+00 BC")),
            (ColumnType::Timestamptz, "2030-01-31 09:30:00", None),
            (ColumnType::Text, " 007", Some(" 007")),
        ] {
            assert_eq!(normalize_value(&column_type, input).ok().as_deref(), expected, "{input}");
        }
    }
}
