//! Dates and times, between PostgreSQL's ISO text and days or microseconds since 1970.
//!
//! The calendar is the proleptic Gregorian one. No finite value parses to the minimum or maximum of its integer type,
//! because keys use those for the infinities.

use super::scalar::{Unfit, format_integer, parse_digits};

/// The offset with which a `timestamptz` is printed in UTC.
pub const UTC_SUFFIX: &str = "+00";
pub const MICROS_PER_DAY: i64 = 86_400_000_000;
/// 0001-01-01 and 9999-12-31, the range that every consumer's date type supports.
pub const MIN_PORTABLE_DAY: i64 = -719_162;
pub const MAX_PORTABLE_DAY: i64 = 2_932_896;

const BC_SUFFIX: &str = " BC";
/// The calendar repeats after 400 years.
const DAYS_PER_CYCLE: i64 = 146_097;
/// From 1 March of year 0. The arithmetic starts each year in March, so that the leap day is the last day.
const DAYS_TO_1970: i64 = 719_468;

pub fn parse_date(text: &[u8]) -> Result<i64, Unfit> {
    let (text, is_bc) = split_era(text)?;
    parse_day_number(text, is_bc).filter(|days| days.abs() < i32::MAX.into()).ok_or(Unfit::Other)
}

/// `zone_suffix` must follow the time.
pub fn parse_timestamp(text: &[u8], zone_suffix: &str) -> Result<i64, Unfit> {
    let (text, is_bc) = split_era(text)?;
    let parse_parts = || {
        let text = text.strip_suffix(zone_suffix.as_bytes())?;
        // No date is shorter than ten bytes.
        let space_index = 10 + text.get(10..)?.iter().position(|&byte| byte == b' ')?;
        Some((parse_day_number(&text[..space_index], is_bc)?, parse_time(&text[space_index + 1..])?))
    };
    let (days, time) = parse_parts().ok_or(Unfit::Other)?;
    let micros = days.checked_mul(MICROS_PER_DAY).and_then(|midnight| midnight.checked_add(time));
    micros.filter(|&micros| micros < i64::MAX).ok_or(if is_bc { Unfit::Other } else { Unfit::TimestampOverflow })
}

/// None also for 24:00:00, which the time types of Java and Python reject.
pub fn parse_time(text: &[u8]) -> Option<i64> {
    let &[h1, h2, b':', m1, m2, b':', s1, s2, ref rest @ ..] = text else { return None };
    let (hour, minute, second) = (parse_digits(&[h1, h2])?, parse_digits(&[m1, m2])?, parse_digits(&[s1, s2])?);
    let micros = match rest {
        [] => 0,
        [b'.', fraction @ ..] if fraction.len() <= 6 => parse_digits(fraction)? * 10u64.pow(6 - fraction.len() as u32),
        _ => return None,
    };
    (hour < 24 && minute < 60 && second < 60)
        .then(|| (((hour * 60 + minute) * 60 + second) * 1_000_000 + micros) as i64)
}

/// Whether a time or a timestamp, or an element of an array of them, has more than three fractional digits.
pub fn is_finer_than_millis(text: &[u8]) -> bool {
    text.windows(5).any(|window| window[0] == b'.' && window[1..].iter().all(u8::is_ascii_digit))
}

/// The count that stands for an infinite or overflowing time, so that it still sorts correctly.
pub fn clamp_unfit_time(units_per_day: i64, unfit: Unfit) -> Option<i64> {
    match unfit {
        Unfit::MinusInfinity => Some(MIN_PORTABLE_DAY * units_per_day),
        Unfit::Infinity | Unfit::TimestampOverflow => Some((MAX_PORTABLE_DAY + 1) * units_per_day - 1),
        Unfit::Other => None,
    }
}

/// The text without its era, and whether that was BC.
fn split_era(text: &[u8]) -> Result<(&[u8], bool), Unfit> {
    match text {
        b"infinity" => Err(Unfit::Infinity),
        b"-infinity" => Err(Unfit::MinusInfinity),
        _ => Ok(text.strip_suffix(BC_SUFFIX.as_bytes()).map_or((text, false), |rest| (rest, true))),
    }
}

