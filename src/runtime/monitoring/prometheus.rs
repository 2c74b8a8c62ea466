//! The Prometheus metrics. Events are counted when their Kafka transaction has committed.

use std::collections::HashSet;
use std::time::Duration;

use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

use super::status::{ProcessState, ProcessStatus};
use crate::client::clock::get_unix_micros;
use crate::message::Op;
use crate::model::row::TableName;
use crate::sequencer::PendingCommit;

/// Further tables share the label `other`.
const MAX_LABELLED_TABLES: usize = 200;
const COMMIT_BUCKETS: [f64; 10] = [0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0];

pub fn install_recorder() -> PrometheusHandle {
    let builder = PrometheusBuilder::new().set_buckets(&COMMIT_BUCKETS).expect("COMMIT_BUCKETS is not empty");
    let handle = builder.install_recorder().expect("no recorder is installed yet");
    describe_gauge!("pgsluice_last_commit_timestamp_seconds", "When Kafka last acknowledged a commit.");
    describe_counter!("pgsluice_events_total", "Committed events, by table and operation.");
    describe_counter!("pgsluice_event_bytes_total", "Committed keys and values before compression, by table.");
    describe_counter!("pgsluice_exceptions_total", "Committed events with unfit, reread or missing values.");
    describe_counter!("pgsluice_repair_rows_total", "Rows that repairs have compared, sent and deleted, by table.");
    describe_counter!("pgsluice_retries_total", "Sessions that ended in an error.");
    describe_histogram!("pgsluice_commit_duration_seconds", "From a checkpoint to Kafka's acknowledgement.");
    counter!("pgsluice_retries_total").increment(0);
    handle
}

/// The gauges get a new recorder for each scrape, so that a value which is no longer known is absent, not stale.
pub fn render_metrics(counters: &PrometheusHandle, status: &ProcessStatus) -> String {
    let gauge_recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&gauge_recorder, || record_gauges(status));
    gauge_recorder.handle().render() + &counters.render()
}

fn record_gauges(status: &ProcessStatus) {
    describe_gauge!("pgsluice_state", "1 for the state that the process is in.");
    describe_gauge!("pgsluice_error", "1 for the code of the error with which the process is retrying or blocked.");
    describe_gauge!("pgsluice_lag_seconds", "Age of the oldest commit that may not be in Kafka yet.");
    describe_gauge!("pgsluice_lag_bytes", "WAL between the slot's confirmed position and the end.");
    describe_gauge!("pgsluice_retained_wal_bytes", "WAL that the slot keeps on the server.");
    describe_gauge!("pgsluice_wal_headroom_bytes", "WAL that can still be written before the slot is lost.");
    describe_gauge!("pgsluice_published_tables", "Tables in the publication.");
    describe_gauge!("pgsluice_busy_tables", "Tables with a running or pending load or sweep.");
    describe_gauge!("pgsluice_held_tables", "Published tables that the config does not name.");
    describe_gauge!("pgsluice_stale_tables", "Tables that wait for a resync.");
    describe_gauge!("pgsluice_load_progress_ratio", "How much of a table that is loading has been read.");
    describe_gauge!("pgsluice_load_rows", "Rows read so far from a table that is loading.");
    describe_gauge!("pgsluice_repair_seconds_left", "Estimated time until the current step of a table's repair ends.");

    for name in ProcessState::NAMES {
        gauge!("pgsluice_state", "state" => name).set(f64::from(name == status.condition.get_name()));
    }
    if let Some(error) = status.condition.get_error() {
        gauge!("pgsluice_error", "state" => status.condition.get_name(), "code" => error.code.as_str()).set(1.0);
    }
    if let Some(lag) = status.get_lag_seconds(get_unix_micros()) {
        gauge!("pgsluice_lag_seconds").set(lag);
    }
    if let Some(slot) = &status.slot {
        let headroom = slot.headroom_bytes.map_or(f64::INFINITY, |bytes| bytes.max(0) as f64);
        gauge!("pgsluice_wal_headroom_bytes").set(if slot.is_lost { 0.0 } else { headroom });
        gauge!("pgsluice_lag_bytes").set(slot.lag_bytes as f64);
        gauge!("pgsluice_retained_wal_bytes").set(slot.retained_bytes as f64);
    }
    gauge!("pgsluice_published_tables").set(status.published_table_count as f64);
    gauge!("pgsluice_busy_tables").set(status.busy_table_count as f64);
    gauge!("pgsluice_held_tables").set(status.held_table_count as f64);
    gauge!("pgsluice_stale_tables").set(status.stale_table_count as f64);
    for load in status.loads.iter().take(MAX_LABELLED_TABLES) {
        gauge!("pgsluice_load_progress_ratio", "table" => format_table_label(&load.table)).set(load.fraction);
        gauge!("pgsluice_load_rows", "table" => format_table_label(&load.table)).set(load.row_count as f64);
    }
    for listed in status.tables.iter().filter(|_| status.condition.is_running()) {
        if let Some(seconds) = listed.repair.as_ref().and_then(|repair| repair.seconds_left) {
            gauge!("pgsluice_repair_seconds_left", "table" => format_table_label(&listed.table)).set(seconds as f64);
        }
    }
}

/// The exporter treats a backslash as the start of an escape sequence, and would drop or merge some.
fn format_table_label(table: &TableName) -> String {
    table.to_string().replace('\\', r"\\")
}

pub fn increment_retry_count() {
    counter!("pgsluice_retries_total").increment(1);
}

#[derive(Default)]
pub struct CommitMetrics {
    labelled_tables: HashSet<TableName>,
}

impl CommitMetrics {
    pub fn record_commit(&mut self, commit: &PendingCommit, duration: Duration) {
        histogram!("pgsluice_commit_duration_seconds").record(duration);
        gauge!("pgsluice_last_commit_timestamp_seconds").set(get_unix_micros() as f64 / 1e6);
        for (name, counters) in &commit.table_counters {
            if self.labelled_tables.len() < MAX_LABELLED_TABLES && !self.labelled_tables.contains(name) {
                self.labelled_tables.insert(name.clone());
            }
            let table = if self.labelled_tables.contains(name) { format_table_label(name) } else { "other".into() };
            for (op, count) in
                Op::ALL.into_iter().map(|op| (op, counters.event_counts[op as usize])).filter(|(_, count)| *count > 0)
            {
                counter!("pgsluice_events_total", "table" => table.clone(), "op" => op.as_str()).increment(count);
            }
            let exceptions = [
                ("unfit", counters.unfit_count),
                ("reread", counters.reread_count),
                ("missing", counters.missing_count),
            ];
            for (kind, count) in exceptions.into_iter().filter(|(_, count)| *count > 0) {
                counter!("pgsluice_exceptions_total", "table" => table.clone(), "kind" => kind).increment(count);
            }
            // A series that starts at 0 lets `increase()` see the table's first repair.
            let repair_counts = [
                ("compared", counters.repair_compared_count),
                ("sent", counters.repair_sent_count),
                ("deleted", counters.repair_deleted_count),
            ];
            for (kind, count) in repair_counts {
                counter!("pgsluice_repair_rows_total", "table" => table.clone(), "kind" => kind).increment(count);
            }
            counter!("pgsluice_event_bytes_total", "table" => table).increment(counters.byte_count);
        }
    }
}
