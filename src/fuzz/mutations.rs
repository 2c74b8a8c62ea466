//! Seeded mutations of valid input.

use fastrand::Rng;

/// The parsers' delimiters and keywords, and numbers at the limits of their types.
const DICTIONARY: &[&[u8]] = &[
    b"\0",
    b"\xff",
    b"\\",
    b"\t",
    b"\n",
    b"'",
    b"%",
    b"[",
    b"{",
    b"}",
    b"\"",
    b",",
    b"-",
    b".",
    b"0",
    b"9",
    b"NULL",
    b"null",
    b" BC",
    b"infinity",
    b"\x7f\xff\xff\xff",
    b"\xff\xff\xff\xff",
    b"65535",
    b"2147483648",
    b"9223372036854775807",
    b"18446744073709551615",
];

pub(crate) fn generate_mutants(valid: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let mut rng = Rng::with_seed(7);
    (0..5000).map(move |_| mutate_input(valid, valid, &mut rng))
}

/// Applies a few edits to `valid`, some of which splice in a part of `other`.
pub(super) fn mutate_input(valid: &[u8], other: &[u8], rng: &mut Rng) -> Vec<u8> {
    let mut bytes = valid.to_vec();
    for _ in 0..rng.usize(1..4) {
        let (offset, byte, other_offset) = (rng.usize(..=bytes.len()), [rng.u8(..)], rng.usize(..=other.len()));
        let replacement = match rng.u8(..8) {
            0 => &[][..],
            1..3 => &byte,
            3..5 => &other[other_offset..other.len().min(other_offset + rng.usize(..40))],
            _ => DICTIONARY[rng.usize(..DICTIONARY.len())],
        };
        let replaced_length = match rng.u8(..16) {
            0 => bytes.len(),
            1..5 => 0,
            5..8 => rng.usize(..20),
            _ => replacement.len(),
        };
        bytes = [&bytes[..offset], replacement, &bytes[bytes.len().min(offset + replaced_length)..]].concat();
    }
    bytes
}
