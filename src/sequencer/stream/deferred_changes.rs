//! Holds back a keyless table's changes while it loads, because an update or a delete must follow the row it changes.
//!
//! Inserts commute with the load's rows, so deferral begins at the first other change. Deferred frames are kept in
//! memory up to a limit in bytes. Later ones are dropped, and decoded again from a temporary slot. The stream pauses
//! from the overflow until that slot exists, as the pipeline's own slot must not pass the overflow before it is copied.
//!
//! None of this is durable. After a crash the load starts again, behind a `t` event.

use std::collections::{BTreeMap, VecDeque};

use super::decoder::{SourceTransaction, StreamDecoder};
use super::relation_cache::CachedRelation;
use crate::error::Result;
use crate::model::checkpoint::PartialTransaction;
use crate::model::lsn::Lsn;
use crate::model::relation::Relation;
use crate::model::table_read::ExportedSnapshot;
use crate::postgres::codec::frame::take_frame;
use crate::postgres::codec::pgoutput::ChangeKind;
use crate::sequencer::table_registry::TableId;

/// What happens to a change of a keyless table that has an unfinished load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChangeAction {
    Write,
    /// The load sends the resulting rows.
    Skip,
    Defer,
    /// An insert that a coming `t` event deletes, so that it must be sent again as a loaded row.
    WriteAndDefer,
}

pub enum DeferredEvent {
    Begin { transaction: SourceTransaction, origin: Option<Box<str>> },
    Relation(Box<CachedRelation>),
    Change { frame: Box<[u8]>, is_written: bool },
}

