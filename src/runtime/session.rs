//! One term as the leader, from acquiring the lock to the first error.
//!
//! A checkpoint is stored before the first slot is created, so a crash never leaves a slot that no state records.

use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::sleep;

use super::event_loop::{Committer, EventLoop, LsnConfirmer, PollKind, ServerPoller};
use super::leadership::{Leadership, SourceServer, renew_lease, replace_slot, run_with_keepalive};
use super::monitoring::{ProcessStatus, repeat_heartbeat_query, report_stalls};
use super::provisioning::{Provisioner, ReloadScope, TopicMonitor, audit_pipeline_topics, audit_table_topics};
use super::source_stream::SourceStream;
use super::stream_failures::{StreamFailures, is_disconnect};
use super::supervisor_state::{RunOptions, SessionEnd, SupervisorState};
use super::tail_scan::TailScan;
use crate::client::clock::get_unix_micros;
use crate::client::pipeline::Pipeline;
use crate::client::preflight;
use crate::client::registry_check::check_registry;
use crate::client::rule_check::hash_rules;
use crate::error::Result;
use crate::kafka::{Cluster, Lease, StallTimer};
use crate::model::checkpoint::{Checkpoint, DatabaseIdentity, FORMAT_VERSION};
use crate::model::lsn::Lsn;
use crate::model::pause::{add_pause_offer, attribute_error_to_table};
use crate::model::rules_version::RulesVersion;
use crate::policy::build_mask_secrets;
use crate::postgres::{SqlConnection, slot};
use crate::registry::SchemaRegistry;
use crate::sequencer::{Limits, Sequencer, SequencerContext};

/// Within Kubernetes' default grace period of 30 s, with time left to abort the Kafka transaction.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(15);

pub(super) struct LeaderSession {
    pipeline: Pipeline,
    event_loop: EventLoop,
    poller: ServerPoller,
    stream: SourceStream,
    confirmer: LsnConfirmer,
    stall_timer: StallTimer,
    lease: Option<Lease>,
    topic_monitor: TopicMonitor,
    status: watch::Sender<ProcessStatus>,
    /// The server's flush LSN at the session's start. Below it, the stream has a backlog.
    backlog_end_lsn: Lsn,
}

