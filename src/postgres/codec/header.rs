//! The header that precedes every message from the server.

use super::byte_reader::build_malformed_error;
use crate::error::Result;

/// A tag and a length.
pub const HEADER_BYTES: usize = 5;
/// The server builds each message in one allocation, which has this limit.
const MAX_MESSAGE_BYTES: usize = 1 << 30;

/// The size of the first message in `bytes`, including its header. None if the header is incomplete.
pub fn parse_message_length(bytes: &[u8]) -> Result<Option<usize>> {
    let Some(&[_tag, length @ ..]) = bytes.first_chunk::<HEADER_BYTES>() else { return Ok(None) };
    match u32::from_be_bytes(length) as usize {
        length @ 4..=MAX_MESSAGE_BYTES => Ok(Some(length + 1)),
        _ => Err(build_malformed_error("message")),
    }
}
