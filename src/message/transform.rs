//! Masks and constants, which replace a cell's text before it is encoded.

use std::fmt;
use std::sync::Arc;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::salted_hash::{DigestState, MAX_HEX_DIGITS, SaltedHash};
use super::text::utf8::escape_invalid_utf8;

const REDACTED: &[u8] = b"[redacted]";
/// Its length is fixed, so that it does not disclose the value's length.
const MASK_PREFIX: &[u8] = b"****";
/// The first byte of a text that [`MaskReducer`] has replaced with its digest. No text from PostgreSQL contains a NUL.
const DIGEST_MARKER: u8 = 0;
/// A value up to this size is always buffered whole, as a key, a tenant or an enum label must be.
pub const MAX_UNREDUCED_BYTES: usize = 8 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CellTransform {
    /// HMAC-SHA256 of the text, in hex. The table and column names are not part of the input, so that joins work.
    Hmac(HmacKey),
    Redact,
    /// This many characters from the end, unless that would be the whole value.
    Last(u16),
    /// This many UTF-16 code units from the start, as Java counts characters.
    First(u32),
    /// This many bytes from the start of a `bytea`. It is the only transform whose result is not a string.
    FirstBytes(u32),
    /// This text, also in place of a null.
    Stars(String),
    Hash(SaltedHash),
    Constant(String),
}

#[derive(Clone)]
pub struct HmacKey(Arc<Hmac<Sha256>>);

impl HmacKey {
    pub fn new(secret: &[u8]) -> Self {
        Self(Arc::new(Hmac::new_from_slice(secret).expect("HMAC takes a key of any length")))
    }

    /// Identifies the key, and discloses no more about it than any masked value does.
    pub fn compute_fingerprint(&self) -> String {
        hex::encode(&self.compute_hmac(b"\0fingerprint")[..8])
    }

    fn compute_hmac(&self, text: &[u8]) -> [u8; 32] {
        Hmac::clone(&self.0).chain_update(text).finalize().into_bytes().into()
    }
}

impl PartialEq for HmacKey {
    fn eq(&self, other: &Self) -> bool {
        self.compute_fingerprint() == other.compute_fingerprint()
    }
}

impl Eq for HmacKey {}

impl fmt::Debug for HmacKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("HmacKey")
    }
}

impl CellTransform {
    /// Whether `text` has the form of its results.
    pub fn matches_output_format(&self, text: &str) -> bool {
        match self {
            Self::Hmac(_) => text.len() == 64 && is_lowercase_hex(text),
            Self::Hash(hash) => is_lowercase_hex(text) && hash.truncate_digits(text.as_bytes()).len() == text.len(),
            Self::First(_) | Self::FirstBytes(_) => {
                self.apply_to_text(text.as_bytes(), |[kept, _]| kept == text.as_bytes())
            }
            Self::Redact => text.as_bytes() == REDACTED,
            Self::Last(count) => {
                text.as_bytes().starts_with(MASK_PREFIX)
                    && text.chars().count() <= MASK_PREFIX.len() + usize::from(*count)
            }
            Self::Constant(constant) | Self::Stars(constant) => text == constant,
        }
    }

    pub fn transform_text(&self, text: &str) -> String {
        self.apply_to_text(text.as_bytes(), |parts| String::from_utf8(parts.concat()).expect("the result is UTF-8"))
    }

    /// Whether two texts have the same result.
    pub fn has_same_output(&self, left: &[u8], right: &[u8]) -> bool {
        self.apply_to_text(left, |left_parts| self.apply_to_text(right, |right_parts| left_parts == right_parts))
    }

    /// Whether [`MaskReducer`] supports it. Java's serialization starts with the length of the whole value.
    pub fn is_reducible(&self) -> bool {
        !matches!(self, Self::Hash(hash) if hash.mask.is_java_serialized)
    }

    /// The name and the value of the parameter with which Debezium marks the field's schema.
    pub(super) fn get_schema_parameter(&self) -> Option<(&'static str, String)> {
        match self {
            Self::First(count) | Self::FirstBytes(count) => Some(("truncateLength", count.to_string())),
            Self::Stars(_) | Self::Hash(_) => Some(("masked", "true".into())),
            _ => None,
        }
    }

