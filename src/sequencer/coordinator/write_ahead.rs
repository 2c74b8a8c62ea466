//! The calls that order state and rows where no Kafka transaction commits them together.
//!
//! A row is then readable at once, and survives a crash. So the state that it depends on is stored before it.

use std::collections::HashSet;

use super::Sequencer;
use crate::model::pipeline_state::StateRecord;

const FOREIGN_RECORDS_REASON: &str = "another producer wrote to its topic";

impl Sequencer {
    /// The records that must be stored before the batch goes to the producer. They are valid with the last checkpoint.
    pub fn take_write_ahead_records(&mut self) -> Vec<StateRecord> {
        if self.writer.get_batch_mut().is_empty() {
            return Vec::new();
        }
        let mut records = self.checkpointer.take_extended_tables(&mut self.tables);
        records.extend(self.writer.get_event_queue_mut().take_unsaved_topics().map(StateRecord::EventTopics));
        records.extend(self.reserve_batch_positions());
        records
    }

    /// Whether a checkpoint must be stored before the next row is sequenced. The caller hands the batch to the producer
    /// before it applies a poll result or ends a repair, and checks this afterwards.
    pub fn needs_checkpoint_before_rows(&self) -> bool {
        self.checkpointer.has_unsaved_poll() || self.tables.registry.has_changes()
    }

    /// Repairs each published table that has one of `topics`, which contain records of another producer.
    pub fn repair_foreign_topics(&mut self, topics: &[String]) {
        let topics: HashSet<_> = topics.iter().collect();
        let (registry, lifecycle) = (&self.tables.registry, &mut self.tables.lifecycle);
        for table in registry.get_tables().iter().filter(|table| !table.record.left_publication) {
            if let Some(topic) = table.record.topics.iter().find(|topic| topics.contains(&topic.name)) {
                tracing::warn!(
                    event = "foreign_records_detected",
                    table = %table.get_name(),
                    topic = topic.name,
                    mend = "if this repeats, stop the other program that writes to the topic",
                    "a former leader or another program has written to the table's topic"
                );
                lifecycle.get_progress_mut(table.id).topic_has_records = true;
                lifecycle.request_queued_repair(table, FOREIGN_RECORDS_REASON);
            }
        }
        self.propagate_changes();
    }

    /// Each existing topic of a published table, with its partition count. A topic that tables share is listed once.
    pub fn list_table_topics(&self) -> Vec<(String, i32)> {
        let tables = self.tables.iter_stored_tables().filter(|table| !table.record.left_publication);
        let topics = tables.flat_map(|table| {
            table.record.topics.iter().filter(move |topic| !table.progress.lost_topics.contains(&topic.name))
        });
        let mut topics = Vec::from_iter(topics.map(|topic| (topic.name.clone(), topic.partition_count)));
        topics.sort_unstable();
        topics.dedup_by(|next, previous| next.0 == previous.0);
        topics
    }

    /// Whether a command waits only for the next checkpoint.
    pub fn has_unreported_completion(&self) -> bool {
        self.requests.has_unreported_completion()
    }
}
