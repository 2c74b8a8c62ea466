//! Reads a password file as libpq does: the first `host:port:database:user:password` line that matches is used.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::error::{Error, ErrorCode, Result};

/// `expected_fields` are the host, port, database and user.
pub(super) fn find_password(path: &Path, expected_fields: [&str; 4]) -> Result<String> {
    find_matching_password(&read_pgpass(path)?, expected_fields).ok_or_else(|| {
        let [.., user] = expected_fields;
        Error::new(
            ErrorCode::PostgresAuthFailed,
            format!("the server requests a password for role {user}, and none is configured"),
            format!("put it in the URL, in PGPASSWORD or in {}", path.display()),
        )
    })
}

fn read_pgpass(path: &Path) -> Result<String> {
    if fs::metadata(path).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o077 != 0) {
        let path = path.display();
        let cause = format!("password file {path} has group or world access");
        return Err(Error::new(ErrorCode::PostgresAuthFailed, cause, format!("chmod 600 {path}")));
    }
    Ok(String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned())
}

fn find_matching_password(pgpass: &str, expected_fields: [&str; 4]) -> Option<String> {
    pgpass.lines().filter(|line| !line.starts_with('#')).find_map(|line| {
        let mut characters = line.chars();
        let is_match = expected_fields.iter().all(|expected| {
            let is_wildcard = characters.as_str().starts_with("*:");
            take_field(&mut characters) == *expected || is_wildcard
        });
        is_match.then(|| take_field(&mut characters))
    })
}

fn take_field(characters: &mut std::str::Chars<'_>) -> String {
    let mut field = String::new();
    while let Some(character) = characters.next().filter(|&character| character != ':') {
        field.push(if character == '\\' { characters.next().unwrap_or(character) } else { character });
    }
    field
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_matching_line_is_used() {
        let pgpass =
            "#db:*:*:*:comment\n\\:\\:1:5432:*:app:a\\:b\\\\\r\n\\*:*:*:*:star\ndb:*:*:app:second\n*:*:*:app:third";
        assert_eq!(find_matching_password(pgpass, ["::1", "5432", "clinic", "app"]).unwrap(), "a:b\\");
        assert_eq!(find_matching_password(pgpass, ["db", "1", "clinic", "app"]).unwrap(), "second");
        assert_eq!(find_matching_password(pgpass, ["db", "1", "clinic", "other"]), None);
    }
}
