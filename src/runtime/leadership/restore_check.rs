//! Detects a server that was restored from a disk snapshot, and whose WAL has since passed the checkpoint.
//!
//! It has the same identifier, timeline and slot as after a crash, and in both cases the slot is behind the checkpoint.
//! But only after a crash does the slot decode the same transactions again. So once the server has restarted, the
//! checkpoint's `stream_tail` is compared with what the slot decodes now.

use std::ops::Range;

use crate::client::pipeline::Pipeline;
use crate::error::Result;
use crate::model::checkpoint::{Checkpoint, SourceCommit, StreamTail};
use crate::model::lsn::Lsn;
use crate::postgres::codec::pgoutput;
use crate::postgres::codec::pgoutput::PgoutputMessage;
use crate::postgres::slot::ReplicationSlot;
use crate::postgres::{Frame, SqlConnection, slot, take_frame};
use crate::runtime::event_loop::LsnConfirmer;

/// Fails if the slot's history differs from the checkpoint's, unless `is_reloading`. Records the server's start time.
pub async fn check_slot_history(
    pipeline: &Pipeline,
    sql: &SqlConnection,
    checkpoint: &mut Checkpoint,
    is_reloading: bool,
) -> Result<()> {
    let query = "SELECT (extract(epoch FROM pg_postmaster_start_time()) * 1000000)::int8";
    let (server_started_at, end_lsn) =
        (sql.query_typed_one(query, &[]).await?.get(0), checkpoint.lsn.unwrap_or_default());
    let tail = checkpoint.stream_tail.get_or_insert(StreamTail {
        server_started_at,
        last_commit: None,
        idle_from_lsn: end_lsn,
    });
    if std::mem::replace(&mut tail.server_started_at, server_started_at) == server_started_at || is_reloading {
        return Ok(());
    }
    let (tail, publication) = (tail.clone(), &checkpoint.publication);
    let slot = ReplicationSlot::find_slot(sql, &pipeline.slot_name).await?;
    let Some(slot) = slot.filter(|slot| !slot.is_lost && slot.confirmed_lsn < end_lsn) else { return Ok(()) };
    // Logical decoding messages are requested where a transaction is expected, and omitted where none is.
    if let Some(expected) = tail.last_commit.filter(|commit| commit.lsn >= slot.confirmed_lsn)
        && find_first_commit(pipeline, publication, expected.lsn..end_lsn, sql.get_major_version() >= 14).await?
            != Some(expected)
    {
        return Err(slot::build_restored_error());
    }
    let idle_range = tail.idle_from_lsn.max(slot.confirmed_lsn)..end_lsn;
    if !idle_range.is_empty() && find_first_commit(pipeline, publication, idle_range, false).await?.is_some() {
        return Err(slot::build_restored_error());
    }
    Ok(())
}

/// Returns the first transaction that the slot decodes with a commit LSN in `range`. It confirms nothing.
async fn find_first_commit(
    pipeline: &Pipeline,
    publication: &str,
    range: Range<Lsn>,
    includes_messages: bool,
) -> Result<Option<SourceCommit>> {
    let replication = pipeline.connect_options.connect_replication().await?;
    let liveness_monitor = replication.get_liveness_monitor();
    let (mut frame_reader, mut status_writer) =
        replication.start_replication(&pipeline.slot_name, range.start, publication, includes_messages).await?;
    let read_first_commit = async {
        loop {
            let mut frames = &frame_reader.read_batch().await?[..];
            while let Some(frame) = take_frame(&mut frames)? {
                if let Frame::Data { payload, .. } = frame
                    && let PgoutputMessage::Begin { commit_lsn, commit_time, .. } = pgoutput::parse_message(payload)?
                {
                    return Ok((commit_lsn < range.end).then_some(SourceCommit { lsn: commit_lsn, time: commit_time }));
                } else if matches!(frame, Frame::Keepalive { wal_end, .. } if wal_end >= range.end) {
                    return Ok(None);
                }
            }
        }
    };
    let (mut confirmer, _confirmed_lsn) = LsnConfirmer::new();
    let first = tokio::select! {
        first = read_first_commit => first,
        error = confirmer.send_feedback(&mut status_writer) => return Err(error),
        error = liveness_monitor.wait_until_unresponsive(|| {}) => return Err(error),
    };
    status_writer.close_stream().await;
    first
}
