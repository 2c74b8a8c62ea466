//! Takes the candidate through its commit and its catalog poll.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::offsets::{OffsetTracker, TopicPartitionCounts};
use super::topics::CoveredTables;
use crate::model::checkpoint::Checkpoint;
use crate::model::partition_offset::PartitionOffset;
use crate::model::watermark::Watermark;
use crate::sequencer::io_request::PollResult;
use crate::sequencer::table_set::TableSet;

/// The time between two watermarks that list all offsets.
const ALL_OFFSETS_INTERVAL_MICROS: u64 = 60_000_000;

#[derive(Clone, Copy, PartialEq)]
enum CatalogCheck {
    Needed,
    /// The next catalog poll began after the candidate was created.
    Started,
    Passed,
}

struct WatermarkCandidate {
    /// Its lists are empty until its checkpoint is committed.
    watermark: Watermark,
    /// None once the checkpoint is committed, and `watermark` has their offsets.
    topics: Option<TopicPartitionCounts>,
    incomplete_topics: BTreeSet<Arc<str>>,
    /// The number of earlier checkpoints in this session.
    checkpoint_index: u64,
    /// The streamed transactions that no snapshot had seen yet.
    invisible_xids: Vec<u32>,
    catalog_check: CatalogCheck,
}

pub struct WatermarkTracker {
    pipeline: String,
    coverage: CoveredTables,
    offsets: OffsetTracker,
    /// Set from the request for a watermark to the next checkpoint between transactions. In Unix microseconds.
    request_time: Option<i64>,
    candidate: Option<WatermarkCandidate>,
    /// The `request_time` of the last watermark that lists all offsets.
    all_offsets_time: Option<i64>,
    checkpoint_count: u64,
    commit_count: u64,
    has_applied_poll: bool,
}

impl WatermarkTracker {
    pub fn new(pipeline: &str, tables: &TableSet) -> Self {
        Self {
            pipeline: pipeline.into(),
            coverage: CoveredTables::new(tables),
            offsets: OffsetTracker::default(),
            request_time: None,
            candidate: None,
            all_offsets_time: None,
            checkpoint_count: 0,
            commit_count: 0,
            has_applied_poll: false,
        }
    }

    /// Returns the topics whose offsets must be read and passed to `supply_offsets`. `event_topics` belong to no table.
    pub fn request_offsets(&mut self, tables: &TableSet, event_topics: &[String]) -> Vec<String> {
        let topics = self.coverage.iter_topics(tables).map(|(topic, _)| topic);
        let topics = topics.chain(event_topics.iter().map(String::as_str));
        topics.filter(|topic| self.offsets.request_offsets(topic)).map(String::from).collect()
    }

    pub fn supply_offsets(&mut self, topic: &str, next_offsets: &[i64]) {
        self.offsets.supply_offsets(topic, next_offsets);
    }

    pub fn remove_topics(&mut self, topics: &[String]) {
        topics.iter().for_each(|topic| self.offsets.remove_topic(topic));
        if let Some(WatermarkCandidate { topics: Some(covered_topics), .. }) = &mut self.candidate {
            topics.iter().for_each(|topic| _ = covered_topics.remove(topic.as_str()));
        }
    }

    /// Does nothing while there is a candidate.
    pub fn request_watermark(&mut self, now: i64) {
        self.request_time = self.candidate.is_none().then_some(now);
    }

    #[inline]
    pub fn is_requested(&self) -> bool {
        self.request_time.is_some()
    }

    /// For a checkpoint at which the topics have records of a later transaction.
    pub fn cancel_request(&mut self) {
        self.request_time = None;
    }

