//! Creates a publication for a list of tables, verifies its row filters, and lists the grants that reading it requires.
//!
//! A check returns every error that it finds as a list. Its `Err` means that the check itself could not run.

pub mod create;
pub mod filter;
pub mod filter_limits;
mod filter_verifier;
pub(crate) mod grants;

pub use filter_verifier::FilterVerifier;

/// Appends each of `additions` that `names` does not contain yet.
pub(crate) fn extend_distinct<'a>(names: &mut Vec<String>, additions: impl IntoIterator<Item = &'a String>) {
    for name in additions {
        if !names.contains(name) {
            names.push(name.clone());
        }
    }
}
