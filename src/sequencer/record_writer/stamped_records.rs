//! The writer's calls that only apply while records have stamps.

use super::encoder::add_tombstone_position;
use super::stamper::RecordStamper;
use super::writer::RecordWriter;
use crate::model::record_stamp::{EventOrdinal, RecordStamp};
use crate::model::tail::UnfinishedDelete;
use crate::sequencer::table_registry::RegisteredTable;

impl RecordWriter {
    pub fn set_stamper(&mut self, stamper: Option<RecordStamper>) {
        self.stamper = stamper;
    }

    #[inline]
    pub fn get_stamper_mut(&mut self) -> Option<&mut RecordStamper> {
        self.stamper.as_mut()
    }

    /// The next records are those of the event `ordinal`.
    #[inline]
    pub fn begin_stamped_event(&mut self, ordinal: EventOrdinal) {
        if let Some(stamper) = &mut self.stamper {
            self.next_position = stamper.begin_event(ordinal, self.next_position);
        }
    }

    /// Gives the next table of a TRUNCATE its own ordinal, as two tables can share a topic.
    pub fn advance_stamped_event(&mut self) {
        if let Some(ordinal) = self.stamper.as_ref().and_then(RecordStamper::get_open_ordinal) {
            self.begin_stamped_event(EventOrdinal { index: ordinal.index + 1, ..ordinal });
        }
    }

    /// Above the position of every record that is in a topic, which during a replay `get_next_position` is not.
    pub fn get_end_position(&self) -> i64 {
        self.stamper.as_ref().map_or(0, RecordStamper::get_end_position).max(self.next_position)
    }

    /// Ends the use of former positions. The next one is at least `position`.
    pub fn skip_to_position(&mut self, position: i64) {
        self.next_position = self.get_end_position().max(position);
        self.stamper.iter_mut().for_each(RecordStamper::clear_position_floors);
    }

    /// Writes the tombstone of `delete`, which is in the table's topic at `topic_index`. It takes no position.
    pub fn write_missing_tombstone(
        &mut self,
        table: &RegisteredTable,
        (topic_index, partition): (usize, i32),
        delete: &UnfinishedDelete,
    ) {
        let name = &table.record.topics[topic_index].name;
        let topic_id = self.router.declare_table_topic(&mut self.batch, (table.id, topic_index), name);
        let bytes = self.batch.get_bytes_mut();
        let mut append_bytes = |part: &[u8]| {
            bytes.extend_from_slice(part);
            bytes.len() - part.len()..bytes.len()
        };
        let (key, mut headers) = (delete.key.as_deref().map(&mut append_bytes), append_bytes(&delete.headers));
        let stamp = delete.stamp.to_tombstone();
        if table.record.definition.delivery.has_partition_columns() {
            add_tombstone_position(&mut headers, stamp.position, bytes);
        }
        let stamp = self.stamper.as_ref().map(|stamper| RecordStamp { epoch: stamper.get_epoch(), ..stamp });
        let headers = self.add_stamp(headers, stamp);
        self.batch.push_record_with_headers(topic_id, partition, key, None, headers);
        self.pending_record_count += 1;
    }
}
