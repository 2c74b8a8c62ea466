//! Every per-table decision, as pure functions that `run`, `plan`, `verify` and `cutover` share. Nothing here does I/O.
//!
//! The three entry points, in the order of their use:
//!
//! - [`resolve_tables`] turns a catalog snapshot and the config into table definitions.
//! - [`assign_topics`] names each table's topic. `run` calls [`TopicNames::assign_table_topic`] directly.
//! - [`classify_transition`] compares a definition with the stored one, and says what the pipeline does about it.

mod allowed_differences;
mod archive_choice;
mod column_facts;
mod column_numbers;
mod define;
mod delivery;
mod difference;
mod event_encoding;
mod exactness;
mod excluded_tables;
pub mod filter_text;
mod inactive_tables;
mod key;
mod key_choice;
pub mod lost_rules;
mod message_settings;
mod partition_columns;
mod partition_counts;
mod projection;
mod relation_mapping;
mod repair;
mod repair_scope;
mod resolved_catalog;
mod resolver;
mod retention;
mod rules;
mod settings;
mod stored_table;
mod table_codecs;
mod table_requests;
#[cfg(test)]
mod tests;
mod topic_compatibility;
mod topic_names;
mod topic_routes;
mod topic_transfer;
mod traces;
mod transition;
mod unpublished_roots;
mod writes;

pub use allowed_differences::{AllowedDifferences, find_allowed_differences};
pub use archive_choice::{check_archive_choice, check_resync_archive_choice};
pub use difference::{DefinitionDifference, find_definition_difference};
pub use event_encoding::{build_event_encoding, find_event_encoding_error};
pub use exactness::check_purge;
pub use excluded_tables::{find_exclude_list, is_name_excluded};
pub use inactive_tables::{classify_inactive_table, list_removable_tables};
pub use key::select_key;
pub use partition_counts::{
    PartitionCounts, find_partition_mismatch, get_configured_partition_count, iter_partition_counts,
};
pub use projection::{ColumnProjection, build_mask_secrets};
pub use relation_mapping::{
    RelationContext, RelationMapping, find_key_and_tenant_cells, lacks_routing_identity, map_relation,
};
pub use repair::RepairReason;
pub use repair_scope::find_partition_scope;
pub use resolved_catalog::{ResolvedCatalog, SettingError, check_table_limit};
pub use resolver::{CatalogResolver, resolve_tables};
pub use retention::{
    ArchiveEffect, RemovalCause, apply_archive_setting, infer_adopted_removal, infer_earlier_rewrite,
    infer_rewrite_during_load, mark_rows_retained, track_removals,
};
pub use rules::{ColumnPolicy, RuleBinder, TableRules, check_hmac_key, has_stricter_rules};
pub use stored_table::StoredTable;
pub use table_requests::{check_row_resync, find_unrestorable_changes, is_repaired_on_resume};
pub use topic_compatibility::{IncompatibleChange, requires_new_topics};
pub use topic_names::{TopicNames, assign_topics, remove_collision_suffix};
pub use topic_routes::{
    RoutedTopic, get_heartbeat_topic, get_message_topic, get_transaction_topic, list_event_topics, route_topic,
};
pub use topic_transfer::{find_topic_transfers, transfer_topics};
pub use transition::{LoadReason, StaleReason, TableTransition, TransitionAction, classify_transition};
pub use writes::{check_write, find_leaf_write_error, find_write_errors};
