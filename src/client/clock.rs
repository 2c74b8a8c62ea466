//! The wall clock, in the unit of PostgreSQL's timestamps and of `complete_to`.

use std::time::{SystemTime, UNIX_EPOCH};

pub fn get_unix_micros() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64
}
