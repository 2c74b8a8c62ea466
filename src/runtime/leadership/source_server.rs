//! The PostgreSQL server of a session, and whether its database, history and slot continue the checkpoint.
//!
//! If one of them does not, streaming would skip changes, so the session must block or load every table again.

use crate::client::ownership::SlotHistory;
use crate::client::pipeline::Pipeline;
use crate::client::preflight::{find_server_mismatch, read_standby_name};
use crate::error::{Error, ErrorCode, Result, log_error};
use crate::model::checkpoint::{Checkpoint, DatabaseIdentity};
use crate::postgres::position::read_position;
use crate::postgres::slot::{self, ReplicationSlot};
use crate::postgres::{Backend, ReplicationConnection, SqlConnection};
use crate::state::ControlReader;

pub struct SourceServer {
    pub sql: SqlConnection,
    pub replication: ReplicationConnection,
    pub database: DatabaseIdentity,
}

impl SourceServer {
    /// Terminates `last_backend`, the previous session's walsender, and replaces it with the new one. It connects only
    /// if there are no `setup_connections`.
    pub async fn open_connections(
        pipeline: &Pipeline,
        setup_connections: Option<(SqlConnection, ReplicationConnection)>,
        last_backend: &mut Option<Backend>,
    ) -> Result<Self> {
        if let Some(backend) = last_backend
            && let Err(error) = backend.terminate_process().await
        {
            log_error!(debug, error, event = "backend_termination_failed", "cannot terminate the previous walsender");
        }
        let options = &pipeline.connect_options;
        let (sql, replication) = match setup_connections {
            Some(connections) => connections,
            None => tokio::try_join!(options.connect_sql(), options.connect_replication())?,
        };
        *last_backend = Some(replication.get_liveness_monitor().backend);
        Ok(Self { database: DatabaseIdentity::read_current(&sql).await?, sql, replication })
    }

    /// Returns an error if `checkpoint` was streamed from another server of this cluster, or if this is a standby that
    /// has yet to replay what was streamed, as after its crash. Neither says that the slot is lost or stale.
    pub async fn check_standby(&mut self, pipeline: &Pipeline, checkpoint: &Checkpoint) -> Result<Option<Error>> {
        if !checkpoint.database.is_same_as(&self.database) {
            return Ok(None);
        }
        let mismatch = find_server_mismatch(&self.sql, &pipeline.slot_name, Some(checkpoint)).await?;
        let Some(lsn) = checkpoint.lsn.filter(|_| mismatch.is_none()) else { return Ok(mismatch) };
        let abandoned_slot = self.find_abandoned_slot(&pipeline.slot_name, checkpoint).await?;
        if abandoned_slot.is_some() || !self.sql.is_standby() {
            return Ok(abandoned_slot);
        }
        let replayed_lsn =
            read_position(&self.sql).await?.0.replay.map(|replay| replay.replayed_lsn).unwrap_or_default();
        let is_behind = replayed_lsn < lsn
            || checkpoint.partial_transaction.as_ref().is_some_and(|partial| replayed_lsn <= partial.commit_lsn)
            || slot::identify_system(&mut self.replication).await?.0 < checkpoint.timeline;
        Ok(is_behind.then(|| {
            let cause = format!("the standby has yet to replay the changes that were sent up to LSN {lsn}");
            let mend = "wait for its replay. If the cluster was restored from a backup, run `pgsluice resync --all`";
            Error::new(ErrorCode::StandbyBehind, cause, mend)
        }))
    }

