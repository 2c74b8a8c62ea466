//! Gives each record its [`RecordStamp`], and during a replay of the tails its former position.

use crate::model::delivery_mode::Epoch;
use crate::model::lsn::Lsn;
use crate::model::record_stamp::{EventOrdinal, RecordStamp, StampKind, hash_pipeline_name};
use crate::model::tail::TailRecord;

/// From `ordinal` on, or after it, no record has a position below `position`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct PositionFloor {
    ordinal: EventOrdinal,
    is_after_event: bool,
    position: i64,
}

pub struct RecordStamper {
    epoch: Epoch,
    pipeline_hash: u32,
    /// That of the last event that was processed.
    last_ordinal: EventOrdinal,
    /// Set while an event is being processed.
    open_ordinal: Option<EventOrdinal>,
    has_skipped_reread: bool,
    /// In descending order.
    floors: Vec<PositionFloor>,
    /// The highest position of `floors`.
    end_position: i64,
}

fn get_ordinal_before(lsn: Lsn) -> EventOrdinal {
    EventOrdinal::from_commit(Lsn(lsn.0.saturating_sub(1)))
}

impl RecordStamper {
    /// The stream starts at `start_lsn`.
    pub fn new(pipeline: &str, epoch: Epoch, start_lsn: Lsn) -> Self {
        Self {
            epoch,
            pipeline_hash: hash_pipeline_name(pipeline),
            last_ordinal: get_ordinal_before(start_lsn),
            open_ordinal: None,
            has_skipped_reread: false,
            floors: Vec::new(),
            end_position: 0,
        }
    }

    /// A new slot starts at `lsn`.
    pub fn set_start_lsn(&mut self, lsn: Lsn) {
        self.last_ordinal = get_ordinal_before(lsn);
    }

    pub(super) fn get_epoch(&self) -> Epoch {
        self.epoch
    }

    /// A record that is written again then ranks among `records` as it did before the crash: above those that preceded
    /// it, and, if the replay writes no more records than the last session, below those that followed it.
    pub fn set_position_floors<'a>(&mut self, records: impl Iterator<Item = &'a TailRecord>) {
        for &TailRecord { ordinal, kind, position } in records {
            // A delete is its event's first record, so that a create in another partition gets the next position.
            if kind <= StampKind::Tombstone {
                self.floors.push(PositionFloor { ordinal, is_after_event: false, position });
            }
            self.floors.push(PositionFloor { ordinal, is_after_event: true, position: position.saturating_add(1) });
        }
        self.floors.sort_unstable_by(|left, right| right.cmp(left));
        self.end_position = self.floors.iter().map(|floor| floor.position).max().unwrap_or_default();
    }

    /// Above the position of every record in the tails.
    pub(super) fn get_end_position(&self) -> i64 {
        self.end_position
    }

    pub(super) fn clear_position_floors(&mut self) {
        self.floors = Vec::new();
    }

    pub(super) fn get_open_ordinal(&self) -> Option<EventOrdinal> {
        self.open_ordinal
    }

    /// Returns the position of the event's first record, which is at least `position`.
    #[inline]
    pub(super) fn begin_event(&mut self, ordinal: EventOrdinal, mut position: i64) -> i64 {
        self.open_ordinal = Some(ordinal);
        while let Some(floor) = self.floors.pop_if(|floor| (floor.ordinal, floor.is_after_event) < (ordinal, true)) {
            position = position.max(floor.position);
        }
        position
    }

    /// It applies to the open event's records.
    pub fn mark_reread_skipped(&mut self) {
        self.has_skipped_reread = true;
    }

    /// The ordinal of a change at `lsn` that follows the last event.
    #[inline]
    pub fn get_change_ordinal(&self, lsn: Lsn) -> EventOrdinal {
        match self.last_ordinal {
            last if lsn > last.change_lsn => EventOrdinal { change_lsn: lsn, index: 0, ..last },
            last => EventOrdinal { index: last.index + 1, ..last },
        }
    }

    #[inline]
    pub fn get_commit_ordinal(&self) -> EventOrdinal {
        EventOrdinal::from_commit(self.last_ordinal.commit_lsn)
    }

    /// An event that is not processed is repeated, and gets the same ordinal again.
    #[inline]
    pub fn end_event(&mut self, is_processed: bool) {
        if let Some(ordinal) = self.open_ordinal.take().filter(|_| is_processed) {
            self.last_ordinal = ordinal;
        }
        self.has_skipped_reread = false;
    }

    /// `kind` applies only to a record of the open event.
    #[inline]
    pub(super) fn build_stamp(&self, kind: StampKind, position: i64) -> RecordStamp {
        RecordStamp {
            ordinal: self.open_ordinal.unwrap_or(self.last_ordinal),
            kind: if self.open_ordinal.is_some() { kind } else { StampKind::Unstreamed },
            precedes_tombstone: false,
            has_skipped_reread: self.has_skipped_reread,
            epoch: self.epoch,
            position,
            pipeline_hash: self.pipeline_hash,
        }
    }
}
