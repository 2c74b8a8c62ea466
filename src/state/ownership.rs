//! Refuses a `<name>.state` or `<name>.control` topic that another program uses, before anything is written to it.

use std::ops::ControlFlow;

use super::v1::{is_control_record, is_state_record};
use crate::error::{Error, ErrorCode, Result};
use crate::kafka::{Cluster, ReadLimit, TopicReader, run_on_thread};
use crate::model::pipeline_state::{get_control_topic, get_state_topic};

/// A topic is foreign if pgsluice wrote none of this many oldest records.
const SAMPLE_RECORD_COUNT: usize = 1000;

/// Takes a record's key and value.
type RecordPredicate = fn(Option<&[u8]>, Option<&[u8]>) -> bool;

/// If the state topic has pgsluice's records, the control topic is ours too: its other records are rejected requests.
pub async fn check_own_topics(cluster: &Cluster, pipeline_name: &str) -> Result<()> {
    let (partition_counts, mut reader) = (cluster.list_topics().await?, TopicReader::new(cluster));
    let (state_topic, control_topic) = (get_state_topic(pipeline_name), get_control_topic(pipeline_name));
    run_on_thread(move || {
        let mut check_topic = |topic: &String, is_own_record: RecordPredicate| {
            has_own_records(&mut reader, topic, partition_counts.get(topic).copied().unwrap_or(0), is_own_record)
        };
        if !check_topic(&state_topic, is_state_record)? {
            check_topic(&control_topic, is_control_record)?;
        }
        Ok(())
    })
    .await
}

/// Returns false for an empty topic, and an error for a foreign one.
fn has_own_records(
    reader: &mut TopicReader,
    topic: &str,
    partition_count: i32,
    is_own_record: RecordPredicate,
) -> Result<bool> {
    let (mut record_count, mut is_own) = (0, false);
    for partition in 0..partition_count {
        reader.read_partition(topic, partition, 0, ReadLimit::LastStableOffset, |record| {
            is_own = is_own_record(record.key, record.value);
            record_count += 1;
            let is_decided = is_own || record_count >= SAMPLE_RECORD_COUNT;
            Ok(if is_decided { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        if is_own {
            return Ok(true);
        }
    }
    if record_count == 0 {
        return Ok(false);
    }
    let cause = format!("the topic {topic} holds the records of another program");
    Err(Error::new(ErrorCode::TopicForeign, cause, "give this pipeline another --name"))
}
