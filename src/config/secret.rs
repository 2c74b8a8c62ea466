//! Reads secrets from files.

use std::path::Path;

use crate::error::{Error, ErrorCode, Result};

/// Removes the trailing line ending. A byte order mark stays, because removing it from an HMAC key would change every
/// masked value in the existing topics.
pub fn read_secret(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path).map_err(|error| {
        let cause = format!("cannot read the secret in {}: {error}", path.display());
        Error::new(ErrorCode::FileUnreadable, cause, "give the path of a UTF-8 file that this user may read")
    })?;
    Ok(text.trim_end_matches(['\r', '\n']).to_owned())
}
