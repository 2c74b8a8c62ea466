//! The `hash` and `java-hash` masks: the hex digest of a salt followed by the value, as Debezium computes it.

use std::fmt;
use std::sync::Arc;

use sha2::Digest;

use crate::model::mask::{HashAlgorithm, HashMask};

/// Two for each byte of the longest digest.
pub(super) const MAX_HEX_DIGITS: usize = 128;

#[derive(Clone, PartialEq, Eq)]
pub struct SaltedHash {
    pub(super) mask: HashMask,
    salt: Arc<str>,
}

/// A digest in progress. It has no heap allocation.
#[derive(Clone)]
pub(super) enum DigestState {
    Md5(md5::Md5),
    Sha1(sha1::Sha1),
    Sha224(sha2::Sha224),
    Sha256(sha2::Sha256),
    Sha384(sha2::Sha384),
    Sha512(sha2::Sha512),
}

macro_rules! with_digest {
    ($state:expr, $digest:ident => $action:expr) => {
        match $state {
            DigestState::Md5($digest) => $action,
            DigestState::Sha1($digest) => $action,
            DigestState::Sha224($digest) => $action,
            DigestState::Sha256($digest) => $action,
            DigestState::Sha384($digest) => $action,
            DigestState::Sha512($digest) => $action,
        }
    };
}

impl DigestState {
    pub fn append_bytes(&mut self, bytes: &[u8]) {
        with_digest!(self, digest => digest.update(bytes));
    }

    /// Writes the digest to the start of `buffer`, and returns that part.
    pub fn write_hex(self, buffer: &mut [u8; MAX_HEX_DIGITS]) -> &[u8] {
        with_digest!(self, digest => {
            let bytes = digest.finalize();
            let hex_digits = &mut buffer[..2 * bytes.len()];
            hex::encode_to_slice(bytes, hex_digits).expect("the slice has two digits for each byte");
            hex_digits
        })
    }
}

impl SaltedHash {
    pub fn new(mask: HashMask, salt: Arc<str>) -> Self {
        Self { mask, salt }
    }

    /// The state after the salt.
    pub(super) fn start_digest(&self) -> DigestState {
        let mut state = match self.mask.algorithm {
            HashAlgorithm::Md5 => DigestState::Md5(Digest::new()),
            HashAlgorithm::Sha1 => DigestState::Sha1(Digest::new()),
            HashAlgorithm::Sha224 => DigestState::Sha224(Digest::new()),
            HashAlgorithm::Sha256 => DigestState::Sha256(Digest::new()),
            HashAlgorithm::Sha384 => DigestState::Sha384(Digest::new()),
            HashAlgorithm::Sha512 => DigestState::Sha512(Digest::new()),
        };
        state.append_bytes(self.salt.as_bytes());
        state
    }

    pub(super) fn digest_text(&self, text: &str) -> DigestState {
        let mut state = self.start_digest();
        if self.mask.is_java_serialized {
            append_java_string(&mut state, text);
        } else {
            state.append_bytes(text.as_bytes());
        }
        state
    }

    /// Applies the mask's limit on the number of digits.
    pub(super) fn truncate_digits<'a>(&self, hex_digits: &'a [u8]) -> &'a [u8] {
        &hex_digits[..self.mask.max_digit_count.map_or(usize::MAX, usize::from).min(hex_digits.len())]
    }
}

impl fmt::Debug for SaltedHash {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.mask.fmt(formatter)
    }
}

/// Appends what Java's `ObjectOutputStream` writes for a string: a header, a length, and modified UTF-8, in which each
/// half of a surrogate pair has three bytes. No text from PostgreSQL has a NUL, the only other difference.
fn append_java_string(state: &mut DigestState, text: &str) {
    const STREAM_HEADER: [u8; 4] = [0xac, 0xed, 0, 5];
    const STRING_TAG: u8 = 0x74;
    const LONG_STRING_TAG: u8 = 0x7c;
    let is_supplementary = |character: char| character.len_utf16() == 2;
    let byte_count = text.len() + 2 * text.matches(is_supplementary).count();
    state.append_bytes(&STREAM_HEADER);
    if let Ok(byte_count) = u16::try_from(byte_count) {
        state.append_bytes(&[STRING_TAG]);
        state.append_bytes(&byte_count.to_be_bytes());
    } else {
        state.append_bytes(&[LONG_STRING_TAG]);
        state.append_bytes(&(byte_count as u64).to_be_bytes());
    }
    let mut start = 0;
    for (offset, pair) in text.match_indices(is_supplementary) {
        state.append_bytes(&text.as_bytes()[start..offset]);
        for unit in pair.encode_utf16() {
            let bytes = [0xe0 | unit >> 12, 0x80 | (unit >> 6 & 0x3f), 0x80 | (unit & 0x3f)];
            state.append_bytes(&bytes.map(|byte| byte as u8));
        }
        start = offset + pair.len();
    }
    state.append_bytes(&text.as_bytes()[start..]);
}
