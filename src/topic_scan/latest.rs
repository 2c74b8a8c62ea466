//! Finds the latest record of each of a few keys.
//!
//! That record is often recent, so a partition is read backwards from its end, in growing windows.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::decoders::DecoderCache;
use crate::error::{Error, ErrorCode, Result};
use crate::kafka::{Cluster, TopicReader, run_on_thread};
use crate::message::{LiveRecord, RecordBytes, TableDecoders, select_partition};
use crate::model::topic_read::LookupRequest;
use crate::registry::SchemaRegistry;

/// Above this size of the values, the request's last keys get no result and must be requested again.
const MAX_VALUE_BYTES: usize = 8 << 20;
const FIRST_WINDOW_OFFSETS: i64 = 16;
const WINDOW_GROWTH_FACTOR: i64 = 4;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct LatestRecordReader {
    cluster: Cluster,
    registry: SchemaRegistry,
    /// With the time of its last use.
    idle_reader: Option<(TopicReader, DecoderCache, Instant)>,
}

impl LatestRecordReader {
    pub fn new(cluster: Cluster, registry: SchemaRegistry) -> Self {
        Self { cluster, registry, idle_reader: None }
    }

    /// Returns the request with each key's latest record, or `None` if it has no live one. Dropping the future ends the
    /// thread.
    pub async fn read_records(
        &mut self,
        request: LookupRequest,
        table_decoders: TableDecoders,
    ) -> Result<(LookupRequest, Vec<Option<LiveRecord>>)> {
        let (mut reader, mut decoders) = match self.idle_reader.take() {
            Some((reader, decoders, _)) => (reader, decoders),
            None => (TopicReader::new(&self.cluster), DecoderCache::new(self.registry.clone())),
        };
        decoders.select_table(table_decoders);
        let (table, caller) = (request.table.clone(), Arc::new(()));
        let weak_caller = Arc::downgrade(&caller);
        let lookup = run_on_thread(move || {
            let records = find_latest_records(&request, &mut reader, &mut decoders, &weak_caller)?;
            Ok((request, records, reader, decoders))
        });
        let (request, records, reader, decoders) = lookup.await.map_err(|error| {
            error.with_context(format_args!("reading earlier records of {table}")).with_table(&table)
        })?;
        self.idle_reader = Some((reader, decoders, Instant::now()));
        Ok((request, records))
    }

    pub fn close_if_idle(&mut self) {
        self.idle_reader.take_if(|(_, _, last_used)| last_used.elapsed() > IDLE_TIMEOUT);
    }
}

fn find_latest_records(
    request: &LookupRequest,
    reader: &mut TopicReader,
    decoders: &mut DecoderCache,
    caller: &Weak<()>,
) -> Result<Vec<Option<LiveRecord>>> {
    // For each topic and partition, its keys with their indexes in the request.
    let mut partitions: BTreeMap<(&str, i32), HashMap<&[u8], usize>> = BTreeMap::new();
    for (index, (scope, key)) in request.keys.iter().enumerate() {
        let topic = &request.topics[scope.topic_index];
        let partition = scope.partition.unwrap_or_else(|| select_partition(key, topic.partition_count));
        partitions.entry((&topic.name, partition)).or_default().insert(key, index);
    }
    let (mut records, mut value_bytes) = (vec![None; request.keys.len()], 0);
    let count_bytes = |record: Option<&LiveRecord>| record.map_or(0, LiveRecord::get_value_bytes);
    for ((topic, partition), mut pending_keys) in partitions {
        if !reader.has_topic(topic)? {
            continue;
        }
        let (mut end, mut window) = (reader.read_end_offset(topic, partition)?, FIRST_WINDOW_OFFSETS);
        let mut is_found = vec![false; records.len()];
        loop {
            pending_keys.retain(|_, index| *index < records.len() && !is_found[*index]);
            if pending_keys.is_empty() || end == 0 {
                break;
            }
            let start = (end - window).max(0);
            reader.read_to_end(topic, partition, start, |record| {
                if caller.strong_count() == 0 {
                    return Err(Error::without_mend(
                        ErrorCode::WorkerStopped,
                        format!("the lookup in {topic} was cancelled"),
                    ));
                } else if record.offset >= end {
                    return Ok(ControlFlow::Break(()));
                }
                let index = record.key.and_then(|key| pending_keys.get(key)).filter(|&&index| index < records.len());
                let Some(&index) = index else { return Ok(ControlFlow::Continue(())) };
                let latest = record
                    .value
                    .map(|value| copy_record((value, record.headers).into(), request.needs_values, decoders))
                    .transpose()?
                    .flatten();
                value_bytes = value_bytes + count_bytes(latest.as_ref()) - count_bytes(records[index].as_ref());
                (records[index], is_found[index]) = (latest, true);
                while value_bytes > MAX_VALUE_BYTES && records.len() > 1 {
                    value_bytes -= count_bytes(records.pop().flatten().as_ref());
                }
                Ok(ControlFlow::Continue(()))
            })?;
            (end, window) = (start, window.saturating_mul(WINDOW_GROWTH_FACTOR));
        }
    }
    Ok(records)
}

/// A record that pgsluice did not write is live, and has no value. None for a delete that no tombstone follows.
fn copy_record(value: RecordBytes, needs_value: bool, decoders: &mut DecoderCache) -> Result<Option<LiveRecord>> {
    let decoded = decoders.get_decoder(value)?.and_then(|decoder| Ok((decoder, decoder.decode_position(value)?)));
    let Ok((decoder, position)) = decoded else { return Ok(Some(LiveRecord::from_position(0))) };
    Ok(match decoder.decode_summary(value) {
        Ok(summary) if summary.after_digest.is_none() => None,
        _ if needs_value => Some(LiveRecord::from_value(position, Arc::clone(decoder), value)),
        _ => Some(LiveRecord::from_position(position)),
    })
}
