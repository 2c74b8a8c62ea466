use std::sync::Arc;

use super::fixture::{
    ComponentFixture, FIRST_OID, FIRST_POSITION, build_context, build_definition, build_snapshot, build_state,
};
use crate::error::ErrorCode;
use crate::message::Op;
use crate::model::definition::TableDefinition;
use crate::model::lsn::Lsn;
use crate::model::repair::Repair;
use crate::model::retention::Retention;
use crate::model::table_phase::TablePhase;
use crate::model::table_read::{Chunk, ChunkMethod, ChunkRequest, ChunkResult, ExportedSnapshot, XminFilter};
use crate::sequencer::load::{LoadScheduler, check_chunk};
use crate::sequencer::record_writer::WriteTime;
use crate::sequencer::{Limits, SequencerContext, StepError};

const CHUNK_LSN: Lsn = Lsn(100);

struct LoadFixture {
    components: ComponentFixture,
    loads: LoadScheduler,
}

fn build_chunk(text: &str, end_tid: u64) -> Chunk {
    let (row_count, snapshot) = (text.lines().count() as u64, build_snapshot(10));
    Chunk { text: text.into(), row_count, filenode: FIRST_OID, end_tid, snapshot, insert_lsn: CHUNK_LSN }
}

impl LoadFixture {
    fn new(context: SequencerContext, definition: TableDefinition) -> Self {
        let mut components = ComponentFixture::from_state(context, build_state([definition]));
        components.build_encoder();
        components.start_reload();
        components.tables.lifecycle.take_phase_changes();
        Self { loads: LoadScheduler::new(Arc::clone(&components.context)), components }
    }

    /// A keyless partitioned table whose `archive` is unset, with a snapshot for its reload. Its second leaf is empty.
    fn with_keyless_reload(max_staged_bytes: usize) -> Self {
        let mut definition = TableDefinition { key: Vec::new(), is_partitioned: true, ..build_definition(0) };
        definition.leaves.extend(build_definition(1).leaves);
        let context = build_context();
        let limits = Limits { max_staged_bytes, ..context.limits };
        let mut fixture = Self::new(SequencerContext { limits, ..context }, definition);
        fixture.supply_snapshot(10);
        fixture.advance_keyless_load(CHUNK_LSN);
        fixture
    }

    fn supply_snapshot(&mut self, xmax: u32) {
        self.components.tables.registry.set_catalog_snapshot(build_snapshot(xmax), CHUNK_LSN);
        let exported = ExportedSnapshot { name: "s".into(), snapshot: build_snapshot(xmax), insert_lsn: CHUNK_LSN };
        self.loads.supply_exported_snapshot(&mut self.components.tables, exported, &[FIRST_OID + 1]);
    }

    fn request_read(&mut self) -> Option<ChunkRequest> {
        let ComponentFixture { tables, writer, conflicts, .. } = &mut self.components;
        self.loads.create_next_chunk_request(tables, conflicts, writer.get_next_position(), 3)
    }

    fn read_chunk(&mut self, result: ChunkResult) -> ChunkRequest {
        let request = self.request_read().unwrap();
        self.loads.supply_chunk(&mut self.components.tables, &mut self.components.conflicts, request.id, result);
        request
    }

    fn write_chunk(&mut self, stream_lsn: Lsn) -> bool {
        let ComponentFixture { tables, writer, conflicts, .. } = &mut self.components;
        self.loads
            .write_due_chunk(tables, writer, conflicts, WriteTime { stream_lsn, now_micros: 0 })
            .unwrap()
            .is_some()
    }

    fn advance_keyless_load(&mut self, stream_lsn: Lsn) {
        let ComponentFixture { tables, writer, conflicts, deferred, .. } = &mut self.components;
        let (load, time) = (self.loads.get_keyless_load_mut().unwrap(), WriteTime { stream_lsn, now_micros: 0 });
        load.advance_stages(tables, writer, deferred, time).unwrap();
        while load.write_staged_chunk(tables, writer, conflicts, time).unwrap() {
            load.advance_stages(tables, writer, deferred, time).unwrap();
        }
    }

