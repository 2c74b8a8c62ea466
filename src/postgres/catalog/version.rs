//! The PostgreSQL major versions whose publication catalogs this release is tested on.

use crate::config::Config;
use crate::error::{Error, ErrorCode, Result};
use crate::postgres::SqlConnection;

const MIN_VERSION: u32 = 13;
const MAX_TESTED_VERSION: u32 = 18;

/// A newer server may exclude rows or columns by a catalog entry that this release does not read, and a load would send
/// them.
pub fn check_server_version(sql: &SqlConnection, config: &Config) -> Result<()> {
    let version = sql.get_major_version();
    if version < MIN_VERSION {
        let cause = format!("PostgreSQL {version} is not supported");
        return Err(Error::new(
            ErrorCode::PostgresVersionUnsupported,
            cause,
            format!("upgrade to {MIN_VERSION} or later"),
        ));
    }
    if version > MAX_TESTED_VERSION && !config.postgres.allow_untested_version {
        return Err(Error::new(
            ErrorCode::PostgresVersionUnsupported,
            format!(
                "this release is tested on PostgreSQL {MIN_VERSION} to {MAX_TESTED_VERSION}, and could send rows that a \
                 publication on PostgreSQL {version} excludes"
            ),
            "upgrade pgsluice, or set postgres.allow_untested_version = true to accept that risk",
        ));
    }
    Ok(())
}
