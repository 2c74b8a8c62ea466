//! Makes this process the leader: lock, fence, then read.
//!
//! Only the holder of the lock may fence the previous producer, or a standby would abort a healthy leader's
//! transactions. The checkpoint is valid only when read after fencing, when no earlier producer can replace it.

mod lease;
mod lock;
mod recovery;
mod restore_check;
mod slot_replacement;
mod source_server;

use tokio::sync::watch;

use super::monitoring::ProcessStatus;
use super::provisioning::check_metadata_topics;
use super::supervisor_state::{RunOptions, SessionAttempt, SupervisorState};
use crate::client::ownership::{SlotHistory, build_foreign_slot_error};
use crate::client::pipeline::Pipeline;
use crate::client::preflight::read_standby_name;
use crate::error::Result;
use crate::kafka::{Cluster, ReadLimit};
use crate::model::checkpoint::{Checkpoint, FORMAT_VERSION};
use crate::model::control_request::ControlRequest;
use crate::model::pipeline_state::PipelineState;
use crate::model::takeover::Takeover;
use crate::postgres::slot::{self, ReplicationSlot};
use crate::state::{ControlReader, PendingStateWriter, StateReader, StateWriter};
pub use lease::renew_lease;
use lock::acquire_leader_lock;
pub use lock::{run_with_keepalive, transfer_leader_lock};
use recovery::RecoveryRequests;
use restore_check::check_slot_history;
pub use slot_replacement::replace_slot;
pub use source_server::SourceServer;

const SERVER_TIME_SQL: &str = "SELECT (extract(epoch FROM clock_timestamp()) * 1000)::int8";

/// The only producer that can commit, and the state that its predecessors committed.
pub struct Leadership {
    pub writer: StateWriter,
    pub state: PipelineState,
    /// The stored checkpoint or an initial one, with offsets that are valid for `control`.
    pub checkpoint: Checkpoint,
    pub control: ControlReader,
    pub recovery: RecoveryRequests,
}

impl Leadership {
    pub(super) async fn acquire_leadership(
        pipeline: &Pipeline,
        server: &mut SourceServer,
        cluster: &Cluster,
        options: RunOptions,
        status: &watch::Sender<ProcessStatus>,
        supervisor: &mut SupervisorState,
    ) -> Result<Self> {
        let name = &pipeline.name;
        acquire_leader_lock(pipeline, server, status).await?;
        let writer =
            PendingStateWriter::new(cluster, name, pipeline.config.kafka.delivery, supervisor.batch_sizer.clone())?;
        let (reader, mut control) = run_with_keepalive(&mut server.replication, async {
            let reader = StateReader::new(cluster, name).read_records(ReadLimit::LastStableOffset).await?;
            if options.until_caught_up && supervisor.wait_request_offset.is_none() {
                supervisor.wait_request_offset = Some(ControlRequest::Wait.send_to_pipeline(cluster, name).await?);
            }
            let completed_offset = reader.build_state().ok().and_then(|state| Some(state.checkpoint?.completed_offset));
            Ok((reader, ControlReader::open_topic(cluster, name, completed_offset.unwrap_or(0)).await?))
        })
        .await?;
        let attempt = SessionAttempt { database: server.database.clone(), control_end_offset: control.end_offset };
        let attempt = supervisor.last_attempt.insert(attempt);
        let initial_offset = *supervisor.initial_control_offset.get_or_insert(control.end_offset);
        if let Some(checkpoint) = reader.build_state()?.checkpoint {
            checkpoint.takeover.iter().try_for_each(Takeover::require_finished)?;
            // A process that is blocked from its start must also report a lag.
            status.send_modify(|status| {
                status.complete_to_micros = status.complete_to_micros.max(checkpoint.complete_to_micros)
            });
            // The lock is local to this server, so these checks protect a leader that reads another from being fenced.
            let recovery = RecoveryRequests::from_requests(&control, &checkpoint, &server.database, initial_offset);
            if !recovery.check_gap_allowed(server.check_standby(pipeline, &checkpoint).await?)?
                && let Some(mismatch) = server.check_source_identity(&checkpoint).await?
            {
                server.drop_stale_slot(pipeline, &checkpoint, &control).await?;
                let ownership =
                    check_slot_ownership(pipeline, server, Some(&checkpoint), &control, &recovery, attempt).await;
                recovery.check_gap_allowed(Some(mismatch))?;
                ownership?;
            }
        }

        run_with_keepalive(&mut server.replication, check_metadata_topics(pipeline, cluster)).await?;
        // The Kafka requests may have been slow, and the lock lasts only as long as its connection. A process that is
        // paused after this query claims a lower epoch than its successor.
        let server_time = server.replication.run_query(SERVER_TIME_SQL).await?.concat().pop().flatten();
        let min_epoch = server_time.and_then(|millis| millis.parse().ok()).unwrap_or_default();
        let (mut writer, state) =
            run_with_keepalive(&mut server.replication, writer.acquire_epoch(reader, min_epoch)).await?;
        let mut checkpoint = align_control_offsets(&state, control.end_offset);
        checkpoint.standby_name = read_standby_name(&server.sql).await?;
        control.pending_requests.retain(|(offset, _)| *offset >= checkpoint.completed_offset);
        let mut recovery = RecoveryRequests::from_requests(&control, &checkpoint, &server.database, initial_offset);
        if recovery.is_adoption_requested && state.checkpoint.is_none() {
            // Only a stored checkpoint keeps the request pending if this attempt blocks for another cause.
            (checkpoint.format_version, checkpoint.database) = (FORMAT_VERSION, server.database.clone());
            checkpoint.publication = pipeline.get_publication_name()?.into();
            checkpoint.timeline = slot::identify_system(&mut server.replication).await?.0;
            writer.store_checkpoint(checkpoint.clone()).await?;
        }
        checkpoint.is_adopted |= recovery.is_adoption_requested;
        recovery.has_own_slot =
            check_slot_ownership(pipeline, server, state.checkpoint.as_ref(), &control, &recovery, attempt).await?;
        let is_reloading = recovery.is_resync_all_requested || !recovery.has_own_slot;
        let history_check = check_slot_history(pipeline, &server.sql, &mut checkpoint, is_reloading);
        run_with_keepalive(&mut server.replication, history_check).await?;
        Ok(Self { writer, state, checkpoint, control, recovery })
    }
}