    /// Reads and writes a chunk of one row. Returns the numbers of `t` and `r` events so far.
    fn load_keyless_chunk(&mut self, end_tid: u64) -> [u64; 2] {
        self.read_chunk(ChunkResult::Rows(build_chunk("1\ta\n", end_tid)));
        assert!(self.write_chunk(Lsn(0)));
        self.advance_keyless_load(CHUNK_LSN);
        [Op::Truncate, Op::Read].map(|op| self.components.count_events(op))
    }

    /// Returns whether the load continues.
    fn truncate_leaf(&mut self, leaf_index: usize, lsn: Lsn) -> bool {
        let mut definition = (*self.components.tables.registry.get_definition(0)).clone();
        definition.leaves[leaf_index].filenode += 10;
        self.loads.get_keyless_load_mut().unwrap().absorb_leaf_changes(&self.components.tables, 0, &definition, lsn)
    }
}

#[test]
fn chunk_waits_for_the_stream_and_omits_streamed_keys() {
    let mut fixture = LoadFixture::new(build_context(), build_definition(0));
    fixture.components.conflicts.record_xid(7);
    assert_eq!(fixture.read_chunk(ChunkResult::Rows(build_chunk("1\ta\n2\tb\n", 5))).required_xids, [7]);
    let streamed_key = fixture.components.encode_key("1");
    fixture.components.conflicts.record_key(0, (Default::default(), &streamed_key), FIRST_POSITION);
    assert!(!fixture.write_chunk(Lsn(CHUNK_LSN.0 - 1)));
    assert!(fixture.write_chunk(CHUNK_LSN));
    assert_eq!(fixture.components.count_events(Op::Read), 1);
    let expected = TablePhase::Sweeping { cutoff_position: FIRST_POSITION, truncated_at: None };
    assert_eq!(fixture.components.get_progress().phase, expected);
}

#[test]
fn ranges_are_disjoint_and_a_rewrite_restarts_the_leaf() {
    let mut fixture = LoadFixture::new(build_context(), build_definition(0));
    assert_eq!(fixture.read_chunk(ChunkResult::Rows(build_chunk("", 25))).tid_range, 0..10);
    assert!(fixture.request_read().is_none());
    fixture.write_chunk(CHUNK_LSN);
    assert_eq!(fixture.request_read().unwrap().tid_range, 10..20);
    let rewritten_chunk = Chunk { filenode: FIRST_OID + 1, ..build_chunk("1\ta\n", 25) };
    assert_eq!(fixture.read_chunk(ChunkResult::Rows(rewritten_chunk)).tid_range, 20..25);
    fixture.write_chunk(CHUNK_LSN);
    assert_eq!((fixture.request_read().unwrap().tid_range, fixture.components.count_events(Op::Read)), (0..10, 0));
}

#[test]
fn reload_stages_every_row_before_its_truncate_event_while_archive_is_unset() {
    let mut fixture = LoadFixture::with_keyless_reload(100);
    assert_eq!(fixture.load_keyless_chunk(15), [0, 0]);
    assert_eq!(fixture.load_keyless_chunk(15), [1, 2]);
    assert_eq!(fixture.components.get_progress().phase, TablePhase::Streaming);
}

#[test]
fn reload_that_is_too_large_to_stage_writes_no_truncate_event() {
    for cause in ["test", Repair::RESYNC_CAUSE] {
        let mut fixture = LoadFixture::with_keyless_reload(1);
        fixture.components.tables.lifecycle.get_progress_mut(0).repair.as_mut().unwrap().cause = cause.into();
        assert_eq!(fixture.load_keyless_chunk(15), [0, 0]);
        let error = fixture.components.get_progress().get_stale_error(&build_definition(0).name).unwrap();
        assert!(error.mend.unwrap().contains("archive = false"));
    }
}

#[test]
fn reload_that_restarts_after_its_truncate_event_is_staged_if_it_fits() {
    for (max_staged_bytes, expected_counts) in [(100, [0, 0]), (1, [1, 1])] {
        let mut fixture = LoadFixture::with_keyless_reload(max_staged_bytes);
        fixture.components.tables.lifecycle.get_progress_mut(0).has_rows_to_replace = false;
        assert_eq!(fixture.load_keyless_chunk(15), expected_counts);
    }
}

