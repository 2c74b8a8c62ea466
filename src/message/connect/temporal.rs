//! Writes dates, times, timestamps and intervals in each of their Connect forms.

use super::compound::StructWriter;
use super::conversion::{TemporalForm, TemporalRange, TemporalType, TimeUnit};
use super::schema::ConnectSchema;
use super::sink::ValueSink;
use crate::message::text::calendar::{
    MICROS_PER_DAY, UTC_SUFFIX, clamp_unfit_time, format_time, parse_date, parse_time, parse_timestamp,
    split_day_number,
};
use crate::message::text::interval::{IntervalParts, parse_interval, split_zone_offset};
use crate::message::text::scalar::{Unfit, format_integer, parse_float};

const MICROS_PER_SECOND: i64 = 1_000_000;
const END_OF_DAY: &[u8] = b"24:00:00";
/// The text that selects Debezium's fallback for a `timestamptz`, which has no fraction at any precision.
pub const EPOCH_TEXT: &str = "epoch";
/// The days of `-infinity` and `infinity` in Debezium, from version 3.7.
pub const INFINITE_DAYS: [i64; 2] = [-2_147_472_691, 2_146_033_979];
/// The milliseconds by which PostgreSQL's JDBC driver represents `-infinity` and `infinity`.
pub const INFINITE_MILLIS: [i64; 2] = [-9_223_372_036_832_400_000, 9_223_372_036_825_200_000];

pub fn write_temporal<S: ValueSink>(
    temporal_type: TemporalType,
    form: TemporalForm,
    schema: &ConnectSchema,
    text: &[u8],
    out: &mut Vec<u8>,
) -> Result<(), Unfit> {
    match form {
        TemporalForm::Count(unit, range) => S::write_integer(parse_count(temporal_type, unit, range, text)?, out),
        TemporalForm::Iso(min_digits) => {
            S::write_string_with(out, |out| format_iso(temporal_type, min_digits, text, out))?;
        }
        TemporalForm::Structured(precision) => {
            let mut fields = StructWriter::<S>::new(schema, out);
            write_components(temporal_type, text, &mut fields)?;
            fields.write_integer(precision.into());
            fields.end_struct();
        }
    }
    Ok(())
}

/// The count that stands for an unfit value in its field, so that it still sorts correctly.
pub fn get_placeholder(temporal_type: TemporalType, form: TemporalForm, unfit: Unfit) -> Option<i64> {
    let TemporalForm::Count(unit, TemporalRange::Portable) = form else { return None };
    clamp_unfit_time(if temporal_type == TemporalType::Date { 1 } else { unit.convert_micros(MICROS_PER_DAY)? }, unfit)
}

fn parse_count(temporal_type: TemporalType, unit: TimeUnit, range: TemporalRange, text: &[u8]) -> Result<i64, Unfit> {
    let convert_micros = |micros: Option<i64>| unit.convert_micros(micros.ok_or(Unfit::Other)?).ok_or(Unfit::Other);
    let count = match temporal_type {
        TemporalType::Date => parse_date(text),
        TemporalType::Time | TemporalType::Timetz if range == TemporalRange::Portable => {
            convert_micros(parse_time(text))
        }
        TemporalType::Time | TemporalType::Timetz => convert_micros(parse_time_of_day(text)),
        TemporalType::Timestamp | TemporalType::Timestamptz => {
            parse_micros(temporal_type, text).and_then(|micros| convert_micros(Some(micros)))
        }
        TemporalType::Interval => convert_micros(parse_interval(text).as_ref().and_then(estimate_micros)),
    };
    match (count, range) {
        (Err(Unfit::MinusInfinity), TemporalRange::Complete([count, _]))
        | (Err(Unfit::Infinity), TemporalRange::Complete([_, count])) => Ok(count),
        _ => count,
    }
}

fn parse_micros(temporal_type: TemporalType, text: &[u8]) -> Result<i64, Unfit> {
    match temporal_type {
        TemporalType::Timestamptz if text == EPOCH_TEXT.as_bytes() => Ok(0),
        TemporalType::Timestamptz => parse_timestamp(text, UTC_SUFFIX),
        _ => parse_timestamp(text, ""),
    }
}

fn parse_time_of_day(text: &[u8]) -> Option<i64> {
    if text == END_OF_DAY { Some(MICROS_PER_DAY) } else { parse_time(text) }
}

/// With Debezium's floating-point operations in their order, so that the rounding is the same.
fn estimate_micros(interval: &IntervalParts) -> Option<i64> {
    let [years, months, days, hours, minutes] = interval.whole_parts.map(|part| part as f64);
    let days = (years * 12.0 + months) * (365.25 / 12.0) + days;
    let micros = (((days * 24.0 + hours) * 60.0 + minutes) * 60.0 + parse_float::<f64>(interval.seconds)?) * 1e6;
    (micros.abs() < i64::MAX as f64).then_some(micros as i64)
}

