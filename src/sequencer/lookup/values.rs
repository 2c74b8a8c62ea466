//! Takes an update's unchanged TOAST values from its key's earlier record, when the row has since been removed from the
//! table and no delete will follow. The update is then the topic's last copy of the row.

use hashbrown::{HashMap, HashSet};

use super::cache::{MAX_REQUEST_KEYS, build_lookup_request};
use crate::error::Result;
use crate::message::{EncodedColumn, LiveRecord};
use crate::model::column_type::ColumnType;
use crate::model::row::Cell;
use crate::model::topic_read::{KeyScope, LookupRequest, TopicKey};
use crate::postgres::codec::pgoutput::{ChangeKind, OldTupleKind};
use crate::sequencer::io_request::{IoRequest, StepError};
use crate::sequencer::record_writer::RecordWriter;
use crate::sequencer::stream::{BufferedFrames, Route, StreamedRow, TupleBuffers};
use crate::sequencer::table_registry::{RegisteredTable, TableRegistry};
use crate::sequencer::toast_resolver::ToastResolver;

#[derive(Default)]
pub struct EarlierValues {
    /// Each cell's index with its text.
    pub cells: Vec<(usize, String)>,
    /// Those among them whose text is masked already.
    pub masked_cells: Vec<usize>,
}

/// What the lookup for one update borrows.
pub struct ValueLookup<'a> {
    pub registry: &'a TableRegistry,
    pub writer: &'a mut RecordWriter,
    pub toast_resolver: &'a ToastResolver,
    pub route: &'a Route,
    /// The first is the update's.
    pub frames: BufferedFrames<'a>,
}