fn parse_day_number(text: &[u8], is_bc: bool) -> Option<i64> {
    let &[ref year @ .., b'-', m1, m2, b'-', d1, d2] = text else { return None };
    let year = parse_digits(year).filter(|&number| number > 0 && (4..=7).contains(&year.len()))? as i64;
    let year = if is_bc { 1 - year } else { year };
    let (month, day) = (parse_digits(&[m1, m2])? as i64, parse_digits(&[d1, d2])? as i64);
    let month_length = match month {
        2 => 28 + i64::from(year % 4 == 0 && (year % 100 != 0 || year % 400 == 0)),
        4 | 6 | 9 | 11 => 30,
        1..=12 => 31,
        _ => return None,
    };
    let (year, month) = if month > 2 { (year, month - 3) } else { (year - 1, month + 9) };
    let day_of_cycle = count_days_before_year(year.rem_euclid(400)) + count_days_before_month(month) + day - 1;
    (1..=month_length).contains(&day).then(|| year.div_euclid(400) * DAYS_PER_CYCLE + day_of_cycle - DAYS_TO_1970)
}

fn count_days_before_year(year_of_cycle: i64) -> i64 {
    year_of_cycle * 365 + year_of_cycle / 4 - year_of_cycle / 100 + year_of_cycle / 400
}

/// From March on, every five months have 153 days.
fn count_days_before_month(months_since_march: i64) -> i64 {
    (153 * months_since_march + 2) / 5
}

pub fn format_date(days: i32, out: &mut Vec<u8>) {
    match days {
        i32::MAX => out.extend_from_slice(b"infinity"),
        i32::MIN => out.extend_from_slice(b"-infinity"),
        _ => {
            let era_suffix = format_day(days.into(), out);
            out.extend_from_slice(era_suffix.as_bytes());
        }
    }
}

pub fn format_timestamp(micros: i64, zone_suffix: &str, out: &mut Vec<u8>) {
    match micros {
        i64::MAX => out.extend_from_slice(b"infinity"),
        i64::MIN => out.extend_from_slice(b"-infinity"),
        _ => {
            let era_suffix = format_day(micros.div_euclid(MICROS_PER_DAY), out);
            out.push(b' ');
            format_time(micros.rem_euclid(MICROS_PER_DAY), out);
            out.extend_from_slice(zone_suffix.as_bytes());
            out.extend_from_slice(era_suffix.as_bytes());
        }
    }
}

pub fn format_time(micros: i64, out: &mut Vec<u8>) {
    let (seconds, fraction) = (micros / 1_000_000, micros % 1_000_000);
    format_integer(seconds / 3600, 2, out);
    for component in [seconds / 60 % 60, seconds % 60] {
        out.push(b':');
        format_integer(component, 2, out);
    }
    if fraction != 0 {
        out.push(b'.');
        format_integer(fraction, 6, out);
        while out.pop_if(|digit| *digit == b'0').is_some() {}
    }
}

/// Returns the year, the month and the day. The year before 1 is 0.
pub fn split_day_number(days: i64) -> [i64; 3] {
    let days = days + DAYS_TO_1970;
    let (cycle, day_of_cycle) = (days.div_euclid(DAYS_PER_CYCLE), days.rem_euclid(DAYS_PER_CYCLE));
    // A cycle has fewer than 365 leap days, so this is at most one year too high.
    let year = day_of_cycle / 365;
    let year = year - i64::from(count_days_before_year(year) > day_of_cycle);
    let day_of_year = day_of_cycle - count_days_before_year(year);
    let month = (5 * day_of_year + 2) / 153;
    let day = day_of_year - count_days_before_month(month) + 1;
    if month < 10 { [cycle * 400 + year, month + 3, day] } else { [cycle * 400 + year + 1, month - 9, day] }
}

/// Appends the date without its era, and returns the era's suffix, which follows the time if there is one.
fn format_day(days: i64, out: &mut Vec<u8>) -> &'static str {
    let [year, month, day] = split_day_number(days);
    let (year, era) = if year > 0 { (year, "") } else { (1 - year, BC_SUFFIX) };
    format_integer(year, 4, out);
    for component in [month, day] {
        out.push(b'-');
        format_integer(component, 2, out);
    }
    era
}
