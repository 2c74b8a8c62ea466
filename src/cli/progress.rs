//! Shows the progress of loads and repairs: as bars on a terminal, and otherwise as periodic log events.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};
use tokio::sync::watch;

use super::output::{PROGRESS_BARS, escape_control_characters, format_count};
use crate::client::clock::get_unix_micros;
use crate::model::pipeline_state::PipelineState;
use crate::model::repair_status::{RepairStatus, RepairStep};
use crate::model::row::TableName;
use crate::runtime::{LoadProgress, ProcessStatus};

const LOG_INTERVAL: Duration = Duration::from_secs(5);
const REPAIR_REFRESH_INTERVAL: Duration = Duration::from_millis(200);
const MAX_SHOWN_REPAIRS: usize = 20;
const BAR_STEP_COUNT: f64 = 1000.0;

pub fn create_bar(table: &TableName) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix:30!} {wide_bar} {percent:>3}% {msg:>20} {eta:>4} left");
    let bar = ProgressBar::new(BAR_STEP_COUNT as u64).with_style(style.expect("the template is valid"));
    let label = escape_control_characters(&table.to_string()).into_owned();
    PROGRESS_BARS.add(bar.with_prefix(label).with_finish(ProgressFinish::AndClear))
}

/// `fraction` is between 0 and 1.
pub fn update_bar(bar: &ProgressBar, fraction: f64, row_count: u64) {
    bar.set_position((fraction * BAR_STEP_COUNT) as u64);
    bar.set_message(format!("{} rows", HumanCount(row_count)));
}

pub async fn show_load_progress(mut status: watch::Receiver<ProcessStatus>) {
    let (mut bars, mut last_log_time) = (BTreeMap::<TableName, ProgressBar>::new(), None::<Instant>);
    while status.changed().await.is_ok() {
        let loads = status.borrow_and_update().loads.clone();
        bars.retain(|table, _| loads.iter().any(|load| load.table == *table));
        let is_log_due = PROGRESS_BARS.is_hidden() && last_log_time.is_none_or(|time| time.elapsed() > LOG_INTERVAL);
        for LoadProgress { table, row_count, fraction } in loads {
            if is_log_due {
                last_log_time = Some(Instant::now());
                let percent = (fraction * 100.0).round() as u8;
                tracing::info!(event = "load_progress", %table, percent, row_count, "loading a table");
            }
            update_bar(bars.entry(table).or_insert_with_key(create_bar), fraction, row_count);
        }
    }
}

/// The cause, the step and the counters, on one line.
pub fn format_repair(repair: &RepairStatus) -> String {
    let step = match repair.step {
        RepairStep::Waiting | RepairStep::Sweeping => repair.step.get_name().to_owned(),
        RepairStep::Comparing | RepairStep::Sending => format!("{} {}%", repair.step.get_name(), repair.get_percent()),
    };
    let mut line = format!(
        "{}; {step}, {} compared, {} sent",
        repair.cause,
        format_count(repair.compared_row_count, "row"),
        format_count(repair.sent_row_count, "row")
    );
    line.extend(
        (repair.deleted_key_count > 0).then(|| format!(", {} deleted", format_count(repair.deleted_key_count, "key"))),
    );
    let time_left = repair.seconds_left.map(|seconds| humantime::format_duration(Duration::from_secs(seconds)));
    line.extend(time_left.map(|time_left| format!(", {time_left} left")));
    line
}

/// Shows the repairs that `wait` is waiting for.
#[derive(Default)]
pub struct RepairDisplay {
    shown_repairs: BTreeMap<TableName, ShownRepair>,
    last_refresh_time: Option<Instant>,
}

struct ShownRepair {
    line: ProgressBar,
    last_log: Option<(Instant, RepairStep)>,
}

impl RepairDisplay {
    pub fn show_repairs(&mut self, state: &PipelineState) {
        // A state of many tables takes long to search, and checkpoints are frequent.
        if self.last_refresh_time.is_some_and(|time| time.elapsed() < REPAIR_REFRESH_INTERVAL) {
            return;
        }
        self.last_refresh_time = Some(Instant::now());
        let now = get_unix_micros();
        let repairs = state.table_progress.iter().filter_map(|(table, progress)| {
            Some((table, RepairStatus::from_progress(&state.tables.get(table)?.definition, progress, now)?))
        });
        let mut repairs: Vec<_> = repairs.collect();
        repairs.sort_by_key(|(_, repair)| repair.step == RepairStep::Waiting);
        repairs.truncate(MAX_SHOWN_REPAIRS);
        self.shown_repairs.retain(|shown_table, _| repairs.iter().any(|(table, _)| *table == shown_table));
        for (table, repair) in repairs {
            let shown = self.shown_repairs.entry(table.clone()).or_insert_with(|| {
                let line = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
                ShownRepair { line: PROGRESS_BARS.add(line), last_log: None }
            });
            shown
                .line
                .set_message(escape_control_characters(&format!("{table}: {}", format_repair(&repair))).into_owned());
            let is_log_due =
                shown.last_log.is_none_or(|(time, step)| step != repair.step || time.elapsed() > LOG_INTERVAL);
            if PROGRESS_BARS.is_hidden() && is_log_due {
                shown.last_log = Some((Instant::now(), repair.step));
                log_repair(table, &repair);
            }
        }
    }
}

fn log_repair(table: &TableName, repair: &RepairStatus) {
    tracing::info!(
        event = "repair_progress",
        %table,
        cause = repair.cause,
        step = repair.step.get_name(),
        percent = repair.get_percent(),
        rows_compared = repair.compared_row_count,
        rows_sent = repair.sent_row_count,
        keys_deleted = repair.deleted_key_count,
        seconds_left = repair.seconds_left,
        "repairing a table"
    );
}
