//! The bounds on `complete_to`. A time in the future would hide all lag until the clock reaches it.

const MAX_CLOCK_SKEW_MICROS: i64 = 60_000_000;
const MAX_POLL_AGE_MICROS: i64 = 10_000_000;

/// Returns `complete_to`, or 0 (unknown) if it exceeds this host's `now` by more than clock skew explains. Both are
/// Unix microseconds.
pub fn discard_future_time(complete_to: i64, now: i64) -> i64 {
    discard_time_after(complete_to, now + MAX_CLOCK_SKEW_MICROS)
}

/// As [`discard_future_time`], for the `server_time` of a poll. That has no skew, but has aged since it was read.
pub fn discard_time_after_poll(complete_to: i64, server_time: i64) -> i64 {
    discard_time_after(complete_to, server_time + MAX_POLL_AGE_MICROS)
}

fn discard_time_after(complete_to: i64, latest_time: i64) -> i64 {
    if complete_to > latest_time { 0 } else { complete_to }
}
