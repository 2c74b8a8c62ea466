//! Compares one table with its topics, and applies the settings that allow a difference.

use super::comparison::TableComparison;
use super::context::VerifyHost;
use super::feed::TopicFeed;
use super::{keyed, keyless};
use crate::compare::{ComparisonProgress, TableComparer};
use crate::config::Config;
use crate::error::Result;
use crate::model::table_record::TableRecord;

/// Makes one attempt.
pub fn compare_stored_table(
    comparer: &mut TableComparer,
    feed: &mut dyn TopicFeed,
    record: &TableRecord,
    config: &Config,
    progress: &ComparisonProgress,
) -> Result<TableComparison> {
    let mut comparison = TableComparison::new(record);
    let compare_rows = if comparison.is_keyed { keyed::compare_rows } else { keyless::compare_rows };
    if !feed.get_table_progress(&record.definition.name).is_suspended() && comparison.skip_reason.is_none() {
        compare_rows(comparer, &mut VerifyHost::new(feed, record), &mut comparison, progress)?;
    }
    comparison.apply_policy(&record.definition, config, &feed.get_table_progress(&record.definition.name));
    if comparison.missing.count > 0 && comparer.build_topic_settings(&record.topics).has_expiring_topic() {
        comparison.missing.allowed_reason.get_or_insert("the topic's records expire");
    }
    Ok(comparison)
}
