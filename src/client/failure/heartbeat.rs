//! The failure heartbeat: a tombstone in the state topic with the report in its key.
//!
//! It is no part of the state, and compaction removes it. Only a new heartbeat proves that its process is alive.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use tokio::time::timeout;

use crate::client::clock::get_unix_micros;
use crate::client::pipeline::Pipeline;
use crate::error::{Error, Result};
use crate::kafka::{Cluster, ReadLimit, TopicReader, run_on_thread};
use crate::model::failure_report::{FailureHeartbeat, FailureReport};
use crate::model::pipeline_state::get_state_topic;
use crate::state::v1::{parse_heartbeat_key, serialize_heartbeat_key};

pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
pub(super) const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(4);
/// How many offsets before the state topic's end are searched.
const SEARCHED_OFFSET_COUNT: i64 = 2000;
/// After an older heartbeat, no further one is awaited. It allows for clock skew between hosts.
const MAX_AGE_MINUTES: i64 = 5;

/// A `report` of `None` announces the recovery.
pub async fn append_heartbeat(pipeline: &Pipeline, cluster: &Cluster, report: Option<FailureReport>) -> Result<()> {
    let key = serialize_heartbeat_key(&FailureHeartbeat { unix_minute: get_unix_minute(), report });
    cluster.append_tombstone(&get_state_topic(&pipeline.name), key.into()).await
}

/// Returns the error of a live process; with `has_leader`, only the leader's. `None` also if Kafka does not respond.
pub async fn read_heartbeat(pipeline: &Pipeline, has_leader: bool) -> Option<Error> {
    let (cluster, topic) = (pipeline.build_cluster().ok()?, get_state_topic(&pipeline.name));
    let search = run_on_thread(move || wait_for_heartbeat(&cluster, topic, has_leader));
    timeout(2 * HEARTBEAT_TIMEOUT, search).await.ok()?.ok()?
}

fn wait_for_heartbeat(cluster: &Cluster, topic: String, has_leader: bool) -> Result<Option<Error>> {
    let parse_heartbeat = |key: Option<&[u8]>| {
        let heartbeat = parse_heartbeat_key(key?)?;
        heartbeat.report.as_ref().is_none_or(|report| report.is_leader || !has_leader).then_some(heartbeat)
    };
    let (mut reader, mut latest) = (TopicReader::new(cluster), None);
    let start_offset = (reader.read_end_offset(&topic, 0)? - SEARCHED_OFFSET_COUNT).max(0);
    let end_offset = reader.read_partition(&topic, 0, start_offset, ReadLimit::LastStableOffset, |record| {
        latest = parse_heartbeat(record.key).or(latest.take());
        Ok(ControlFlow::Continue(()))
    })?;
    let oldest_minute = get_unix_minute() - MAX_AGE_MINUTES;
    if !latest.is_some_and(|heartbeat| heartbeat.report.is_some() && heartbeat.unix_minute >= oldest_minute) {
        return Ok(None);
    }
    let (deadline, mut next) = (Instant::now() + HEARTBEAT_TIMEOUT, None);
    reader.follow_partitions(&[(topic, 0, end_offset)], |record| {
        next = record.and_then(|record| parse_heartbeat(record.key));
        let is_done = next.is_some() || Instant::now() >= deadline;
        Ok(if is_done { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    })?;
    Ok(next.and_then(|heartbeat| heartbeat.report).map(|report| report.error))
}

fn get_unix_minute() -> i64 {
    get_unix_micros() / 60_000_000
}
