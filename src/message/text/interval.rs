//! Intervals, as `IntervalStyle = iso_8601` prints them, and the offset of a `timetz`.

use super::scalar::{parse_digits, parse_integer};

pub struct IntervalParts<'a> {
    /// Years, months, days, hours and minutes. Each has its own sign.
    pub whole_parts: [i64; 5],
    /// A decimal number.
    pub seconds: &'a [u8],
}

/// None also for the infinities.
pub fn parse_interval(text: &[u8]) -> Option<IntervalParts<'_>> {
    let (mut interval, mut is_in_time) = (IntervalParts { whole_parts: [0; 5], seconds: b"0" }, false);
    for part in text.strip_prefix(b"P")?.split_inclusive(u8::is_ascii_uppercase) {
        let (&designator, number) = part.split_last()?;
        match (designator, is_in_time) {
            (b'T', false) => is_in_time = true,
            (b'Y', false) => interval.whole_parts[0] = parse_integer(number)?,
            (b'M', false) => interval.whole_parts[1] = parse_integer(number)?,
            (b'D', false) => interval.whole_parts[2] = parse_integer(number)?,
            (b'H', true) => interval.whole_parts[3] = parse_integer(number)?,
            (b'M', true) => interval.whole_parts[4] = parse_integer(number)?,
            (b'S', true) => interval.seconds = number,
            _ => return None,
        }
    }
    Some(interval)
}

/// Splits a `timetz` into its time and its offset in seconds east of UTC.
pub fn split_zone_offset(text: &[u8]) -> Option<(&[u8], i64)> {
    let (time, offset) = text.split_at(text.iter().position(|byte| matches!(byte, b'+' | b'-'))?);
    let mut components = offset[1..].split(|&byte| byte == b':').zip([3600, 60, 1]);
    let seconds = components.try_fold(0, |sum, (digits, unit)| {
        Some(sum + parse_digits(digits).filter(|_| digits.len() == 2)? as i64 * unit)
    })?;
    Some((time, if offset[0] == b'-' { -seconds } else { seconds }))
}