/// As Java's ISO formatters print the value in UTC.
fn format_iso(temporal_type: TemporalType, min_digits: u8, text: &[u8], out: &mut Vec<u8>) -> Result<(), Unfit> {
    match temporal_type {
        TemporalType::Date => {
            format_iso_date(
                parse_count(temporal_type, TimeUnit::Micros, TemporalRange::Complete(INFINITE_DAYS), text)?,
                out,
            );
        }
        TemporalType::Time => format_time(parse_time_of_day(text).ok_or(Unfit::Other)? % MICROS_PER_DAY, out),
        TemporalType::Timetz => {
            let (time, offset_seconds) = split_zone_offset(text).ok_or(Unfit::Other)?;
            let micros = parse_time_of_day(time).ok_or(Unfit::Other)? - offset_seconds * MICROS_PER_SECOND;
            format_time(if offset_seconds == 0 { micros } else { micros.rem_euclid(MICROS_PER_DAY) }, out);
        }
        TemporalType::Timestamptz if matches!(text, b"infinity" | b"-infinity") => {
            out.extend_from_slice(text);
            return Ok(());
        }
        TemporalType::Timestamp | TemporalType::Timestamptz => {
            let micros = match parse_micros(temporal_type, text) {
                Err(Unfit::MinusInfinity) => i128::from(INFINITE_MILLIS[0]) * 1000,
                Err(Unfit::Infinity) => i128::from(INFINITE_MILLIS[1]) * 1000,
                micros => micros?.into(),
            };
            format_iso_date(micros.div_euclid(MICROS_PER_DAY.into()) as i64, out);
            out.push(b'T');
            let fraction_start = out.len() + END_OF_DAY.len();
            format_time(micros.rem_euclid(MICROS_PER_DAY.into()) as i64, out);
            if min_digits > 0 && text != EPOCH_TEXT.as_bytes() {
                out.extend((out.len() == fraction_start).then_some(b'.'));
                out.resize(out.len().max(fraction_start + 1 + usize::from(min_digits)), b'0');
            }
        }
        TemporalType::Interval => {
            let interval = parse_interval(text).ok_or(Unfit::Other)?;
            out.push(b'P');
            for (part, suffix) in interval.whole_parts.into_iter().zip(["Y", "M", "DT", "H", "M"]) {
                format_integer(part, 1, out);
                out.extend_from_slice(suffix.as_bytes());
            }
            out.extend_from_slice(interval.seconds);
            out.push(b'S');
            return Ok(());
        }
    }
    out.push(b'Z');
    Ok(())
}

fn format_iso_date(days: i64, out: &mut Vec<u8>) {
    let [year, month, day] = split_day_number(days);
    out.extend((year > 9999).then_some(b'+'));
    format_integer(year, 4, out);
    for component in [month, day] {
        out.push(b'-');
        format_integer(component, 2, out);
    }
}

/// Writes the fields that precede `precision`.
fn write_components<S: ValueSink>(
    temporal_type: TemporalType,
    text: &[u8],
    fields: &mut StructWriter<S>,
) -> Result<(), Unfit> {
    let write_all =
        |fields: &mut StructWriter<S>, values: &[i64]| values.iter().for_each(|&value| fields.write_integer(value));
    let write_time = |fields: &mut StructWriter<S>, micros: i64| {
        let seconds = micros / MICROS_PER_SECOND;
        write_all(fields, &[seconds / 3600, seconds / 60 % 60, seconds % 60, micros % MICROS_PER_SECOND * 1000]);
    };
    let (result, finite_field_count) = match temporal_type {
        TemporalType::Date => (parse_date(text).map(|days| write_all(fields, &split_day_number(days))), 3),
        TemporalType::Timestamp | TemporalType::Timestamptz => {
            let is_zoned = temporal_type == TemporalType::Timestamptz;
            let result = parse_micros(temporal_type, text).map(|micros| {
                write_all(fields, &split_day_number(micros.div_euclid(MICROS_PER_DAY)));
                write_time(fields, micros.rem_euclid(MICROS_PER_DAY));
                if is_zoned {
                    fields.write_integer(0);
                    if text == EPOCH_TEXT.as_bytes() { fields.write_null() } else { fields.write_string("Z") }
                }
            });
            (result, if is_zoned { 9 } else { 7 })
        }
        TemporalType::Time => {
            return parse_time_of_day(text).map(|micros| write_time(fields, micros)).ok_or(Unfit::Other);
        }
        TemporalType::Timetz => {
            let (time, offset_seconds) = split_zone_offset(text).ok_or(Unfit::Other)?;
            write_time(fields, parse_time_of_day(time).ok_or(Unfit::Other)?);
            fields.write_integer(offset_seconds);
            return Ok(());
        }
        TemporalType::Interval => {
            let interval = parse_interval(text).ok_or(Unfit::Other)?;
            let micros = (parse_float::<f64>(interval.seconds).ok_or(Unfit::Other)? * 1e6).round() as i64;
            if interval.whole_parts.iter().any(|&part| i32::try_from(part).is_err()) {
                return Err(Unfit::Other);
            }
            write_all(fields, &interval.whole_parts);
            write_all(fields, &[micros / MICROS_PER_SECOND, micros % MICROS_PER_SECOND * 1000]);
            return Ok(());
        }
    };
    match result {
        Ok(()) => fields.write_null(),
        Err(unfit @ (Unfit::Infinity | Unfit::MinusInfinity)) => {
            (0..finite_field_count).for_each(|_| fields.write_null());
            fields.write_string(if unfit == Unfit::Infinity { "POSITIVE_INFINITY" } else { "NEGATIVE_INFINITY" });
        }
        Err(unfit) => return Err(unfit),
    }
    Ok(())
}
