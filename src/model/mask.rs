//! The masks that a config can put on a column. Their text form is the config's, and is also stored.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mask {
    Hmac,
    Redact,
    /// Keeps this many characters at the end.
    Last(u16),
    /// Keeps this many UTF-16 code units at the start.
    First(u32),
    /// [`Self::First`] for a `bytea`, which keeps its type.
    FirstBytes(u32),
    /// This many asterisks, also for a null.
    Stars(u16),
    Hash(HashMask),
}

/// The hex digest of a salt and the value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HashMask {
    pub algorithm: HashAlgorithm,
    /// The input is Java's serialization of the value, and not its UTF-8.
    pub is_java_serialized: bool,
    pub max_digit_count: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HashAlgorithm {
    Md5,
    Sha1,
    Sha224,
    Sha256,
    Sha384,
    Sha512,
}

/// In the order of the variants.
const ALGORITHM_NAMES: [(HashAlgorithm, &str); 6] = [
    (HashAlgorithm::Md5, "MD5"),
    (HashAlgorithm::Sha1, "SHA-1"),
    (HashAlgorithm::Sha224, "SHA-224"),
    (HashAlgorithm::Sha256, "SHA-256"),
    (HashAlgorithm::Sha384, "SHA-384"),
    (HashAlgorithm::Sha512, "SHA-512"),
];

impl fmt::Display for Mask {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hmac => formatter.write_str("hmac"),
            Self::Redact => formatter.write_str("redact"),
            Self::Last(character_count) => write!(formatter, "last:{character_count}"),
            Self::First(character_count) => write!(formatter, "first:{character_count}"),
            Self::FirstBytes(byte_count) => write!(formatter, "first-bytes:{byte_count}"),
            Self::Stars(character_count) => write!(formatter, "stars:{character_count}"),
            Self::Hash(hash) => {
                let kind = if hash.is_java_serialized { "java-hash" } else { "hash" };
                write!(formatter, "{kind}:{}", ALGORITHM_NAMES[hash.algorithm as usize].1)?;
                hash.max_digit_count.map_or(Ok(()), |digit_count| write!(formatter, ":{digit_count}"))
            }
        }
    }
}

impl FromStr for Mask {
    /// Describes the expected text.
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mask = match text.split_once(':') {
            None if text == "hmac" => Some(Self::Hmac),
            None if text == "redact" => Some(Self::Redact),
            Some(("last", count)) => count.parse().ok().map(Self::Last),
            Some(("first", count)) => count.parse().ok().map(Self::First),
            Some(("first-bytes", count)) => count.parse().ok().map(Self::FirstBytes),
            Some(("stars", count)) => count.parse().ok().map(Self::Stars),
            Some((kind @ ("hash" | "java-hash"), rest)) => parse_hash(rest, kind == "java-hash").map(Self::Hash),
            _ => None,
        };
        mask.ok_or(
            r#""hmac", "redact", or "last:4" for the last four characters; or "first:4", "stars:8" or "hash:SHA-256""#,
        )
    }
}

fn parse_hash(text: &str, is_java_serialized: bool) -> Option<HashMask> {
    let (name, max_digit_count) = match text.split_once(':') {
        Some((name, digit_count)) => (name, Some(digit_count.parse().ok()?)),
        None => (text, None),
    };
    let is_named = |known: &str| known.replace('-', "").eq_ignore_ascii_case(&name.replace('-', ""));
    let &(algorithm, _) = ALGORITHM_NAMES.iter().find(|(_, known)| is_named(known))?;
    Some(HashMask { algorithm, is_java_serialized, max_digit_count })
}
