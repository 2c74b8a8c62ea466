//! Which differences between a table and its topic follow from the publication or the config, and so pass `verify`.

use crate::config::TableConfig;
use crate::model::definition::TableDefinition;
use crate::model::retention::Retention;
use crate::model::table_progress::TableProgress;

const SHARED_TOPIC: &str = "its topic is shared with other tables";

/// For each kind of difference, the reason for which it is allowed, if it is.
#[derive(Debug, PartialEq)]
pub struct AllowedDifferences {
    /// Rows that are in the table and not in the topic.
    pub missing: Option<&'static str>,
    /// Rows that are in the topic and not in the table.
    pub surplus: Option<&'static str>,
    pub altered: Option<&'static str>,
}

pub fn find_allowed_differences(
    definition: &TableDefinition,
    settings: &TableConfig,
    progress: &TableProgress,
) -> AllowedDifferences {
    let find_reason =
        |reasons: &[(bool, &'static str)]| reasons.iter().find_map(|&(applies, reason)| applies.then_some(reason));
    let (operations, delivery) = (definition.operations, &definition.delivery);
    let no_updates = if delivery.skips_updates { "updates are skipped" } else { "updates are not published" };
    // Without a field that tells the tables apart, the record or the delete of one can replace the row of another.
    let may_share_keys =
        delivery.is_topic_shared && delivery.key_constants.is_empty() && definition.constants.is_empty();
    let has_unidentified_updates = definition.has_unidentified_updates();
    // An update can move a row into the row filter. In a keyless table it produces a different row.
    let can_update_add_rows = definition.filter_oid.is_some() || definition.key.is_empty();
    AllowedDifferences {
        missing: find_reason(&[
            (!settings.load, "load = false"),
            (may_share_keys && !definition.key.is_empty(), SHARED_TOPIC),
            (delivery.skips_inserts, "inserts are skipped"),
            (!operations.insert, "inserts are not published"),
            (!operations.update && can_update_add_rows, no_updates),
        ]),
        surplus: find_reason(&[
            (delivery.is_topic_shared, SHARED_TOPIC),
            (definition.drops_deletes(), "deletes are not sent"),
            (has_unidentified_updates, "a flat update does not identify its old row"),
            (progress.retention == Retention::Archived && !delivery.allows_sweep(), "its topic is not swept"),
            (!operations.delete, "deletes are not published"),
            (progress.retention == Retention::Archived, "archive = true"),
            (!operations.update, no_updates),
        ]),
        altered: find_reason(&[(may_share_keys, SHARED_TOPIC), (!operations.update, no_updates)]),
    }
}