    /// `checkpoint` is the next one to be passed to `count_checkpoint`, and is between two transactions.
    pub fn create_candidate(
        &mut self,
        checkpoint: &Checkpoint,
        (tables, event_topics): (&TableSet, &[String]),
        invisible_xids: Vec<u32>,
    ) {
        let (Some(now), Some(lsn)) = (self.request_time.take(), checkpoint.lsn) else { return };
        let (mut topics, mut incomplete_topics) = (TopicPartitionCounts::new(), BTreeSet::new());
        let event_topics = event_topics.iter().map(|topic| (topic.as_str(), 0));
        for (topic, partition_count) in self.coverage.iter_topics(tables).chain(event_topics) {
            // Offsets that are read from now on may be after records of later transactions.
            match self.offsets.find_known_topic(topic) {
                Some(name) => _ = topics.insert(Arc::clone(name), partition_count),
                None => _ = incomplete_topics.insert(topic.into()),
            }
        }
        self.coverage.add_incomplete_topics(tables, &self.pipeline, lsn, &mut incomplete_topics);
        let watermark = Watermark {
            position: checkpoint.next_position - 1,
            lsn,
            commit_micros: checkpoint.complete_to_micros,
            has_all_offsets: self.all_offsets_time.is_none_or(|time| now.abs_diff(time) >= ALL_OFFSETS_INTERVAL_MICROS),
            ..Watermark::default()
        };
        if watermark.has_all_offsets {
            self.all_offsets_time = Some(now);
        }
        self.candidate = Some(WatermarkCandidate {
            watermark,
            topics: Some(topics),
            incomplete_topics,
            checkpoint_index: self.checkpoint_count,
            invisible_xids,
            catalog_check: CatalogCheck::Needed,
        });
    }

    pub fn count_checkpoint(&mut self) {
        self.checkpoint_count += 1;
    }

    /// The oldest uncommitted checkpoint is committed. `offsets` has the partitions that have moved since the previous.
    pub fn record_commit(&mut self, offsets: &[PartitionOffset]) {
        self.offsets.record_commit(offsets);
        let candidate = self.candidate.as_mut().filter(|candidate| candidate.checkpoint_index == self.commit_count);
        if let Some(WatermarkCandidate { watermark, topics, .. }) = candidate {
            (watermark.offsets, watermark.has_all_offsets) =
                self.offsets.take_offsets(topics.take().unwrap_or_default(), watermark.has_all_offsets);
        }
        self.commit_count += 1;
    }

    /// Returns whether the candidate waits for a catalog poll that has not been requested yet.
    #[inline]
    pub fn start_catalog_check(&mut self) -> bool {
        let candidate = self.candidate.as_mut().filter(|candidate| candidate.catalog_check == CatalogCheck::Needed);
        candidate.map(|candidate| candidate.catalog_check = CatalogCheck::Started).is_some()
    }

    /// `poll` has been applied to `tables`.
    pub fn record_poll(&mut self, tables: &mut TableSet, poll: &PollResult) {
        if !std::mem::replace(&mut self.has_applied_poll, true) {
            // After a cutover or a restore, the stream may never reach a stored LSN.
            for id in 0..tables.registry.get_tables().len() {
                if tables.lifecycle.get_progress(id).missing_until_lsn > Some(poll.insert_lsn) {
                    tables.lifecycle.get_progress_mut(id).missing_until_lsn = Some(poll.insert_lsn);
                }
            }
        }
        if poll.catalog.is_some() {
            self.coverage.record_departures(tables, poll.flush_lsn);
        }
        let candidate = self.candidate.as_mut().filter(|candidate| candidate.catalog_check != CatalogCheck::Passed);
        let Some((candidate, snapshot)) = candidate.zip(poll.catalog_snapshot.as_ref()) else { return };
        if poll.catalog.is_some() {
            let lsn = candidate.watermark.lsn;
            self.coverage.add_incomplete_topics(tables, &self.pipeline, lsn, &mut candidate.incomplete_topics);
        }
        if candidate.catalog_check == CatalogCheck::Started {
            candidate.invisible_xids.retain(|&xid| !snapshot.is_visible(xid));
            let is_current = candidate.invisible_xids.is_empty();
            candidate.catalog_check = if is_current { CatalogCheck::Passed } else { CatalogCheck::Needed };
        }
    }

    #[inline]
    pub fn take_ready_watermark(&mut self) -> Option<Watermark> {
        let is_ready = |candidate: &mut WatermarkCandidate| {
            candidate.topics.is_none() && candidate.catalog_check == CatalogCheck::Passed
        };
        let WatermarkCandidate { watermark, incomplete_topics, .. } = self.candidate.take_if(is_ready)?;
        self.coverage.set_covered_lsn(watermark.lsn);
        Some(Watermark { incomplete_topics: incomplete_topics.into_iter().collect(), ..watermark })
    }
}
