//! Transfers a table's topics to its new name, if its `topic` setting gives the same topics under both names.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::resolved_catalog::ResolvedCatalog;
use crate::config::Config;
use crate::message::render_topic_template;
use crate::model::control_request::ResyncRequest;
use crate::model::definition::TableDefinition;
use crate::model::row::TableName;
use crate::model::table_record::TableRecord;

/// Returns the old and the new name of each of the `stored` records that a table of `catalog` takes over.
pub fn find_topic_transfers<'a>(
    pipeline_name: &str,
    catalog: &ResolvedCatalog,
    config: &Config,
    stored: impl Iterator<Item = &'a TableRecord>,
    resyncs: &[&ResyncRequest],
) -> Vec<(TableName, TableName)> {
    let render_topic_pattern = |definition: &TableDefinition| {
        Some(render_topic_template(definition.topic.as_ref()?, pipeline_name, &definition.name, "{}"))
    };
    // A table that takes over a name takes that name's topics, even before it is published.
    let is_name_in_use = |name: &TableName| {
        catalog.tables.contains_key(name)
            || (catalog.unpublished_tables.contains(name) && config.tables.contains_key(name))
    };
    let (mut stored_names, mut candidates) = (HashSet::new(), HashMap::<String, Vec<&TableDefinition>>::new());
    for record in stored {
        let old = &*record.definition;
        stored_names.insert(&old.name);
        if !is_name_in_use(&old.name) {
            let tenant_pattern = old.tenant_index.and_then(|_| render_topic_pattern(old));
            candidates.entry(tenant_pattern.unwrap_or_else(|| record.subject_prefix.clone())).or_default().push(old);
        }
    }
    let new_tables = catalog.tables.values().filter(|new| !stored_names.contains(&new.name));
    let transfers = new_tables.filter_map(|new| {
        let owners = candidates.get_mut(&render_topic_pattern(new)?)?;
        // Another table's rows are replaced only on request.
        let is_purging = resyncs.iter().any(|resync| resync.is_purge && resync.table.as_ref() == Some(&new.name));
        let owner = owners.extract_if(.., |old| is_purging || old.oid == new.oid).next()?;
        Some((owner.name.clone(), new.name.clone()))
    });
    transfers.collect()
}

/// Gives `record` the name of `new`. The record counts as having left the publication, so that the transition to `new`
/// checks its key and repairs it.
pub fn transfer_topics(record: &mut TableRecord, new: &TableDefinition) {
    let definition = Arc::make_mut(&mut record.definition);
    let old_name = std::mem::replace(&mut definition.name, new.name.clone());
    definition.topic.clone_from(&new.topic);
    if let Some(key_schema) = &mut record.key_schema {
        key_schema.first_table_name.get_or_insert(old_name);
    }
    record.left_publication = true;
}