impl LeaderSession {
    /// Waits as a standby until this process is the leader, and starts the stream.
    pub async fn start_session(
        pipeline: &Pipeline,
        registry: &SchemaRegistry,
        options: RunOptions,
        status: &watch::Sender<ProcessStatus>,
        supervisor: &mut SupervisorState,
    ) -> Result<Self> {
        let cluster = pipeline.build_cluster()?;
        let provisioner = Provisioner::new(pipeline, &cluster, registry);
        let setup = std::mem::take(&mut supervisor.setup);
        let (mut server, ()) = tokio::try_join!(
            SourceServer::open_connections(pipeline, setup.connections, &mut supervisor.last_backend),
            provisioner.prepare_metadata_topics(setup.has_checkpoint)
        )?;
        let Leadership { mut writer, mut state, checkpoint: mut stored, control, recovery } =
            Leadership::acquire_leadership(pipeline, &mut server, &cluster, options, status, supervisor).await?;
        let prerequisites = check_prerequisites(&provisioner, registry, &server.sql, &stored);
        let checks = async { tokio::try_join!(prerequisites, TailScan::read_tails(&cluster, &pipeline.name, &state)) };
        let ((), tail_scan) = run_with_keepalive(&mut server.replication, checks).await?;
        let mut gap = server.find_gap(pipeline, state.checkpoint.as_ref(), options.temporary).await?;
        if let (None, Some(scan), Some(checkpoint)) = (&gap, &tail_scan, &state.checkpoint) {
            gap = scan.find_gap(pipeline, &mut server, checkpoint).await?;
        }
        let has_gap = recovery.check_gap_allowed(gap)?;

        let (timeline, backlog_end_lsn) = slot::identify_system(&mut server.replication).await?;
        let mut checkpoint = Checkpoint {
            format_version: FORMAT_VERSION,
            database: server.database.clone(),
            publication: pipeline.get_publication_name()?.into(),
            timeline,
            has_temporary_slot: options.temporary,
            rules_version: Some(RulesVersion::from_previous(
                stored.rules_version,
                hash_rules(&pipeline.config),
                control.end_offset,
            )),
            // A replay of the tails needs the former positions.
            next_position: stored.next_position.max(if tail_scan.is_some() { 0 } else { get_unix_micros() }),
            ..stored.clone()
        };
        let reload_scope = ReloadScope::new(&control, &checkpoint, has_gap);
        let audit = async {
            audit_table_topics(&provisioner, &mut state, &reload_scope, &mut writer).await?;
            audit_pipeline_topics(&provisioner, &mut checkpoint).await
        };
        run_with_keepalive(&mut server.replication, audit).await?;

        let (epoch, lease) = (writer.get_epoch(), writer.get_lease());
        let context =
            SequencerContext { epoch, ..build_sequencer_context(pipeline, &server.database, &server.sql, &cluster) };
        let SourceServer { sql, mut replication, .. } = server;
        let create_poller = ServerPoller::new(pipeline, sql, control, &state, registry, status.clone());
        let (mut poller, poller_handle) = run_with_keepalive(&mut replication, create_poller).await?;
        let (stall_timer, topic_monitor) = (writer.get_stall_timer(), provisioner.topic_monitor.clone());
        let (confirmer, confirmed_lsn) = LsnConfirmer::new();
        let committer = Committer::new(writer, confirmed_lsn, cluster.get_transaction_timeout());
        let sequencer = Sequencer::new(context, checkpoint.clone(), state);
        let mut event_loop = EventLoop::new(sequencer, provisioner, committer, poller_handle, status.clone())?;
        if let Some(TailScan { bounds, tails, end_offsets }) = tail_scan {
            event_loop.get_state_writer().expect_offsets(end_offsets);
            event_loop.sequencer.resume_behind_tails(bounds, tails);
        }

        let is_first_start = checkpoint.lsn.is_none();
        if is_first_start {
            // An error in the catalog or the topics must come before the slot, which would retain WAL.
            let apply_catalog =
                async { event_loop.apply_poll_result(poller.poll_server(PollKind::Catalog).await?).await };
            run_with_keepalive(&mut replication, apply_catalog).await?;
            stored = checkpoint;
            event_loop.get_state_writer().store_checkpoint(stored.clone()).await?;
        }
        let must_skip_backlog = supervisor.stream_failures.is_new_slot_required() && recovery.is_resync_all_requested;
        if is_first_start || has_gap || must_skip_backlog {
            supervisor.stream_failures = StreamFailures::default();
            status.send_modify(|status| status.failed_after_lsn = None);
            supervisor.slot_creation_canceller = Some(replication.get_canceller());
            let (sql, writer) = (poller.get_connection(), event_loop.get_state_writer());
            let lsn =
                replace_slot(pipeline, &mut replication, sql, options, writer, stored, recovery.has_own_slot).await;
            supervisor.slot_creation_canceller = None;
            event_loop.sequencer.set_start_lsn(lsn?);
            if !is_first_start {
                event_loop.sequencer.repair_after_gap();
            }
        }
        poller.schedule_immediate_poll();
        let (lsn, stream_start_time) = (event_loop.sequencer.get_stream_lsn(), Instant::now());
        let stream = SourceStream::start_stream(pipeline, replication, poller.get_connection(), lsn).await;
        let stream = stream.map_err(|error| {
            let is_internal = error.get_sqlstate().is_some_and(|sqlstate| sqlstate.starts_with("XX"));
            if is_internal { supervisor.stream_failures.record_error(error, lsn) } else { error }
        })?;
        // The connection that holds the lock has responded since that time.
        lease.iter().for_each(|lease| lease.extend_from(stream_start_time));
        Ok(Self {
            pipeline: pipeline.clone(),
            event_loop,
            poller,
            stream,
            confirmer,
            stall_timer,
            lease,
            topic_monitor,
            status: status.clone(),
            backlog_end_lsn,
        })
    }