/// Returns the checkpoint of `state`, with offsets that are valid for a control topic that ends at `end_offset`.
fn align_control_offsets(state: &PipelineState, end_offset: i64) -> Checkpoint {
    match state.checkpoint.clone() {
        // The control topic was recreated.
        Some(stored) if stored.applied_offset > end_offset => {
            Checkpoint { applied_offset: 0, completed_offset: 0, rejected_offsets: Vec::new(), ..stored }
        }
        Some(stored) => stored,
        // The record of the applied requests is lost with the state, and an old resync must not be applied again.
        None => {
            let applied_offset =
                state.blocked.as_ref().map_or(end_offset, |blocked| blocked.control_end_offset.min(end_offset));
            Checkpoint { applied_offset, ..Checkpoint::default() }
        }
    }
}

/// Returns whether the slot exists, and fails if it is neither the pipeline's own nor adopted.
///
/// If the checkpoint's slot is gone, it records that in the control topic, because PostgreSQL does not distinguish a
/// later slot of the same name.
async fn check_slot_ownership(
    pipeline: &Pipeline,
    server: &SourceServer,
    stored: Option<&Checkpoint>,
    control: &ControlReader,
    recovery: &RecoveryRequests,
    attempt: &mut SessionAttempt,
) -> Result<bool> {
    let history = SlotHistory::new(stored, control, &server.database);
    let slot = ReplicationSlot::find_slot(&server.sql, &pipeline.slot_name).await?;
    if let Some(slot) = &slot {
        // This process holds the lock, so a reader that has passed the checkpoint is another program.
        let has_other_reader =
            slot.is_active && stored.and_then(|stored| stored.lsn).is_some_and(|lsn| slot.confirmed_lsn > lsn);
        if recovery.is_adoption_requested || (history.is_own(slot) && !has_other_reader) {
            return Ok(true);
        }
    }
    let had_slot = stored.is_some_and(|stored| {
        stored.database.is_same_as(&server.database) && stored.lsn.is_some() && !stored.has_temporary_slot
    });
    if had_slot && !history.is_dropped && (slot.is_some() || !recovery.is_resync_all_requested) {
        let offset = ControlRequest::SlotMissing.send_to_pipeline(&pipeline.build_cluster()?, &pipeline.name).await?;
        // A blocked process retries at each new request, which its own request must not trigger.
        if attempt.control_end_offset == offset {
            attempt.control_end_offset += 1;
        }
    }
    slot.map_or(Ok(false), |slot| Err(build_foreign_slot_error(&slot, "resync --all")))
}
