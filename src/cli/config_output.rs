//! Creates the config file for `init` and `import`, which never replace one.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use crate::error::{Error, ErrorCode, Result};

/// Fails before the work that `create_config_file` would discard.
pub fn check_config_absent(path: &Path) -> Result<()> {
    if path.exists() { Err(build_create_error(path, io::ErrorKind::AlreadyExists.into())) } else { Ok(()) }
}

pub fn create_config_file(path: &Path, text: &str) -> Result<()> {
    File::create_new(path)
        .and_then(|mut file| file.write_all(text.as_bytes()))
        .map_err(|error| build_create_error(path, error))
}

fn build_create_error(path: &Path, error: io::Error) -> Error {
    let cause = format!("cannot create {}: {error}", path.display());
    Error::new(ErrorCode::ConfigNotCreated, cause, "name a new file with --config, or use --print")
}
