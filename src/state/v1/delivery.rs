//! The parts of a table's definition that come from routes, event settings and `[rules]`. Each is omitted at its default.

use std::ops::Not;

use super::common::TableNameV1;
use super::convert::{StoredForm, declare_stored_struct};
use crate::model::delivery::TableDelivery;
use crate::model::pattern_binding::{ExcludedTable, PatternBinding, ProtectedColumn};

declare_stored_struct!(TableDeliveryV1 for TableDelivery {
    #[serde(default, skip_serializing_if = "Not::not")]
    skips_inserts: bool = skips_inserts,
    #[serde(default, skip_serializing_if = "Not::not")]
    skips_updates: bool = skips_updates,
    #[serde(default, skip_serializing_if = "Not::not")]
    skips_deletes: bool = skips_deletes,
    #[serde(default, skip_serializing_if = "Not::not")]
    skips_truncates: bool = skips_truncates,
    #[serde(default, skip_serializing_if = "Not::not")]
    skips_unchanged: bool = skips_unchanged,
    #[serde(default, skip_serializing_if = "Not::not")]
    no_tombstones: bool = omits_tombstones,
    #[serde(default, skip_serializing_if = "Not::not")]
    truncate_events: bool = has_truncate_events,
    #[serde(default, skip_serializing_if = "Not::not")]
    no_sweep: bool = is_sweep_disabled,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    message_key: Vec<usize> = message_key,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    partition_by: Vec<usize> = partition_columns,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    key_constants: Vec<(String, String)> = key_constants,
    #[serde(default, skip_serializing_if = "Not::not")]
    shared: bool = is_topic_shared,
    #[serde(default, skip_serializing_if = "Not::not")]
    outbox: bool = is_outbox,
});

declare_stored_struct!(PatternBindingV1 for PatternBinding {
    rules: Vec<String> = rule_keys,
    columns: Vec<ProtectedColumnV1> = protected_columns,
});

declare_stored_struct!(ProtectedColumnV1 for ProtectedColumn {
    number: i16 = number,
    matched: String = matched_name,
    rule: String = rule_key,
    exempt: bool = is_exempt_in_key,
});

declare_stored_struct!(ExcludedTableV1 for ExcludedTable {
    oid: u32 = oid,
    name: TableNameV1 = name,
    matched: TableNameV1 = matched_name,
    rule: String = rule_key,
});

impl Default for TableDeliveryV1 {
    fn default() -> Self {
        Self::from_runtime(&TableDelivery::default())
    }
}

impl TableDeliveryV1 {
    pub(super) fn is_default(&self) -> bool {
        serde_json::to_string(self).is_ok_and(|json| json == "{}")
    }
}

impl Default for PatternBindingV1 {
    fn default() -> Self {
        Self::from_runtime(&PatternBinding::default())
    }
}

impl PatternBindingV1 {
    pub(super) fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }
}