impl ValueLookup<'_> {
    /// `row` is an update with unchanged cells that neither its old row nor a reread has filled.
    ///
    /// `may_be_retained` says whether the row may stay in the topic, as of the last catalog poll. If it is false, that
    /// poll must be no older than the reread, since only the catalog shows a TRUNCATE or a dropped partition.
    pub fn find_earlier_values(mut self, row: &StreamedRow, may_be_retained: bool) -> Result<EarlierValues, StepError> {
        let frame_number = self.frames.first_frame_number;
        self.writer.get_lookups_mut().expire_before_frame(frame_number);
        let before = if row.old_kind == OldTupleKind::None { row.after } else { row.before };
        let keys = self.find_topic_key(before).zip(self.find_topic_key(row.after));
        // One tenant's record never supplies another's.
        let Some((key, _)) = keys.filter(|(old_key, new_key)| old_key.0.topic_index == new_key.0.topic_index) else {
            return Ok(EarlierValues::default());
        };
        let cache = self.writer.get_lookups();
        if let Some(latest) = cache.get_latest_record(self.get_table().id, &key, true) {
            return Ok(latest.map(|record| self.extract_values(row, record)).transpose()?.unwrap_or_default());
        }
        // The first reread's snapshot is kept, since a change of the catalog repeats the reread.
        let reread_snapshot =
            cache.get_awaited_snapshot(frame_number).or(self.toast_resolver.get_reread_snapshot(self.route));
        let unpolled_snapshot =
            reread_snapshot.filter(|snapshot| !self.registry.catalog_includes_snapshot(snapshot)).cloned();
        if (!may_be_retained && unpolled_snapshot.is_none()) || cache.is_superseded(frame_number) {
            return Ok(EarlierValues::default());
        }
        let request = self.build_request(key)?;
        let cache = self.writer.get_lookups_mut();
        cache.extend_lifetime(request.last_frame);
        match unpolled_snapshot {
            _ if cache.is_superseded(frame_number) => Ok(EarlierValues::default()),
            Some(snapshot) if !may_be_retained => {
                cache.set_awaited_snapshot(frame_number, snapshot);
                Err(IoRequest::PollCatalog.into())
            }
            _ => Err(IoRequest::Lookup(Box::new(request)).into()),
        }
    }

    fn get_table(&self) -> &RegisteredTable {
        self.registry.get_table(self.route.get_table_id())
    }

    /// Requests `first_key`, and the earlier keys of the other buffered updates that may need them. Marks the updates
    /// whose row a later frame deletes as superseded.
    fn build_request(&mut self, first_key: TopicKey) -> Result<LookupRequest> {
        let mut request = build_lookup_request(self.get_table(), true, self.frames.first_frame_number);
        // Each update's frame number and earlier key, and whether an earlier frame writes that key.
        let mut updates: Vec<(u64, TopicKey, bool)> = Vec::new();
        // For each key that has been written, the frame numbers of the updates of the row that now has it.
        let mut row_updates: HashMap<TopicKey, Vec<u64>> = HashMap::new();
        let mut tuples = TupleBuffers::default();
        for (frame_number, change) in self.frames.iter_changes() {
            let old_kind = tuples.parse_change(&change)?;
            let after = tuples.merge_old_values();
            let new_key = self.find_topic_key(&after);
            let old_key = match (change.kind, old_kind) {
                (ChangeKind::Insert, _) => None,
                (_, OldTupleKind::None) => new_key.clone(),
                _ => self.find_topic_key(&tuples.old),
            };
            let earlier_updates = old_key.as_ref().and_then(|key| row_updates.remove(key));
            let (is_written, mut frame_numbers) = (earlier_updates.is_some(), earlier_updates.unwrap_or_default());
            match (old_key, &new_key) {
                (Some(old_key), Some(new_key)) if old_key.0.topic_index == new_key.0.topic_index => {
                    if self.route.has_unchanged_cells(&after) && !self.toast_resolver.is_row_found(self.route, &after) {
                        frame_numbers.push(frame_number);
                        updates.push((frame_number, old_key, is_written));
                    }
                }
                _ => self.writer.get_lookups_mut().mark_frames_superseded(std::mem::take(&mut frame_numbers)),
            }
            row_updates.extend(new_key.map(|key| (key, frame_numbers)));
            request.last_frame = frame_number;
            if updates.len() == MAX_REQUEST_KEYS {
                break;
            }
        }
        let mut distinct_keys: HashSet<_> = HashSet::from([first_key.clone()]);
        request.keys.push(first_key);
        for (frame_number, key, is_written) in updates {
            if !self.writer.get_lookups().is_superseded(frame_number) && distinct_keys.insert(key.clone()) {
                if is_written { &mut request.written_keys } else { &mut request.keys }.push(key);
            }
        }
        Ok(request)
    }

    fn find_topic_key(&self, row: &[Cell]) -> Option<TopicKey> {
        let encoder = &self.route.encoder;
        let tenant =
            encoder.tenant_cell_index.map(|cell_index| row.get(cell_index).copied().unwrap_or(Cell::Unchanged));
        let topic_index = self.writer.get_router().find_topic_index(self.get_table(), tenant)?;
        let (mut key, topic) = (encoder.encode_key(row)?, &self.get_table().record.topics[topic_index]);
        let partitioner = encoder.partitioner.as_ref();
        let partition =
            partitioner.map(|partitioner| partitioner.select_row_partition(row, topic.partition_count, &mut key));
        Some((KeyScope { topic_index, partition }, key))
    }

    /// Only the encoder's own columns are filled, so none that is withheld now.
    fn extract_values(&self, row: &StreamedRow, record: &LiveRecord) -> Result<EarlierValues> {
        let mut values = EarlierValues::default();
        let Some(mut earlier_row) = record.decode_row()? else { return Ok(values) };
        let definition = &self.route.definition;
        let history = &self.get_table().record.column_history;
        let resolve_name = |name: &str| history.resolve_name(definition, name, record.position);
        let columns = self.route.encoder.value_encoder.get_fields().iter().map(|field| &field.column);
        for column in columns.filter(|column| row.after.get(column.cell_index) == Some(&Cell::Unchanged)) {
            let current = self.route.rereadable_columns[column.cell_index].map(|index| &definition.columns[index]);
            let earlier_value = earlier_row.iter_mut().find_map(|(name, text)| {
                let earlier_masking = match current {
                    Some(current) => resolve_name(name).filter(|(number, _)| *number == current.number)?.1,
                    // The table or the column was dropped. A name suffices only if no rule is bound to a column number.
                    None if !definition.is_restricted && *name == column.name => {
                        resolve_name(name).and_then(|(_, masking)| masking)
                    }
                    None => return None,
                };
                Some((text.take()?, earlier_masking))
            });
            match (earlier_value, &column.transform) {
                (Some((text, None)), _) => values.cells.push((column.cell_index, restore_delimiters(column, text))),
                // The text is checked too, as a state that was reset or upgraded lacks earlier changes of mask.
                (Some((text, masking)), Some(transform))
                    if masking == current.and_then(|current| current.masking.as_ref())
                        && transform.matches_output_format(&text) =>
                {
                    values.cells.push((column.cell_index, text));
                    values.masked_cells.push(column.cell_index);
                }
                _ => {}
            }
        }
        Ok(values)
    }
}

/// A decoded array has commas between its elements, while an array of boxes is parsed with semicolons.
fn restore_delimiters(column: &EncodedColumn, text: String) -> String {
    if column.column_type == ColumnType::from_element(ColumnType::Box) {
        text.replace("\",", "\";").replace("NULL,", "NULL;")
    } else {
        text
    }
}
