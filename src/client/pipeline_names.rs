//! Derives a pipeline's name, slot name and lock key. They identify stored data, so their derivation never changes.

use xxhash_rust::xxh3::xxh3_64;

/// For a config that has no `name`.
pub fn derive_pipeline_name(database_name: &str) -> String {
    sanitize_name(database_name, |character| character.is_ascii_alphanumeric() || character == '-')
}

pub fn derive_slot_name(pipeline_name: &str) -> String {
    sanitize_name(pipeline_name, |character| character.is_ascii_lowercase() || character.is_ascii_digit())
}

pub fn derive_lock_key(pipeline_name: &str) -> i64 {
    xxh3_64(format!("pgsluice {pipeline_name}").as_bytes()) as i64
}

/// Replaces the characters that `is_allowed` rejects. A changed name gets a hash suffix, which prevents collisions.
fn sanitize_name(name: &str, is_allowed: fn(char) -> bool) -> String {
    let convert_case = |character: char| if is_allowed(character) { character } else { character.to_ascii_lowercase() };
    let sanitized = String::from_iter(name.chars().map(convert_case)).replace(|character| !is_allowed(character), "_");
    if sanitized == name { sanitized } else { format!("{sanitized:.54}_{:08x}", xxh3_64(name.as_bytes()) as u32) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slot_name_is_the_pipeline_name_or_has_a_distinct_suffix() {
        assert_eq!(derive_slot_name("clinic_eu"), "clinic_eu");
        assert!(derive_slot_name("Clinic-EU").starts_with("clinic_eu_"));
        assert_ne!(derive_slot_name("clinic-eu"), derive_slot_name("Clinic-EU"));
        assert_eq!(derive_slot_name(&"A".repeat(63)).len(), 63);
    }
}