/// The first change that did not fit in memory.
#[derive(Clone, Debug, PartialEq)]
pub struct ReplayStart {
    /// The temporary slot's stream starts here.
    pub lsn: Lsn,
    pub(super) buffered_part: PartialTransaction,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DeferralStage {
    /// The load has not written its `t` event.
    BeforeTruncate,
    Loading,
    /// Every row of the load is written.
    Replaying,
}

struct DeferredTable {
    table_id: TableId,
    relation_oid: u32,
    snapshot: ExportedSnapshot,
    stage: DeferralStage,
    start_lsn: Lsn,
    events: VecDeque<DeferredEvent>,
    byte_count: usize,
    last_relation: Option<(Relation, Option<bool>)>,
    /// The commit LSN and the frame number of the latest deferred change.
    last_change: Option<(Lsn, u64)>,
    replay_start: Option<ReplayStart>,
    /// Set once the temporary slot exists. The transactions that end at or before it have been replayed.
    replayed_lsn: Option<Lsn>,
}

pub struct DeferredChanges {
    max_bytes: usize,
    table: Option<DeferredTable>,
}

impl DeferredChanges {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, table: None }
    }

    /// The stream is at `start_lsn`, and has had no transaction that `snapshot` lacks.
    pub fn start_deferral(&mut self, table_id: TableId, relation_oid: u32, snapshot: ExportedSnapshot, start_lsn: Lsn) {
        self.table = Some(DeferredTable {
            table_id,
            relation_oid,
            snapshot,
            stage: DeferralStage::BeforeTruncate,
            start_lsn,
            events: VecDeque::new(),
            byte_count: 0,
            last_relation: None,
            last_change: None,
            replay_start: None,
            replayed_lsn: None,
        });
    }

    pub fn set_stage(&mut self, stage: DeferralStage) {
        self.table.iter_mut().for_each(|table| table.stage = stage);
    }

    /// Discards the table's changes. Returns false if they were not being deferred.
    pub fn stop_deferral(&mut self, table_id: TableId) -> bool {
        self.table.take_if(|table| table.table_id == table_id).is_some()
    }

    /// `is_replayed` is true for a change that was deferred, and is now due. Without `has_truncate_event`, the load
    /// cannot retract an insert that precedes it, so it alone sends that row.
    pub fn classify_change(
        &self,
        table_id: TableId,
        kind: ChangeKind,
        transaction: SourceTransaction,
        is_replayed: bool,
        has_truncate_event: bool,
    ) -> ChangeAction {
        let is_after_snapshot = |table: &&DeferredTable| {
            let ExportedSnapshot { snapshot, insert_lsn, .. } = &table.snapshot;
            table.table_id == table_id
                && (transaction.commit_lsn >= *insert_lsn || !snapshot.is_visible(transaction.xid))
        };
        match (self.table.as_ref().filter(is_after_snapshot), kind) {
            (Some(_), _) if is_replayed => ChangeAction::Write,
            (None, ChangeKind::Insert) if !is_replayed && has_truncate_event => ChangeAction::Write,
            (None, _) => ChangeAction::Skip,
            (Some(table), ChangeKind::Insert) if table.stage == DeferralStage::BeforeTruncate => {
                if has_truncate_event {
                    ChangeAction::WriteAndDefer
                } else {
                    ChangeAction::Defer
                }
            }
            (Some(table), ChangeKind::Insert) if table.last_change.is_none() => ChangeAction::Write,
            (Some(_), _) => ChangeAction::Defer,
        }
    }

    /// Defers the first of `frames`, a change of `cached` that is not counted yet. Safe to repeat.
    #[cold]
    pub fn defer_change(
        &mut self,
        cached: &CachedRelation,
        decoder: &StreamDecoder,
        frames: &[u8],
        is_written: bool,
    ) -> Result<()> {
        let table = self.table.as_mut().expect("only a table that is being loaded has deferred changes");
        let (transaction, frame_number) = (decoder.get_transaction(), decoder.get_frame_number());
        let commit_lsn = transaction.commit_lsn;
        let previous_change = table.last_change.replace((commit_lsn, frame_number));
        if table.replay_start.is_some() || previous_change == table.last_change {
            return Ok(());
        }
        if previous_change.is_none_or(|(lsn, _)| lsn != commit_lsn) {
            let origin = decoder.get_origin();
            table.push_event(
                DeferredEvent::Begin { transaction, origin: origin.map(Into::into) },
                origin.map_or(0, str::len),
            );
        }
        let (relation, leaf_identity) = (cached.get_relation(), cached.get_leaf_identity());
        if table.last_relation.as_ref().is_none_or(|last| (&last.0, last.1) != (relation, leaf_identity)) {
            table.last_relation = Some((relation.clone(), leaf_identity));
            let copy = CachedRelation::new(relation.clone(), leaf_identity);
            table.push_event(DeferredEvent::Relation(Box::new(copy)), size_of_val(&*relation.columns));
        }
        let mut rest = frames;
        take_frame(&mut rest)?;
        let frame = &frames[..frames.len() - rest.len()];
        table.push_event(DeferredEvent::Change { frame: frame.into(), is_written }, frame.len());
        if table.byte_count > self.max_bytes {
            let change_counts = BTreeMap::from([(relation.oid, cached.get_change_count(commit_lsn) + 1)]);
            let buffered_part = PartialTransaction { commit_lsn, change_counts, message_count: 0 };
            table.replay_start = Some(ReplayStart { lsn: decoder.get_lsn(), buffered_part });
        }
        Ok(())
    }

    /// Whether a change has been streamed that is not written yet.
    #[inline]
    pub fn has_changes(&self) -> bool {
        self.table.as_ref().is_some_and(|table| {
            let is_slot_behind = table.replayed_lsn.zip(table.last_change).is_some_and(|(lsn, last)| lsn <= last.0);
            is_slot_behind || !table.events.is_empty()
        })
    }

    /// Whether the buffer is full and no temporary slot has the later changes, so that the stream must wait.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.table.as_ref().is_some_and(|table| table.replay_start.is_some() && table.replayed_lsn.is_none())
    }

    /// No deferred change is older than this.
    pub fn get_start_lsn(&self) -> Option<Lsn> {
        self.table.as_ref().map(|table| table.start_lsn)
    }

    /// Set while a temporary slot is needed.
    pub fn get_replay_start(&self) -> Option<&ReplayStart> {
        self.table.as_ref().filter(|table| table.stage != DeferralStage::BeforeTruncate)?.replay_start.as_ref()
    }

    pub fn supply_replay_slot(&mut self) {
        if let Some(table) = &mut self.table {
            table.replayed_lsn = table.replayed_lsn.or(table.replay_start.as_ref().map(|start| start.lsn));
        }
    }

    /// The temporary slot's transactions up to `lsn` have been replayed.
    pub(super) fn set_replayed_lsn(&mut self, lsn: Lsn) {
        self.table.iter_mut().for_each(|table| table.replayed_lsn = Some(lsn));
    }

    /// The OID of the table, once its deferred changes may be written.
    pub fn get_replayable_oid(&self) -> Option<u32> {
        self.table.as_ref().filter(|table| table.stage == DeferralStage::Replaying).map(|table| table.relation_oid)
    }

    pub(super) fn has_buffered_events(&self) -> bool {
        self.table.as_ref().is_some_and(|table| !table.events.is_empty())
    }

    /// If this empties a buffer that no slot continues, the stream can defer its changes in memory again.
    pub(super) fn pop_event(&mut self) -> Option<DeferredEvent> {
        let table = self.table.as_mut()?;
        let event = table.events.pop_front();
        if event.is_none() && table.replayed_lsn.is_none() {
            (table.byte_count, table.replay_start) = (0, None);
        }
        event
    }

    /// Restores an event that could not be processed yet.
    pub(super) fn restore_event(&mut self, event: DeferredEvent) {
        self.table.as_mut().expect("`event` is from `pop_event`").events.push_front(event);
    }
}

impl DeferredTable {
    fn push_event(&mut self, event: DeferredEvent, heap_bytes: usize) {
        self.byte_count += size_of::<DeferredEvent>() + heap_bytes;
        self.events.push_back(event);
    }
}
