//! Converts between bytes and their hex or base64 text at the end of a buffer, with no second buffer.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};

use super::scalar::strip_bytea_prefix;

/// A multiple of three, so that only the last chunk is padded.
const CHUNK_BYTES: usize = 96;

/// Appends the bytes of a `bytea`.
pub fn append_bytea(text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    append_decoded_hex(strip_bytea_prefix(text)?, out)
}

pub fn append_decoded_hex(hex_digits: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let start = out.len();
    out.resize(start + hex_digits.len() / 2, 0);
    hex::decode_to_slice(hex_digits, &mut out[start..]).ok()
}

/// Replaces `out[start..]` by its padded base64.
pub fn encode_base64_in_place(start: usize, is_url_safe: bool, out: &mut Vec<u8>) {
    let engine = if is_url_safe { &URL_SAFE } else { &STANDARD };
    let encode_chunk = |chunk: &[u8], text: &mut [u8]| _ = engine.encode_slice(chunk, text).expect("the text fits");
    expand_in_place(start, |byte_count| byte_count.div_ceil(3) * 4, encode_chunk, out);
}

/// Replaces `out[start..]` by its hex digits, in lower case.
pub fn encode_hex_in_place(start: usize, out: &mut Vec<u8>) {
    let encode_chunk = |chunk: &[u8], text: &mut [u8]| hex::encode_to_slice(chunk, text).expect("the text fits");
    expand_in_place(start, |byte_count| byte_count * 2, encode_chunk, out);
}

/// Works from the last chunk to the first, so that a chunk's text overwrites only bytes that are encoded already.
#[inline]
fn expand_in_place(
    start: usize,
    get_text_length: impl Fn(usize) -> usize,
    encode_chunk: impl Fn(&[u8], &mut [u8]),
    out: &mut Vec<u8>,
) {
    let (byte_count, mut chunk) = (out.len() - start, [0; CHUNK_BYTES]);
    out.resize(start + get_text_length(byte_count), 0);
    let buffer = &mut out[start..];
    for offset in (0..byte_count).step_by(CHUNK_BYTES).rev() {
        let end = byte_count.min(offset + CHUNK_BYTES);
        chunk[..end - offset].copy_from_slice(&buffer[offset..end]);
        encode_chunk(&chunk[..end - offset], &mut buffer[get_text_length(offset)..get_text_length(end)]);
    }
}

/// Accepts both alphabets.
pub fn decode_base64(text: &[u8]) -> Option<Vec<u8>> {
    STANDARD.decode(text).or_else(|_| URL_SAFE.decode(text)).ok()
}