    pub async fn run_session(
        mut self,
        supervisor: &mut SupervisorState,
        mut stop: watch::Receiver<bool>,
    ) -> Result<SessionEnd> {
        let Self { ref pipeline, ref mut event_loop, ref mut stream, ref mut confirmer, .. } = self;
        // The event loop also opens connections to read tables, whose errors say nothing about the stream.
        let (mut is_stream_affected, loop_stop) = (true, stop.clone());
        let process_stream = async {
            loop {
                let session_end = tokio::select! {
                    result = event_loop.process_events(&mut stream.receiver, supervisor, loop_stop.clone()) => {
                        is_stream_affected = result.is_ok() || stream.receiver.has_failed;
                        let topics = event_loop.sequencer.iter_topic_owners();
                        result.map_err(|error| add_pause_offer(attribute_error_to_table(error, topics)))?
                    }
                    error = confirmer.send_feedback(&mut stream.status_writer) => return Err(error),
                    error = stream.liveness_monitor.wait_until_unresponsive(|| {}) => return Err(error),
                };
                if matches!(session_end, SessionEnd::Stopped) {
                    return Ok(session_end);
                }
                let is_replaced = stream.replace_connection(pipeline, event_loop.sequencer.get_stream_lsn()).await;
                supervisor.last_backend = Some(stream.liveness_monitor.backend.clone());
                if !is_replaced.inspect_err(|_| is_stream_affected = false)? {
                    return Ok(session_end);
                }
                event_loop.sequencer.finish_reconnect();
            }
        };
        let result = tokio::select! {
            result = process_stream => result,
            result = self.poller.poll_until_config_changes() => result.map(|()| SessionEnd::Reconnect),
            error = self.topic_monitor.wait_for_topic_loss(&self.stall_timer) => Err(error),
            error = renew_lease(pipeline, self.lease) => Err(error),
            never = report_stalls(pipeline, &self.stall_timer, self.status) => match never {},
            never = repeat_heartbeat_query(pipeline) => match never {},
            () = wait_for_shutdown_timeout(&mut stop) => Ok(SessionEnd::Stopped),
        };
        let Err(error) = result else {
            tokio::join!(self.confirmer.close_stream(self.stream.status_writer), self.event_loop.close_producer());
            return result;
        };
        // The PostgreSQL connections close first, because closing the producer waits for a Kafka that may be down.
        drop((self.stream, self.poller));
        let lsn = self.event_loop.sequencer.get_stream_lsn();
        self.event_loop.close_producer().await;
        if is_stream_affected && is_disconnect(&error) && lsn < self.backlog_end_lsn {
            return Err(supervisor.stream_failures.record_disconnect(error, lsn));
        }
        Err(error)
    }
}

async fn wait_for_shutdown_timeout(stop: &mut watch::Receiver<bool>) {
    drop(stop.wait_for(|stop| *stop).await);
    sleep(SHUTDOWN_TIMEOUT).await;
    tracing::warn!(
        event = "shutdown_timed_out",
        "stopping without a final commit; the next start continues from the last checkpoint"
    );
}

/// The checks that do not depend on the slot. They come first, so that no slot is replaced for a session that fails.
async fn check_prerequisites(
    provisioner: &Provisioner,
    registry: &SchemaRegistry,
    sql: &SqlConnection,
    stored: &Checkpoint,
) -> Result<()> {
    if let Some(fingerprint) = &stored.registry_fingerprint {
        check_registry(registry, fingerprint).await?;
    }
    preflight::check_synchronous_standby(sql).await?.map_or(Ok(()), Err)?;
    provisioner.acquirer.acquire_outbox_topic(sql, stored).await
}

pub fn build_sequencer_context(
    pipeline: &Pipeline,
    database: &DatabaseIdentity,
    sql: &SqlConnection,
    cluster: &Cluster,
) -> SequencerContext {
    SequencerContext {
        pipeline: pipeline.name.clone(),
        database: database.name.clone(),
        config: pipeline.config.clone(),
        mask_secrets: build_mask_secrets(&pipeline.config),
        server_version: sql.get_major_version(),
        max_record_bytes: cluster.get_max_record_bytes(),
        limits: Limits::default(),
        epoch: None,
    }
}
