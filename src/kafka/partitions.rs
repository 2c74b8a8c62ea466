//! Adds partitions to existing topics.

use std::time::Instant;

use super::client_error::Code;
use super::native::{NativeClient, OffsetBound, REQUEST_TIMEOUT};
use super::topics::{ITEMS_PER_REQUEST, list_partitions, read_offsets, sleep_with_backoff};
use crate::error::{Error, ErrorCode, Result};

/// Raises each of `topics` to the partition count that it is paired with. Returns once each new leader responds.
pub fn add_partitions(client: &NativeClient, topics: &[(String, i32)]) -> Result<()> {
    for chunk in topics.chunks(ITEMS_PER_REQUEST) {
        let results = client.create_partitions(chunk).map_err(|error| error.into_error("add partitions"))?;
        for ((name, _), result) in chunk.iter().zip(results) {
            // That code means that the topic has this many already, as after an attempt whose response was lost.
            if let Some(error) = result.err().filter(|error| error.code != Code::InvalidPartitions) {
                let is_denied = error.code == Code::TopicAuthorizationFailed;
                let error = error.into_error(format_args!("add partitions to topic {name}"));
                return Err(if is_denied {
                    error.with_mend("grant this Kafka user Alter on the topic")
                } else {
                    error
                });
            }
        }
    }
    let start_time = Instant::now();
    loop {
        let metadata = client.fetch_metadata(None).map_err(|error| error.into_error("list Kafka's topics"))?;
        let is_listed =
            |(name, count): &(String, i32)| matches!(metadata.topics.get(name), Some(Ok(listed)) if listed >= count);
        match topics.iter().find(|topic| !is_listed(topic)) {
            None => break,
            Some((name, count)) if start_time.elapsed() > REQUEST_TIMEOUT => {
                let cause = format!("the brokers do not list {count} partitions of topic {name}");
                let mend = "check the cluster's limits on partitions, and repeat the purge";
                return Err(Error::new(ErrorCode::KafkaTopicRejected, cause, mend));
            }
            Some(_) => sleep_with_backoff(start_time),
        }
    }
    let partitions: Vec<_> = topics.iter().flat_map(|(name, count)| list_partitions(name, *count)).collect();
    read_offsets(client, &partitions, OffsetBound::Latest).map(drop)
}
