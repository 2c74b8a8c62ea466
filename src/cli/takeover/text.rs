//! The text of `takeover`.

use indicatif::HumanCount;

use crate::cli::output::format_count;
use crate::client::pipeline::Pipeline;
use crate::takeover::{PlannedTopic, TakeoverPlan};
use crate::verify::TableComparison;

const MAX_LISTED_TOPICS: usize = 20;

/// The warnings come first.
pub fn format_plan(pipeline: &Pipeline, slot_name: &str, plan: &TakeoverPlan) -> Vec<String> {
    let mut lines = format_warnings(plan);
    let (own_slot_name, start_lsn) = (&pipeline.slot_name, plan.start_lsn);
    lines.push(format!("{} takes over from Debezium, with no load:", pipeline.name));
    lines.push(match slot_name == own_slot_name {
        true => format!("  slot         {slot_name} continues at {start_lsn}"),
        false => format!("  slot         {slot_name} is replaced by {own_slot_name}, which continues at {start_lsn}"),
    });
    lines.extend(pipeline.config.publication.name.iter().map(|name| format!("  publication  {name} is kept")));
    lines.extend(plan.topics.iter().take(MAX_LISTED_TOPICS).map(format_topic));
    let omitted_count = plan.topics.len().saturating_sub(MAX_LISTED_TOPICS) as u64;
    lines.extend((omitted_count > 0).then(|| format!("  and {}", format_count(omitted_count, "more topic"))));
    lines
}

fn format_warnings(plan: &TakeoverPlan) -> Vec<String> {
    let mut lines = Vec::new();
    let mut add_warning = |text: &str, is_affected: fn(&PlannedTopic) -> bool| {
        let topics = Vec::from_iter(plan.topics.iter().filter(|topic| is_affected(topic)));
        if !topics.is_empty() {
            lines.push(text.to_owned());
            lines.extend(topics.iter().map(|topic| format!("  {}", topic.name)).chain([String::new()]));
        }
    };
    add_warning(
        "Repeats cannot be excluded: Debezium's records do not show which of the slot's changes it has written to",
        |topic| topic.backlog.may_repeat,
    );
    add_warning(
        "Debezium was repeating records after a restart. Run `pgsluice verify --repair` afterwards, as a key's latest \
         record may be outdated in",
        |topic| topic.backlog.has_interrupted_replay,
    );
    if !plan.outdated_tables.is_empty() {
        lines.push("These tables will be stale or be repaired, as after DDL, and some of the slot's changes may arrive only as their outcome:".into());
        lines.extend(plan.outdated_tables.iter().map(|table| format!("  {table}")).chain([String::new()]));
    }
    let notes = [
        (
            plan.topics.iter().all(|topic| topic.backlog.sent_count == 0),
            "No change of the slot was found in the topics. Make sure that it is the slot of the connector that wrote them.",
        ),
        (
            plan.may_lack_snapshot_rows,
            "The records do not show whether Debezium has finished its snapshot. --dry-run counts the rows that the topics lack.",
        ),
        (
            plan.has_unbounded_wal,
            "max_slot_wal_keep_size is unlimited, so the slot can fill the server's disk while nothing reads it.",
        ),
    ];
    for (_, note) in notes.into_iter().filter(|(applies, _)| *applies) {
        lines.extend([note.to_owned(), String::new()]);
    }
    lines
}

fn format_topic(PlannedTopic { name, partition_count, backlog }: &PlannedTopic) -> String {
    let action = match partition_count {
        Some(count) => format!("keeps its {} and its retention", format_count(*count as u64, "partition")),
        None => "is created".into(),
    };
    let (sent_count, unsent_count) = (HumanCount(backlog.sent_count), backlog.record_count - backlog.sent_count);
    let counts = match backlog.record_count {
        0 => String::new(),
        _ => format!("; {} to send, {sent_count} sent by Debezium", format_count(unsent_count, "record")),
    };
    format!("  topic        {name} {action}{counts}")
}

pub fn format_summary(comparisons: &[TableComparison]) -> String {
    let result = match comparisons.iter().filter(|comparison| comparison.has_failed()).count() {
        0 => "no difference".into(),
        1 => "1 differs. After the takeover, `pgsluice verify --repair` corrects it".into(),
        count => format!("{count} differ. After the takeover, `pgsluice verify --repair` corrects them"),
    };
    let row_count = format_count(comparisons.iter().map(|comparison| comparison.row_count).sum(), "row");
    let table_count = format_count(comparisons.len() as u64, "table");
    format!("Compared {row_count} in {table_count}: {result}. Nothing was changed.")
}
