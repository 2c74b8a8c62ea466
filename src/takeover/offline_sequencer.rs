//! Runs the sequencer of `run` without a producer, so that a takeover gets the same table records, keys and partitions.

use tracing::subscriber::{NoSubscriber, with_default};

use super::context::TakeoverContext;
use super::schemas::SchemaSupplier;
use super::tail_reader::OffsetRanges;
use crate::client::catalog_reader::CatalogReader;
use crate::client::clock::get_unix_micros;
use crate::error::{Error, ErrorCode, Result};
use crate::model::batch::BatchRecord;
use crate::model::checkpoint::Checkpoint;
use crate::model::lsn::Lsn;
use crate::model::pipeline_state::PipelineState;
use crate::model::snapshot::Snapshot;
use crate::model::takeover::StreamPosition;
use crate::runtime::build_sequencer_context;
use crate::sequencer::{FrameLimit, IoRequest, PollResult, ProvisionedTopic, Sequencer, StepError, TracedRecord};

pub(super) struct OfflineSequencer<'a> {
    context: &'a TakeoverContext,
    sequencer: Sequencer,
    offsets: &'a OffsetRanges,
    schema_supplier: &'a dyn SchemaSupplier,
    /// Created by the first poll.
    catalog_reader: Option<CatalogReader>,
    initial_state: PipelineState,
    snapshot: Snapshot,
    /// Each with the OID of its table.
    pub truncates: Vec<(u32, StreamPosition)>,
}

impl<'a> OfflineSequencer<'a> {
    /// The stream starts at `start_lsn`. A topic that is not in `offsets` counts as empty, with one partition.
    pub fn new(
        context: &'a TakeoverContext,
        state: PipelineState,
        start_lsn: Option<Lsn>,
        offsets: &'a OffsetRanges,
        schema_supplier: &'a dyn SchemaSupplier,
    ) -> Self {
        let sequencer_context =
            build_sequencer_context(&context.pipeline, &context.database, &context.sql, &context.cluster);
        let checkpoint = Checkpoint { lsn: start_lsn, ..Checkpoint::default() };
        let mut sequencer = Sequencer::new(sequencer_context, checkpoint, state.clone());
        sequencer.start_tracing();
        let (snapshot, truncates) = (Snapshot { xmax: 0, running_xids: Vec::new(), replay: None }, Vec::new());
        Self {
            context,
            sequencer,
            offsets,
            schema_supplier,
            catalog_reader: None,
            initial_state: state,
            snapshot,
            truncates,
        }
    }

    pub fn get_stream_lsn(&self) -> Lsn {
        self.sequencer.get_stream_lsn()
    }

    /// Returns the initial state, with the changes since.
    pub fn into_state(mut self) -> PipelineState {
        self.sequencer.build_checkpoint().1.into_iter().for_each(|record| self.initial_state.apply_record(record));
        self.initial_state
    }

    pub fn apply_poll_result(&mut self, poll: &PollResult) -> Result<()> {
        while let Err(step_error) = self.run_step(|sequencer| sequencer.apply_poll_result(poll)) {
            self.handle_step_error(step_error)?;
        }
        self.snapshot = poll.snapshot.clone();
        Ok(())
    }

    pub fn poll_catalog(&mut self) -> Result<()> {
        let mut reader = match self.catalog_reader.take() {
            Some(reader) => reader,
            None => self.context.create_catalog_reader(&self.initial_state)?,
        };
        let poll = self.context.poll_catalog(&mut reader)?;
        self.catalog_reader = Some(reader);
        self.apply_poll_result(&poll)
    }

    pub fn process_frames(
        &mut self,
        mut frames: &[u8],
        mut visit_record: impl FnMut(&TracedRecord, BatchRecord<'_>) -> Result<()>,
    ) -> Result<()> {
        while !frames.is_empty() {
            let now = get_unix_micros();
            let result = self.run_step(|sequencer| sequencer.process_frames(&mut frames, FrameLimit::EndOfInput, now));
            while let Some(request) = self.sequencer.take_pending_resources() {
                self.handle_step_error(request.into())?;
            }
            while let Some(request) = self.sequencer.write_queued_events()? {
                self.handle_step_error(request.into())?;
            }
            let (trace, batch) = (self.sequencer.take_trace(), self.sequencer.get_batch_mut());
            assert_eq!(trace.records.len(), batch.len(), "every record of the stream is traced");
            trace
                .records
                .iter()
                .zip(batch.iter_records())
                .try_for_each(|(trace, record)| visit_record(trace, record))?;
            batch.clear_records();
            self.truncates.extend(trace.truncates);
            result.or_else(|step_error| self.handle_step_error(step_error))?;
        }
        Ok(())
    }

    /// The sequencer logs loads and stale tables, none of which is real here.
    fn run_step<T>(&mut self, step: impl FnOnce(&mut Sequencer) -> T) -> T {
        with_default(NoSubscriber::new(), || step(&mut self.sequencer))
    }

    /// A reread or a lookup finds nothing. That changes values, but neither keys nor positions.
    fn handle_step_error(&mut self, step_error: StepError) -> Result<()> {
        let request = match step_error {
            StepError::NeedsIo(request) => request,
            StepError::Failed(error) => return Err(error),
        };
        match request {
            IoRequest::PollCatalog => self.poll_catalog()?,
            IoRequest::CreateTopics(requests) => {
                for request in requests {
                    let ranges = self.offsets.get(&request.topic).map_or(&[][..], Vec::as_slice);
                    let has_records = ranges.iter().any(|range| range.end > 0);
                    self.sequencer.supply_topic(
                        request,
                        ProvisionedTopic { partition_count: ranges.len().max(1) as i32, has_records },
                    );
                }
            }
            IoRequest::AcquireEventTopics(requests) => {
                for request in requests {
                    let partition_count = self.offsets.get(&request.topic).map_or(1, Vec::len);
                    self.sequencer.supply_event_topic(&request.topic, partition_count as i32);
                }
            }
            IoRequest::RegisterSchemas(schemas) => {
                for ((subject, schema), id) in schemas.iter().zip(self.schema_supplier.supply_ids(&schemas)?) {
                    self.sequencer.supply_schema(subject, schema, id);
                }
            }
            IoRequest::Reread(request) => {
                let rows = vec![None; request.keys.len()];
                self.sequencer.supply_rereads(request, rows, &self.snapshot, Lsn::default());
            }
            IoRequest::Lookup(request) => {
                let records = vec![None; request.keys.len()];
                self.sequencer.supply_lookups(*request, records);
            }
            _ => {
                let cause = "a table definition changed during the takeover";
                return Err(Error::new(ErrorCode::TakeoverUnfinished, cause, "repeat the takeover"));
            }
        }
        Ok(())
    }
}
