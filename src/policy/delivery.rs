//! Applies the event settings, the outbox routers and the topic routes to a table's definition.

use std::sync::Arc;

use super::topic_routes::route_table;
use crate::config::{Config, PublishOperation, TableConfig, TruncateMode};
use crate::error::{Error, ErrorCode};
use crate::message::build_topic_name;
use crate::model::definition::{ColumnDefinition, KeyColumn, TableDefinition};
use crate::model::delivery::TableDelivery;

/// Returns an error if the table cannot be routed.
pub(super) fn apply_delivery_settings(definition: &mut TableDefinition, config: &Config) -> Option<Error> {
    let (settings, router) = (definition.get_settings(config), config.outbox.find_table_router(&definition.name));
    let delivery = build_delivery(settings, router.is_some());
    let operations = &mut definition.operations;
    operations.insert &= !delivery.skips_inserts;
    operations.update &= !delivery.skips_updates;
    operations.delete &= !delivery.skips_deletes;
    operations.truncate &= !delivery.skips_truncates;
    definition.delivery = delivery;
    let table = definition.name.clone();
    let build_error = |cause, mend| Some(Error::new(ErrorCode::TableSettingsConflict, cause, mend).with_table(&table));
    if let Some(router) = router {
        if settings.topic.is_some() {
            return build_error(format!("{table} has both an outbox router and a `topic`"), "remove one of them");
        }
        let find_index = |name: &str| definition.columns.iter().position(|column| column.name == name);
        // The load of a keyless table skips the inserts that precede it, and an event's row may be deleted by then.
        if definition.key.is_empty() {
            definition.key.extend(
                find_index(&router.id_column).map(|column_index| KeyColumn { column_index, ..KeyColumn::default() }),
            );
            definition.lacks_replica_identity = false;
        }
        let name = router.iter_required_columns().find(|name| find_index(name).is_none())?;
        let cause = format!("the outbox router of {table} needs the column {name:?}, which is missing or withheld");
        return build_error(cause, "correct the router's columns or its `tables` under [[outbox.routers]]");
    }
    if settings.topic.is_some() {
        return None;
    }
    let topic = route_table(config, &table, definition.message_options.is_debezium());
    if topic.schema_prefix.is_some() && definition.message_options.is_debezium() {
        Arc::make_mut(&mut definition.message_options).schema_prefix = topic.schema_prefix;
    }
    (definition.delivery.key_constants, definition.delivery.is_topic_shared) =
        (topic.key_constants, topic.is_declared_shared);
    // A table that keeps its default topic keeps its definition too.
    if topic.name != build_topic_name(config.get_pipeline_name(), &table) {
        definition.topic = topic.name.parse().ok();
        if definition.topic.is_none() {
            return build_error(format!("a route gives {table} an empty topic name"), "correct [[topics.routes]]");
        }
    }
    None
}

fn build_delivery(settings: &TableConfig, is_outbox: bool) -> TableDelivery {
    let is_skipped = |operation| settings.skip.contains(&operation);
    TableDelivery {
        skips_inserts: is_skipped(PublishOperation::Insert),
        skips_updates: is_outbox || is_skipped(PublishOperation::Update),
        skips_deletes: is_outbox || is_skipped(PublishOperation::Delete),
        skips_truncates: is_outbox || is_skipped(PublishOperation::Truncate),
        skips_unchanged: settings.skip_unchanged,
        omits_tombstones: !settings.tombstones,
        has_truncate_events: settings.truncate == TruncateMode::Event && !is_skipped(PublishOperation::Truncate),
        is_sweep_disabled: !settings.sweep,
        is_outbox,
        ..TableDelivery::default()
    }
}

impl TableDefinition {
    /// Whether a row that was removed without a streamed DELETE may be deleted from the topic.
    #[inline]
    pub fn can_delete_removed_rows(&self) -> bool {
        self.operations.delete && self.delivery.allows_sweep()
    }

    /// The columns of its records' key.
    pub fn iter_record_key_columns(&self) -> impl Iterator<Item = &ColumnDefinition> {
        let message_key = &self.delivery.message_key;
        let key_columns = self.iter_key_columns().filter(|_| message_key.is_empty());
        key_columns.chain(message_key.iter().map(|&index| &self.columns[index]))
    }

    /// Whether its records have a key, which spreads them over partitions.
    pub fn has_record_key(&self) -> bool {
        !self.key.is_empty() || !self.delivery.message_key.is_empty()
    }

    /// Debezium also sends one with a null key.
    #[inline]
    pub fn sends_tombstones(&self) -> bool {
        !self.delivery.omits_tombstones && (self.has_record_key() || self.message_options.is_debezium())
    }

    /// Why a key's latest record may belong to another row, if it may.
    pub fn describe_append_only_topic(&self) -> Option<&'static str> {
        match &self.delivery {
            delivery if delivery.is_outbox => Some("it is an outbox table"),
            delivery if delivery.is_topic_shared => Some("its topic is shared with other tables"),
            delivery => delivery.is_append_only().then_some("the key of its records is not unique"),
        }
    }
}
