//! Reads the protocol's fields from the front of a slice. Truncated input gives `None`, never a panic.

use crate::error::{Error, ErrorCode};
use crate::model::lsn::Lsn;

/// PostgreSQL counts microseconds from the year 2000.
pub const POSTGRES_EPOCH_MICROS: i64 = 946_684_800_000_000;

#[derive(Clone, Copy)]
pub struct ByteReader<'a>(pub &'a [u8]);

impl<'a> ByteReader<'a> {
    pub fn read_bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    pub fn read_array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.read_bytes(N)?.try_into().ok()
    }

    pub fn read_u8(&mut self) -> Option<u8> {
        self.read_array().map(u8::from_be_bytes)
    }

    pub fn read_u16(&mut self) -> Option<u16> {
        self.read_array().map(u16::from_be_bytes)
    }

    pub fn read_u32(&mut self) -> Option<u32> {
        self.read_array().map(u32::from_be_bytes)
    }

    pub fn read_i32(&mut self) -> Option<i32> {
        self.read_array().map(i32::from_be_bytes)
    }

    pub fn read_lsn(&mut self) -> Option<Lsn> {
        self.read_array().map(u64::from_be_bytes).map(Lsn)
    }

    pub fn read_unix_micros(&mut self) -> Option<i64> {
        self.read_array().map(|bytes| i64::from_be_bytes(bytes).saturating_add(POSTGRES_EPOCH_MICROS))
    }

    pub fn read_until_nul(&mut self) -> Option<&'a [u8]> {
        let text = self.read_bytes(memchr::memchr(0, self.0)?)?;
        self.read_u8().map(|_| text)
    }

    pub fn read_str(&mut self) -> Option<&'a str> {
        str::from_utf8(self.read_until_nul()?).ok()
    }
}

#[cold]
pub fn build_malformed_error(message_type: &str) -> Error {
    Error::new(
        ErrorCode::PostgresProtocolError,
        format!("PostgreSQL sent a malformed {message_type}"),
        "check that the host and port are PostgreSQL's own",
    )
}
