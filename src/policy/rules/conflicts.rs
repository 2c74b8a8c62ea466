//! Finds the settings of a table that contradict each other or its key.

use crate::config::Config;
use crate::error::{Error, ErrorCode, Result};
use crate::model::definition::TableDefinition;
use crate::model::mask::Mask;
use crate::policy::resolved_catalog::SettingError;

/// A hash that is cut to fewer hex digits may give two rows one key.
const MIN_KEY_DIGITS: u16 = 32;

/// Fails unless the config has a usable key for the `hmac` mask.
pub fn check_hmac_key(config: &Config) -> Result<()> {
    let cause = match config.masks.hmac_key.as_deref() {
        _ if config.get_hmac_key().is_some() => return Ok(()),
        None | Some("") => "no HMAC key is given",
        Some(_) => "the HMAC key is too short",
    };
    let mend = "put a key of at least 16 bytes in PGSLUICE_HMAC_KEY, or in hmac_key_file under [masks]; \
                `openssl rand -hex 32` generates one";
    Err(Error::new(ErrorCode::HmacKeyInvalid, cause, mend))
}

/// Whether `mask` can give different values one result.
pub fn may_merge_values(mask: Mask) -> bool {
    match mask {
        Mask::Hash(hash) => hash.max_digit_count.is_some_and(|digit_count| digit_count < MIN_KEY_DIGITS),
        mask => mask != Mask::Hmac,
    }
}

pub fn find_setting_conflicts(definition: &TableDefinition, config: &Config) -> Vec<SettingError> {
    let (table, columns) = (&definition.name, &definition.columns);
    let mut errors = Vec::new();
    if let Some(column) = columns.iter().find(|column| column.get_mask() == Some(Mask::Hmac))
        && let Err(error) = check_hmac_key(config)
    {
        let error =
            error.with_context(format_args!("{:?} of {table} is masked by hmac", column.name)).with_table(table);
        errors.push(SettingError { setting: "mask", error });
    }
    let mut add_conflict = |setting, cause: String, mend: &str| {
        let error = Error::new(ErrorCode::TableSettingsConflict, cause, mend).with_table(table);
        errors.push(SettingError { setting, error });
    };
    if let Some(column) = definition.iter_key_columns().find(|column| {
        column.get_mask().is_some_and(may_merge_values) && !definition.pattern_binding.is_exempt_in_key(column.number)
    }) {
        let cause = format!("{:?} is in the key of {table}, and its mask would give many rows one key", column.name);
        add_conflict("mask", cause, r#"mask it with "hmac""#);
    }
    if let Some(column) = columns.iter().find(|column| definition.constants.contains_key(&column.name)) {
        let cause = format!("{table} has both a column and a constant {:?}", column.name);
        add_conflict("constants", cause, "give the constant another name");
    }
    let tenant_name = definition.topic.as_ref().and_then(|template| template.get_tenant_column());
    if let Some(tenant_name) = tenant_name.filter(|_| definition.tenant_index.is_none()) {
        let cause = format!("{tenant_name:?} of {table} is withheld or masked, but the topic's name would show it");
        add_conflict("topic", cause, "send it unmasked, or use another column in `topic`");
    }
    errors
}
