//! The text of `status`. It fits one screen for any number of tables, and lists those that need attention first.

use std::time::Duration;

use indicatif::{HumanBytes, HumanCount};

use super::collect::{PipelineCondition, PipelineStatus, TableStatus};
use crate::cli::output::{format_cause, format_count, format_error};
use crate::cli::progress::format_repair;
use crate::model::table_state::TableState;
use crate::postgres::slot::ReplicationSlot;

const MAX_LISTED_TABLES: usize = 20;
const MAX_LISTED_SLOTS: usize = 5;

pub fn format_status(status: &PipelineStatus) -> Vec<String> {
    let mut lines = vec![format_field("Pipeline", &status.name), format_field("State", status.condition.get_name())];
    if let Some(error) = status.get_failure() {
        lines.extend([format_field("Code", error.code.as_str()), format_field("Cause", &format_cause(error))]);
        lines.extend(error.mend.iter().map(|mend| format_field("Mend", mend)));
    }
    let lag_time = status.lag_seconds.map(|seconds| match seconds {
        ..60.0 => format!("{seconds:.1} s"),
        _ => humantime::format_duration(Duration::from_secs(seconds as u64)).to_string(),
    });
    let lag: Vec<_> = lag_time.into_iter().chain(status.lag_bytes.map(|bytes| HumanBytes(bytes).to_string())).collect();
    lines.extend((!lag.is_empty()).then(|| format_field("Lag", &lag.join(", "))));
    match &status.slot {
        Some(slot) => lines.push(format_field("Slot", &format_own_slot(slot))),
        None if status.errors.is_empty() || status.condition == PipelineCondition::Stopped => {
            lines.push(format_field("Slot", "none"))
        }
        None => {}
    }
    let standby_wait = status.slot.as_ref().and_then(ReplicationSlot::find_standby_wait);
    lines.extend(standby_wait.map(|error| format_field("Waiting", &format_error(&error))));
    lines.extend(status.outbox_error.iter().map(|error| format_field("Outbox", &format_error(error))));
    for (label, errors) in [("Writes", &status.write_errors), ("Warning", &status.warnings)] {
        lines.extend(errors.iter().take(MAX_LISTED_TABLES).map(|error| format_field(label, &format_error(error))));
        lines.extend(format_omitted_count(errors.len().saturating_sub(MAX_LISTED_TABLES)));
    }
    lines.extend(format_tables(status));
    lines.extend(format_other_slots(&status.other_slots));
    lines
}

fn format_field(label: &str, value: &str) -> String {
    format!("{label:10}{value}")
}

fn format_bytes(byte_count: i64) -> String {
    HumanBytes(byte_count.max(0) as u64).to_string()
}

fn format_own_slot(slot: &ReplicationSlot) -> String {
    let (name, retained) = (&slot.name, format_bytes(slot.retained_bytes));
    match slot.headroom_bytes {
        _ if slot.is_lost => format!("{name} is lost; run `pgsluice resync --all`"),
        Some(headroom) => format!("{name} retains {retained} of WAL, with {} of headroom", format_bytes(headroom)),
        None => format!("{name} retains {retained} of WAL, with no limit (max_slot_wal_keep_size)"),
    }
}

fn format_tables(status: &PipelineStatus) -> Vec<String> {
    if status.tables.is_empty() {
        return Vec::new();
    }
    let mut tables: Vec<_> = status.tables.iter().collect();
    tables.sort_by_key(|table| &table.state);
    let groups = tables.chunk_by(|left, right| left.state.get_name() == right.state.get_name());
    let counts =
        groups.map(|group| format!("{} {}", HumanCount(group.len() as u64), status.get_state_name(&group[0].state)));
    let mut lines = vec![String::new(), format_field("Tables", &counts.collect::<Vec<_>>().join(", "))];
    let (listed, omitted) = tables.split_at(tables.len().min(MAX_LISTED_TABLES));
    let width = listed.iter().map(|table| table.name.to_string().chars().count()).max().unwrap_or_default();
    lines.extend(listed.iter().map(|TableStatus { name, state, repair, .. }| {
        let detail = match state {
            TableState::Held => ": the config has rules, and does not name it".into(),
            TableState::Stale { reason, mend, .. } => format!(": {reason}; {mend}"),
            _ if let Some(repair) = repair => format!(": {}", format_repair(repair)),
            TableState::Loading { percent, rows } => format!(" {percent}%, {}", format_count(*rows, "row")),
            _ => String::new(),
        };
        format!("  {name:width$}  {}{detail}", status.get_state_name(state))
    }));
    lines.extend(format_omitted_count(omitted.len()));
    lines
}

fn format_other_slots(slots: &[ReplicationSlot]) -> Vec<String> {
    if slots.is_empty() {
        return Vec::new();
    }
    let mut lines = vec![String::new(), "Other slots that retain WAL".into()];
    let (listed, omitted) = slots.split_at(slots.len().min(MAX_LISTED_SLOTS));
    let width = listed.iter().map(|slot| slot.name.len()).max().unwrap_or_default();
    lines.extend(listed.iter().map(|slot| {
        let activity = if slot.is_active { "active" } else { "inactive" };
        format!("  {:width$}  {}, {activity}", slot.name, format_bytes(slot.retained_bytes))
    }));
    lines.extend(format_omitted_count(omitted.len()));
    lines
}

fn format_omitted_count(count: usize) -> Option<String> {
    (count > 0).then(|| format!("  and {} more; --json lists them all", HumanCount(count as u64)))
}
