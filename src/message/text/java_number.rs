//! Formats numbers as Java's `toString` does, which Kafka Connect's JSON and string converters call.

use std::fmt::LowerExp;
use std::io::Write;

use super::decimal::{UnscaledDecimal, format_decimal};

/// Java prints a float with an exponent outside this range.
const PLAIN_RANGE: std::ops::Range<f64> = 1e-3..1e7;
/// Java prints a `BigDecimal` with an exponent if its first digit is further right of the point.
const MAX_PLAIN_LEADING_ZEROS: usize = 5;

#[inline]
pub fn format_java_integer(value: i64, out: &mut Vec<u8>) {
    out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
}

pub fn format_java_float(value: f32, out: &mut Vec<u8>) {
    format_shortest(value, value.is_subnormal(), out);
}

pub fn format_java_double(value: f64, out: &mut Vec<u8>) {
    format_shortest(value, value.is_subnormal(), out);
}

fn format_shortest<F: zmij::Float + LowerExp + Into<f64> + Copy>(value: F, is_subnormal: bool, out: &mut Vec<u8>) {
    match value.into() {
        wide if wide == 0.0 || PLAIN_RANGE.contains(&wide.abs()) => {
            out.extend_from_slice(zmij::Buffer::new().format_finite(value).as_bytes());
        }
        wide if wide.is_nan() => out.extend_from_slice(b"NaN"),
        f64::INFINITY => out.extend_from_slice(b"Infinity"),
        f64::NEG_INFINITY => out.extend_from_slice(b"-Infinity"),
        _ => {
            let start = out.len();
            write!(out, "{value:e}").expect("writing to a Vec cannot fail");
            let has_one_digit = !out[start..].contains(&b'.');
            // Java prints two digits at least. The closest second digit of a normal float is then a zero.
            if has_one_digit && is_subnormal {
                out.truncate(start);
                write!(out, "{value:.1e}").expect("writing to a Vec cannot fail");
            }
            let exponent_index = out.iter().rposition(|&byte| byte == b'e').expect("the format has an exponent");
            let separator: &[u8] = if has_one_digit && !is_subnormal { b".0E" } else { b"E" };
            out.splice(exponent_index..=exponent_index, separator.iter().copied());
        }
    }
}

pub fn format_java_decimal(unscaled: &UnscaledDecimal, scale: u16, out: &mut Vec<u8>) {
    let start = out.len();
    format_decimal(unscaled, scale, out);
    let digits_start = start + usize::from(out[start] == b'-');
    let Some([fraction @ .., _]) = out[digits_start..].strip_prefix(b"0.") else { return };
    let zero_count = fraction.iter().take_while(|&&digit| digit == b'0').count();
    if zero_count > MAX_PLAIN_LEADING_ZEROS {
        out.drain(digits_start..digits_start + "0.".len() + zero_count);
        if out.len() > digits_start + 1 {
            out.insert(digits_start + 1, b'.');
        }
        out.push(b'E');
        format_java_integer(-(zero_count as i64 + 1), out);
    }
}
