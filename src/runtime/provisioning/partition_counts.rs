//! Has a purge adopt the partition count of its topics, after adding the partitions that the config asks for.
//!
//! The new count is committed together with the purge, before its load starts. So every record that was partitioned
//! with the old count is below the purge's cutoff, whenever the process crashes. An added partition is unused until
//! then.

use super::provisioner::Provisioner;
use crate::error::{ErrorKind, Result, log_error};
use crate::policy::{PartitionCounts, iter_partition_counts};
use crate::sequencer::{PollResult, Sequencer};

/// `poll` must have been applied to `sequencer`, with no checkpoint since.
pub async fn adopt_partition_counts(
    provisioner: &Provisioner,
    poll: &PollResult,
    sequencer: &mut Sequencer,
) -> Result<()> {
    if poll.requests.is_empty() || sequencer.iter_pending_purges().next().is_none() {
        return Ok(());
    }
    let (cluster, config) = (&provisioner.cluster, &*provisioner.pipeline.config);
    let mut actual_counts = cluster.list_topics().await?;
    let get_increase = |counts: PartitionCounts| {
        let target_count = counts.get_target_count(config);
        (target_count > counts.actual_count).then(|| (counts.topic.to_owned(), target_count))
    };
    let counts =
        sequencer.iter_pending_purges().flat_map(|record| iter_partition_counts(record, config, &actual_counts));
    let increases: Vec<_> = counts.filter_map(get_increase).collect();
    match cluster.add_partitions(increases.clone()).await {
        Ok(()) => actual_counts.extend(increases),
        Err(error) if error.kind == ErrorKind::Transient => return Err(error),
        // The purge may be for another reason, and `status` continues to report the mismatch.
        Err(error) => log_error!(warn, error, event = "partitions_not_added", "the purge adds no partitions"),
    }
    sequencer.adopt_partition_counts(&actual_counts)
}