    /// Calls `consume` with the result, which is UTF-8, as a prefix and a suffix. Two parts avoid a copy.
    #[inline]
    pub(super) fn apply_to_text<T>(&self, text: &[u8], consume: impl FnOnce([&[u8]; 2]) -> T) -> T {
        match self {
            Self::Hmac(_) if let [DIGEST_MARKER, hex_digits @ ..] = text => consume([hex_digits, &[]]),
            Self::Hmac(key) => {
                let (digest, mut hex_digits) = (key.compute_hmac(escape_invalid_utf8(text).as_bytes()), [0; 64]);
                hex::encode_to_slice(digest, &mut hex_digits).expect("the buffer has two digits for each byte");
                consume([&hex_digits, &[]])
            }
            Self::Redact => consume([REDACTED, &[]]),
            Self::Last(count) => {
                let escaped = escape_invalid_utf8(text);
                let mut boundaries = (1..=escaped.len()).rev().filter(|&offset| escaped.is_char_boundary(offset));
                let suffix_start = boundaries.nth(usize::from(*count)).unwrap_or(escaped.len());
                consume([MASK_PREFIX, &escaped.as_bytes()[suffix_start..]])
            }
            Self::First(count) => {
                let (escaped, mut unit_count) = (escape_invalid_utf8(text), 0);
                let first_removed = escaped.char_indices().find(|(_, character)| {
                    unit_count += character.len_utf16();
                    unit_count > *count as usize
                });
                consume([&escaped.as_bytes()[..first_removed.map_or(escaped.len(), |(offset, _)| offset)], &[]])
            }
            Self::FirstBytes(count) => consume([truncate_bytea_text(text, *count), &[]]),
            Self::Hash(hash) if let [DIGEST_MARKER, hex_digits @ ..] = text => {
                consume([hash.truncate_digits(hex_digits), &[]])
            }
            Self::Hash(hash) => {
                let (digest, mut buffer) = (hash.digest_text(&escape_invalid_utf8(text)), [0; MAX_HEX_DIGITS]);
                consume([hash.truncate_digits(digest.write_hex(&mut buffer)), &[]])
            }
            Self::Constant(constant) | Self::Stars(constant) => consume([constant.as_bytes(), &[]]),
        }
    }
}

fn is_lowercase_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

pub(super) fn truncate_bytea_text(text: &[u8], byte_count: u32) -> &[u8] {
    &text[..count_bytea_text_bytes(byte_count).min(text.len())]
}

/// The text of a `bytea` is `\x`, followed by two digits for each byte.
fn count_bytea_text_bytes(byte_count: u32) -> usize {
    2 + 2 * byte_count as usize
}

/// Reduces a value of any size, which arrives in parts, to a short text that has the same masked form.
pub struct MaskReducer(ReducerState);

enum ReducerState {
    Hmac(Box<Hmac<Sha256>>),
    Hash(Box<DigestState>),
    Prefix { bytes: Vec<u8>, max_bytes: usize },
    Suffix { bytes: Vec<u8>, max_bytes: usize },
}

impl MaskReducer {
    /// `mask` must be reducible.
    pub fn new(mask: &CellTransform) -> Self {
        let bytes = Vec::new();
        Self(match *mask {
            CellTransform::Hmac(ref key) => ReducerState::Hmac(Box::new(Hmac::clone(&key.0))),
            CellTransform::Hash(ref hash) => ReducerState::Hash(Box::new(hash.start_digest())),
            CellTransform::First(count) => {
                ReducerState::Prefix { bytes, max_bytes: char::MAX_LEN_UTF8 * count as usize }
            }
            CellTransform::FirstBytes(count) => {
                ReducerState::Prefix { bytes, max_bytes: count_bytea_text_bytes(count) }
            }
            // One more character shows that the suffix is not the whole value.
            CellTransform::Last(count) => {
                ReducerState::Suffix { bytes, max_bytes: char::MAX_LEN_UTF8 * (usize::from(count) + 1) }
            }
            CellTransform::Redact | CellTransform::Stars(_) | CellTransform::Constant(_) => {
                ReducerState::Suffix { bytes, max_bytes: 0 }
            }
        })
    }

    pub fn append_text(&mut self, text: &[u8]) {
        match &mut self.0 {
            ReducerState::Hmac(hmac) => Mac::update(&mut **hmac, text),
            ReducerState::Hash(digest) => digest.append_bytes(text),
            ReducerState::Prefix { bytes, max_bytes } => {
                bytes.extend_from_slice(&text[..text.len().min(*max_bytes - bytes.len())]);
            }
            ReducerState::Suffix { bytes, max_bytes } => {
                bytes.extend_from_slice(&text[text.len().saturating_sub(*max_bytes)..]);
                bytes.drain(..bytes.len().saturating_sub(*max_bytes));
            }
        }
    }

    pub fn get_text(&self) -> Vec<u8> {
        match &self.0 {
            ReducerState::Hmac(hmac) => {
                [&[DIGEST_MARKER], hex::encode(Hmac::clone(hmac).finalize().into_bytes()).as_bytes()].concat()
            }
            ReducerState::Hash(digest) => {
                [&[DIGEST_MARKER], digest.clone().write_hex(&mut [0; MAX_HEX_DIGITS])].concat()
            }
            ReducerState::Prefix { bytes, .. } | ReducerState::Suffix { bytes, .. } => bytes.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn last_keeps_whole_characters_and_never_the_whole_value() {
        for (text, masked) in [("4111111111111234", "****1234"), ("größe", "****röße"), ("1234", "****"), ("", "****")]
        {
            assert_eq!(CellTransform::Last(4).transform_text(text), masked);
        }
        assert_eq!(CellTransform::Last(0).transform_text("12"), "****");
    }

    /// Test case 2 of RFC 4231.
    #[test]
    fn hmac_matches_the_rfc_test_vector() {
        assert_eq!(
            CellTransform::Hmac(HmacKey::new(b"Jefe")).transform_text("what do ya want for nothing?"),
            "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843"
        );
    }
}