    /// Returns an error if the pipeline has moved to another server, and left its former slot on this one. The two
    /// servers' leaders would fence each other. A server's own role changes only with its timeline.
    async fn find_abandoned_slot(&mut self, slot_name: &str, checkpoint: &Checkpoint) -> Result<Option<Error>> {
        let standby_name = read_standby_name(&self.sql).await?;
        if standby_name == checkpoint.standby_name
            || slot::identify_system(&mut self.replication).await?.0 > checkpoint.timeline
        {
            return Ok(None);
        }
        let slot = ReplicationSlot::find_slot(&self.sql, slot_name).await?;
        let is_renamed_standby = standby_name.is_some()
            && checkpoint.standby_name.is_some()
            && slot.is_some_and(|slot| Some(slot.confirmed_lsn) == checkpoint.lsn);
        Ok((!is_renamed_standby).then(|| {
            Error::new(
                ErrorCode::SlotOnAnotherServer,
                format!("the pipeline last read another server, so the slot {slot_name} on this one is not in use"),
                "connect to that server, and drop this slot with pg_drop_replication_slot, as it retains WAL. To read \
                 this server instead, run `pgsluice resync --all`",
            )
        }))
    }

    /// Returns an error if `checkpoint` is of another database, or of a history that this server does not have.
    pub async fn check_source_identity(&mut self, checkpoint: &Checkpoint) -> Result<Option<Error>> {
        let recorded = &checkpoint.database;
        if checkpoint.has_moved_from(&self.database) {
            let cause = format!("a cutover has moved the pipeline to the database {} of another server", recorded.name);
            return Ok(Some(Error::new(ErrorCode::PipelineMoved, cause, "restart with that server as --postgres")));
        }
        if !recorded.is_same_as(&self.database) {
            let cluster =
                if recorded.system_identifier == self.database.system_identifier { "this" } else { "another" };
            let cause =
                format!("the topics were written from a different database: {} in {cluster} cluster", recorded.name);
            let mend = "connect to that database; or to write the topics from this one, run `pgsluice resync --all`";
            return Ok(Some(Error::new(ErrorCode::DatabaseMismatch, cause, mend)));
        }
        slot::find_divergence(&mut self.replication, checkpoint).await
    }

    /// Drops the pipeline's own slot on a server that cannot continue `checkpoint`. It would retain WAL, and on a
    /// restored server it would seem valid as soon as new writes had passed the checkpoint's LSN.
    pub async fn drop_stale_slot(
        &self,
        pipeline: &Pipeline,
        checkpoint: &Checkpoint,
        control: &ControlReader,
    ) -> Result<()> {
        let Some(slot) = ReplicationSlot::find_slot(&self.sql, &pipeline.slot_name).await? else { return Ok(()) };
        let history = SlotHistory::new(Some(checkpoint), control, &self.database);
        let is_stale = match checkpoint.database.is_same_as(&self.database) {
            true => !history.is_dropped && checkpoint.lsn.is_some_and(|lsn| slot.is_at_or_before(lsn)),
            false => checkpoint.has_moved_from(&self.database),
        };
        if is_stale && history.is_own(&slot) { ReplicationSlot::drop_slot(&self.sql, &slot.name).await } else { Ok(()) }
    }

    /// Returns the reason why streaming from the slot would not continue `stored`, if there is one.
    pub async fn find_gap(
        &mut self,
        pipeline: &Pipeline,
        stored: Option<&Checkpoint>,
        is_slot_temporary: bool,
    ) -> Result<Option<Error>> {
        let slot_name = &pipeline.slot_name;
        let slot = ReplicationSlot::find_slot(&self.sql, slot_name).await?;
        if is_slot_temporary && slot.as_ref().is_some_and(|slot| !slot.is_temporary) {
            let cause = format!("--temporary would advance the topics without the persistent slot {slot_name}");
            let mend = "omit --temporary, or give this run another --name";
            return Err(Error::new(ErrorCode::SlotNotTemporary, cause, mend));
        }
        // A checkpoint without an LSN is left by a crash before the first commit.
        let Some(stored) = stored.filter(|stored| stored.lsn.is_some()) else { return Ok(None) };
        Ok(self.check_source_identity(stored).await?.or(slot::find_slot_gap(slot_name, slot.as_ref(), stored.lsn)))
    }
}
