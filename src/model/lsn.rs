//! A log sequence number: a position in the write-ahead log. Its text form is that of `pg_lsn`.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, ErrorCode, Result};

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lsn(pub u64);

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl fmt::Debug for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Lsn {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse_half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
        text.split_once('/').and_then(|(high, low)| Some(Self(parse_half(high)? << 32 | parse_half(low)?))).ok_or_else(
            || {
                Error::new(
                    ErrorCode::ArgumentInvalid,
                    format!("{text:?} is not a valid LSN"),
                    "write it as in 16/B374D848",
                )
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_in_the_pg_lsn_format() {
        let lsn = Lsn(0x16_0374_D848);
        assert_eq!(lsn.to_string(), "16/374D848");
        assert_eq!("16/0374d848".parse::<Lsn>().unwrap(), lsn);
        for invalid_text in ["", "1", "1/", "1/2/3", "100000000/0"] {
            assert!(invalid_text.parse::<Lsn>().is_err(), "{invalid_text}");
        }
    }
}
