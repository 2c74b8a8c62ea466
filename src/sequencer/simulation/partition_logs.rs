//! The partitions as an idempotent producer fills them: each record's key and headers, tombstones included.

use std::collections::BTreeMap;

use super::catalog::PIPELINE_NAME;
use super::{SimulationResult, ensure};
use crate::model::headers::Headers;
use crate::model::record_stamp::hash_pipeline_name;
use crate::model::tail::{ScannedTail, TailBounds};

/// A topic and a partition.
pub type SimulatedPartition = (String, i32);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LogEntryKind {
    /// A delete with a key, which a tombstone must follow.
    Delete,
    Tombstone,
    Other,
}

#[derive(Debug)]
pub struct LogEntry {
    pub kind: LogEntryKind,
    pub key: Option<Vec<u8>>,
    /// Packed.
    pub headers: Vec<u8>,
    /// As in its value. None for a tombstone.
    pub position: Option<i64>,
}

#[derive(Default)]
pub struct PartitionLogs(BTreeMap<SimulatedPartition, Vec<LogEntry>>);

impl PartitionLogs {
    pub fn append_entry(&mut self, partition: SimulatedPartition, entry: LogEntry) -> SimulationResult {
        let log = self.0.entry(partition).or_default();
        let deleted_key = log.last().filter(|last| last.kind == LogEntryKind::Delete).map(|last| &last.key);
        let tombstone_key = (entry.kind == LogEntryKind::Tombstone).then_some(&entry.key);
        ensure!(
            deleted_key == tombstone_key,
            "a delete and its tombstone are apart: {entry:?} follows {:?}",
            log.last()
        );
        let previous = log.iter().rev().find_map(|earlier| earlier.position);
        ensure!(entry.position.is_none() || previous < entry.position, "{entry:?} follows position {previous:?}");
        log.push(entry);
        Ok(())
    }

    pub fn delete_topics(&mut self, topics: &[String]) {
        self.0.retain(|(topic, _), _| !topics.contains(topic));
    }

    /// Removes each record that a later one with its key supersedes, from the log of `partition`.
    pub fn compact_log(&mut self, partition: &SimulatedPartition) {
        let Some(log) = self.0.get_mut(partition) else { return };
        for index in (0..log.len()).rev() {
            if log[index].key.is_some() && log[index + 1..].iter().any(|later| later.key == log[index].key) {
                log.remove(index);
            }
        }
    }

    pub fn scan_tails(&self, topics: &[String], bounds: &TailBounds) -> Vec<ScannedTail> {
        let logs = self.0.iter().filter(|((topic, _), _)| topics.contains(topic));
        let tails = logs.map(|((topic, partition), log)| {
            let mut tail = ScannedTail::new(topic, *partition);
            for LogEntry { key, headers, .. } in log {
                tail.add_record(
                    bounds,
                    hash_pipeline_name(PIPELINE_NAME),
                    key.as_deref(),
                    Headers::from_packed(headers),
                );
            }
            tail
        });
        tails.filter(|tail| !tail.is_empty()).collect()
    }

    /// Checks that no partition of `topics` ends with a delete that lacks its tombstone.
    pub fn check_last_entries(&self, topics: &[String]) -> SimulationResult {
        for (partition, log) in self.0.iter().filter(|((topic, _), _)| topics.contains(topic)) {
            let is_unfinished = log.last().is_some_and(|last| last.kind == LogEntryKind::Delete);
            ensure!(!is_unfinished, "{partition:?} ends with a delete that has no tombstone");
        }
        Ok(())
    }
}
