//! Selects each record's decoder: the one for its schema id, which is fetched from the registry once, or its table's.

use std::sync::Arc;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use tokio::runtime::Handle;

use crate::error::{Error, ErrorCode, Result};
use crate::kafka::ConsumedRecord;
use crate::message::{POSITION_HEADER, RecordBytes, RecordDecoder, TableDecoders};
use crate::registry::SchemaRegistry;

/// Bounds the memory of a command that reads thousands of tables.
const MAX_DECODER_COUNT: usize = 1024;

pub struct DecoderCache {
    registry: SchemaRegistry,
    runtime: Handle,
    table: TableDecoders,
    /// By schema id, and by whether the decoder is derived from the table's.
    decoders: HashMap<(u32, bool), Result<Arc<RecordDecoder>>>,
}

impl DecoderCache {
    /// Created on the async runtime, and used on a blocking thread.
    pub fn new(registry: SchemaRegistry) -> Self {
        Self { registry, runtime: Handle::current(), table: TableDecoders::default(), decoders: HashMap::new() }
    }

    /// The following records are those of the table that has these decoders.
    pub fn select_table(&mut self, table: TableDecoders) {
        if table.value.as_ref().map(Arc::as_ptr) != self.table.value.as_ref().map(Arc::as_ptr) {
            self.decoders.retain(|&(_, is_derived), _| !is_derived);
        }
        if self.decoders.len() > MAX_DECODER_COUNT {
            self.decoders.clear();
        }
        self.table = table;
    }

    /// The outer error is a failure of the registry. The inner one means that pgsluice did not write `value`.
    pub fn get_decoder<'a>(&mut self, value: impl Into<RecordBytes<'a>>) -> Result<Result<&Arc<RecordDecoder>>> {
        match &self.table.value {
            Some(decoder) if !decoder.needs_writer_schema() => Ok(Ok(self.table.value.as_ref().expect("it is set"))),
            table_decoder => self.load_decoder(value.into(), table_decoder.is_some()),
        }
    }

    pub fn has_partition_columns(&self) -> bool {
        self.table.has_partition_columns
    }

    /// None if pgsluice did not write `record`, and for a tombstone that has no position.
    pub fn read_position(&mut self, record: ConsumedRecord<'_>) -> Result<Option<i64>> {
        let Some(value) = record.value.map(|value| (value, record.headers)) else {
            let digits = record.headers.find_value(POSITION_HEADER);
            return Ok(digits.and_then(|digits| str::from_utf8(digits).ok()?.parse().ok()));
        };
        Ok(self.get_decoder(value)?.and_then(|decoder| decoder.decode_position(value)).ok())
    }

    /// As [`Self::get_decoder`], for a key.
    pub fn get_key_decoder(&mut self, key: &[u8]) -> Result<Result<&Arc<RecordDecoder>>> {
        if self.table.key.is_none() {
            return self.get_schema_decoder(key.into());
        }
        Ok(Ok(self.table.key.as_ref().expect("it is set")))
    }

    /// As [`Self::get_decoder`], for pgsluice's own Avro format, whichever table is selected.
    pub fn get_schema_decoder(&mut self, bytes: RecordBytes) -> Result<Result<&Arc<RecordDecoder>>> {
        self.load_decoder(bytes, false)
    }

    fn load_decoder(&mut self, bytes: RecordBytes, is_derived: bool) -> Result<Result<&Arc<RecordDecoder>>> {
        let schema_id = match bytes.read_schema_id() {
            Ok(schema_id) => schema_id,
            Err(error) => return Ok(Err(error)),
        };
        let decoder = match self.decoders.entry((schema_id, is_derived)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(vacant) => {
                let build_missing_schema_error = || {
                    Error::new(
                        ErrorCode::ForeignRecord,
                        format!("the registry has no schema with the id {schema_id}"),
                        "use the pipeline's --registry",
                    )
                };
                let build_decoder = |schema: Arc<str>| match self.table.value.as_ref().filter(|_| is_derived) {
                    Some(table_decoder) => table_decoder.with_writer_schema(&schema),
                    None => RecordDecoder::new(&schema),
                };
                let schema = self.runtime.block_on(self.registry.find_schema(schema_id))?;
                vacant.insert(schema.ok_or_else(build_missing_schema_error).and_then(build_decoder).map(Arc::new))
            }
        };
        Ok(decoder.as_ref().map_err(Error::clone))
    }
}
