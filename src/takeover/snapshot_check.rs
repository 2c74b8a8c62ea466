//! Decides whether Debezium has finished its snapshot: from each partition's newest value, or else from row counts.

use std::collections::{BTreeMap, HashMap};

use tokio_postgres::types::Type;

use super::backlog_match::TopicBacklog;
use super::context::TakeoverContext;
use super::record_inspector::{InspectedRecord, RecordOrigin};
use crate::error::{Error, ErrorCode, Result};
use crate::model::lsn::Lsn;
use crate::model::pipeline_state::PipelineState;
use crate::model::quote::quote_table;
use crate::model::table_record::TableRecord;

const FINISH_MEND: &str = "start the connector, let it finish the snapshot, stop it, and repeat the takeover";

#[derive(Default)]
pub(super) struct SnapshotEvidence {
    /// The latest snapshot with which a partition ends: its LSN if the records have one, and that partition's topic.
    open_snapshot: Option<(Option<Lsn>, String)>,
    /// The highest LSN of a streamed record, or of a snapshot's last record.
    finished_at: Option<Option<Lsn>>,
    /// Some record does not say whether it is from a snapshot, or whether it is that snapshot's last.
    has_unmarked_records: bool,
    pub has_incremental_snapshot: bool,
}

impl SnapshotEvidence {
    pub fn add_newest_value(&mut self, topic: &str, record: &InspectedRecord) {
        let lsn = record.fingerprint.lsn;
        match record.origin {
            RecordOrigin::Snapshot => self.open_snapshot = self.open_snapshot.take().max(Some((lsn, topic.into()))),
            RecordOrigin::Stream | RecordOrigin::SnapshotEnd => self.finished_at = self.finished_at.max(Some(lsn)),
            RecordOrigin::IncrementalSnapshot => {
                (self.finished_at, self.has_incremental_snapshot) = (self.finished_at.max(Some(lsn)), true);
            }
            RecordOrigin::UnnumberedSnapshot | RecordOrigin::Unknown => self.has_unmarked_records = true,
        }
    }

    /// Returns false if the records cannot show it. `has_streamed` says that a topic has a change of the backlog.
    pub fn check_finished(&self, confirmed_lsn: Lsn, has_streamed: bool) -> Result<bool> {
        match &self.open_snapshot {
            None => Ok(has_streamed || self.finished_at.is_some() || !self.has_unmarked_records),
            // Debezium confirms nothing during a snapshot.
            Some((lsn, _)) if self.finished_at >= Some(*lsn) || lsn.is_some_and(|lsn| lsn < confirmed_lsn) => Ok(true),
            Some((_, topic)) => Err(Error::new(
                ErrorCode::TakeoverSnapshotUnfinished,
                format!(
                    "the topic {topic} ends with snapshot records, and no topic has that snapshot's last record or a later change"
                ),
                FINISH_MEND,
            )),
        }
    }
}

/// A loaded table that has more rows than its topic has ever had records.
pub(super) struct RowSurplus<'a> {
    table: &'a TableRecord,
    row_count: u64,
}

/// Counts only the tables whose statistics suggest a surplus.
pub(super) fn find_row_surpluses<'a>(
    context: &TakeoverContext,
    state: &'a PipelineState,
) -> Result<Vec<RowSurplus<'a>>> {
    let TakeoverContext { pipeline, runtime, sql, .. } = context;
    let tables = state.tables.values().filter(|table| {
        let definition = &table.definition;
        definition.get_settings(&pipeline.config).load
            && definition.operations.insert
            && definition.filter_oid.is_none()
            && !definition.delivery.is_outbox
    });
    let oids = Vec::from_iter(tables.clone().map(|table| table.definition.oid));
    let query = "SELECT oid, reltuples::int8 FROM pg_class WHERE oid = ANY($1)";
    let rows = runtime.block_on(sql.query_typed(query, &[(&oids, Type::OID_ARRAY)]))?;
    let estimates: HashMap<u32, i64> = rows.iter().map(|row| (row.get(0), row.get(1))).collect();
    let mut surpluses = Vec::new();
    for table in tables {
        let (definition, record_count) = (&table.definition, count_records(table));
        if estimates.get(&definition.oid).is_some_and(|&estimate| estimate <= 0 || estimate as u64 > record_count) {
            let scope = if definition.is_partitioned { "" } else { "ONLY " };
            let query = format!("SELECT count(*) FROM {scope}{}", quote_table(&definition.name));
            let row_count = context.count_rows(&query)?.unwrap_or_default();
            surpluses.extend((row_count > record_count).then_some(RowSurplus { table, row_count }));
        }
    }
    Ok(surpluses)
}

fn count_records(table: &TableRecord) -> u64 {
    table.topics.iter().flat_map(|topic| &topic.takeover_offsets).sum::<i64>() as u64
}

impl RowSurplus<'_> {
    /// Fails unless the backlog, which must have been read after the rows were counted, can explain the surplus.
    pub fn check_backlog(&self, backlogs: &BTreeMap<String, TopicBacklog>) -> Result<()> {
        let (name, row_count, record_count) = (&self.table.definition.name, self.row_count, count_records(self.table));
        if row_count
            <= record_count + backlogs.get(&self.table.subject_prefix).map_or(0, |backlog| backlog.record_count)
        {
            return Ok(());
        }
        Err(Error::new(
            ErrorCode::TakeoverSnapshotUnfinished,
            format!("{name} has {row_count} rows, but its topic has had only {record_count} records"),
            format!("{FINISH_MEND}. If the table was never in a snapshot, set `load = false` for it"),
        ))
    }
}
