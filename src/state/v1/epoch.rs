//! The keys of the records that a writer without transactions stores. Each starts with the writer's epoch.

use crate::model::delivery_mode::Epoch;

/// The value of a version that removes its key, and of a commit that has no checkpoint.
pub const ABSENT_VALUE: &[u8] = b"null";
/// A release that knows no epochs cannot parse it, and so refuses the state instead of misreading it.
pub const MARKER_VALUE: &[u8] = br#"{"epoch":{}}"#;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EpochEntry<'a> {
    /// Precedes the epoch's read of the state.
    Claim,
    /// The epoch is transactional, and its state is the records after this one that have no epoch.
    Plain,
    /// Has the checkpoint, and gives effect to the epoch's versions before it.
    Commit,
    /// A value of `key`. Successive values alternate between two slots.
    Version { is_second_slot: bool, key: &'a [u8] },
}

pub fn format_epoch_key(epoch: Epoch, entry: EpochEntry<'_>) -> Vec<u8> {
    let (kind, key): (_, &[u8]) = match entry {
        EpochEntry::Claim => ("claim", b""),
        EpochEntry::Plain => ("plain", b""),
        EpochEntry::Commit => ("commit", b""),
        EpochEntry::Version { is_second_slot, key } => (if is_second_slot { "b " } else { "a " }, key),
    };
    [format!("epoch {epoch} {kind}").as_bytes(), key].concat()
}

pub fn parse_epoch_key(key: &[u8]) -> Option<(Epoch, EpochEntry<'_>)> {
    let (epoch, entry) = str::from_utf8(key.strip_prefix(b"epoch ")?).ok()?.split_once(' ')?;
    let entry = match entry.as_bytes() {
        b"claim" => EpochEntry::Claim,
        b"plain" => EpochEntry::Plain,
        b"commit" => EpochEntry::Commit,
        [slot @ (b'a' | b'b'), b' ', key @ ..] => EpochEntry::Version { is_second_slot: *slot == b'b', key },
        _ => return None,
    };
    Some((epoch.parse().ok()?, entry))
}
