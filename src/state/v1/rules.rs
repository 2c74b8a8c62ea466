//! The bytes from which the hash of a config's rules is computed. Checkpoints and `drop_rules` requests store that
//! hash.

use std::collections::BTreeMap;

use super::common::TableNameV1;
use super::convert::{StoredForm, TextV1};
use crate::config::Config;
use crate::model::mask::Mask;

pub fn serialize_rules(config: &Config) -> Vec<u8> {
    let sections = config.tables.iter().map(|(name, section)| {
        let masks = BTreeMap::<String, TextV1<Mask>>::from_runtime(&section.mask);
        (TableNameV1::from_runtime(name), &section.columns, &section.never, masks, &section.filter)
    });
    let mut bytes = serde_json::to_vec(&Vec::from_iter(sections)).expect("rules have only serializable fields");
    let rules = &config.rules;
    if !rules.is_empty() {
        let lists = Vec::from_iter(rules.iter_lists().map(|(key, list)| (key, list.get_texts())));
        let masks = Vec::from_iter(rules.masks.iter().map(|rule| (rule.mask.to_string(), rule.text_only)));
        serde_json::to_writer(&mut bytes, &(lists, masks, rules.exempt_keys)).expect("a vector accepts every write");
    }
    bytes
}