#[test]
fn restarted_load_writes_no_truncate_event_once_rows_were_removed() {
    let mut fixture = LoadFixture::with_keyless_reload(100);
    let progress = fixture.components.tables.lifecycle.get_progress_mut(0);
    (progress.has_rows_to_replace, progress.repair) = (false, None);
    progress.retention = Retention::Undecided { reason: "test".into() };
    assert_eq!(fixture.load_keyless_chunk(5), [0, 0]);
    assert_eq!(fixture.components.get_progress().phase, TablePhase::Streaming);
}

#[test]
fn postponed_chunk_keeps_the_snapshot_and_an_outdated_one_discards_it() {
    let mut fixture = LoadFixture::with_keyless_reload(100);
    fixture.load_keyless_chunk(15);
    fixture.read_chunk(ChunkResult::Postponed);
    assert!(fixture.request_read().is_none() && !fixture.components.tables.lifecycle.has_phase_changes());
    fixture.loads.resume_postponed_tables();
    assert_eq!(fixture.read_chunk(ChunkResult::Outdated).tid_range, 10..15);
    assert!(fixture.components.tables.lifecycle.has_phase_changes());
}

#[test]
fn only_an_empty_partition_can_be_truncated_during_a_keyless_load() {
    let truncate_lsn = Lsn(CHUNK_LSN.0 + 10);
    assert!(!LoadFixture::with_keyless_reload(100).truncate_leaf(0, truncate_lsn));
    for (commit_lsn, is_restarted) in [(CHUNK_LSN, true), (truncate_lsn, false)] {
        let mut fixture = LoadFixture::with_keyless_reload(100);
        assert!(fixture.truncate_leaf(1, truncate_lsn));
        assert_eq!(fixture.load_keyless_chunk(5), [1, 1]);
        assert!(matches!(fixture.components.get_progress().phase, TablePhase::Loading { .. }));
        let load = fixture.loads.get_keyless_load_mut().unwrap();
        load.record_relation(&mut fixture.components.tables, FIRST_OID + 1, commit_lsn);
        assert_eq!(fixture.components.get_progress().phase == TablePhase::Pending, is_restarted);
    }
}

#[test]
fn interrupted_insert_only_load_continues_and_then_reads_the_newer_rows() {
    let mut definition = build_definition(0);
    definition.operations.update = false;
    let mut fixture = LoadFixture::new(build_context(), definition);
    let expected_reads = [
        (Some(10), 0, None, None),
        (Some(20), 10, None, Some(10)),
        (None, 0, Some(10), None),
        (Some(30), 10, Some(10), Some(20)),
        (None, 0, Some(20), None),
        (None, 10, Some(20), None),
    ];
    for (new_xmax, start_tid, min_xid, end_xid) in expected_reads {
        if let Some(xmax) = new_xmax {
            fixture.loads.cancel_reads(0);
            fixture.supply_snapshot(xmax);
        }
        let request = fixture.read_chunk(ChunkResult::Rows(build_chunk("", 15)));
        let ChunkMethod::CurrentVersions(filter) = request.method else { panic!("{request:?}") };
        assert_eq!((request.tid_range.start, filter), (start_tid, XminFilter { min_xid, end_xid }));
        assert!(fixture.write_chunk(CHUNK_LSN));
    }
    assert!(matches!(fixture.components.get_progress().phase, TablePhase::Sweeping { .. }));
}

#[test]
fn chunk_check_finds_an_oversized_row_and_writes_nothing() {
    let ComponentFixture { mut tables, mut writer, context, .. } = ComponentFixture::new(build_definition(0));
    check_chunk(&mut tables, &mut writer, &build_definition(0), &build_chunk("1\ta\n", 5)).unwrap();
    let oversized_chunk = build_chunk(&format!("1\t{}\n", "x".repeat(context.max_record_bytes)), 5);
    let result = check_chunk(&mut tables, &mut writer, &build_definition(0), &oversized_chunk);
    assert!(matches!(result, Err(StepError::Failed(error)) if error.code == ErrorCode::RecordTooLarge));
    assert!(writer.get_batch_mut().get_bytes().is_empty());
}
