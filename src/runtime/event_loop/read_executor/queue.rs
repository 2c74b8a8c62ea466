//! Delays chunk reads so that the chunks being read or held stay within a limit in bytes, for any `load.workers`.

use std::collections::{HashMap, VecDeque};

use crate::model::table_read::{ChunkRequest, get_max_row_bytes};
use crate::postgres::table_reader::{MAX_CHUNK_BYTES, RowLimit};
use crate::sequencer::Sequencer;

const MAX_RESERVED_BYTES: usize = 10 * MAX_CHUNK_BYTES;

pub(super) struct ReadQueue {
    max_row_bytes: usize,
    max_request_count: usize,
    /// Reads of a keyless table have their own pool, because the stream may be paused for them while other tables'
    /// chunks wait for the stream.
    pools: [ReadPool; 2],
}

#[derive(Default)]
struct ReadPool {
    queued_requests: VecDeque<ChunkRequest>,
    /// By request id.
    reserved_bytes: HashMap<u64, usize>,
}

impl ReadQueue {
    pub fn new(row_limit: &RowLimit, max_request_count: usize) -> Self {
        let max_row_bytes = get_max_row_bytes(row_limit.max_record_bytes);
        Self { max_row_bytes, max_request_count, pools: Default::default() }
    }

    /// The next request for which the largest possible result could be reserved.
    pub fn pop_request(&mut self, sequencer: &mut Sequencer) -> Option<ChunkRequest> {
        loop {
            if let Some(request) =
                self.pools.iter_mut().find_map(|pool| pool.pop_request(sequencer, self.max_row_bytes))
            {
                return Some(request);
            }
            let request = sequencer.create_next_chunk_request(self.max_request_count)?;
            self.get_pool(&request).queued_requests.push_back(request);
        }
    }

    /// Reduces a finished read's reservation, which lasts until its chunk is sent or discarded.
    pub fn record_chunk_size(&mut self, request: &ChunkRequest, chunk_bytes: usize) {
        self.get_pool(request).reserved_bytes.insert(request.id, chunk_bytes);
    }

    fn get_pool(&mut self, request: &ChunkRequest) -> &mut ReadPool {
        &mut self.pools[usize::from(request.definition.key.is_empty())]
    }
}

impl ReadPool {
    fn pop_request(&mut self, sequencer: &Sequencer, max_row_bytes: usize) -> Option<ChunkRequest> {
        self.queued_requests.retain(|request| sequencer.is_read_outstanding(request.id));
        let required_bytes =
            if self.queued_requests.front()?.is_single_row() { max_row_bytes } else { MAX_CHUNK_BYTES };
        self.reserved_bytes.retain(|&request_id, _| sequencer.is_read_outstanding(request_id));
        let reserved_bytes: usize = self.reserved_bytes.values().sum();
        if reserved_bytes > 0 && reserved_bytes + required_bytes > MAX_RESERVED_BYTES {
            return None;
        }
        self.queued_requests.pop_front().inspect(|request| _ = self.reserved_bytes.insert(request.id, required_bytes))
    }
}
