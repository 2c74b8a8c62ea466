//! Debezium's slot and the pipeline's own, and which of them a takeover continues from.

use tokio_postgres::types::Type;

use crate::client::ownership::{is_claimed, is_own_slot};
use crate::client::pipeline::Pipeline;
use crate::error::{Error, ErrorCode, Result};
use crate::model::checkpoint::{Checkpoint, DatabaseIdentity};
use crate::model::lsn::Lsn;
use crate::model::quote::quote_literal;
use crate::postgres::slot::ReplicationSlot;
use crate::postgres::{SqlConnection, wal};

#[derive(Clone, PartialEq)]
pub(super) struct LogicalSlot {
    pub name: String,
    pub plugin: String,
    pub is_active: bool,
    pub confirmed_lsn: Lsn,
    /// No change that the slot can still decode has a lower LSN.
    pub restart_lsn: Lsn,
}

pub(super) struct TakeoverSlots {
    pub debezium_name: String,
    /// `None` if an interrupted takeover has dropped it.
    pub debezium: Option<LogicalSlot>,
    /// The copy that an interrupted takeover has made, or else Debezium's slot. The copy comes first, because a
    /// restarted Debezium may have created a new slot at a later LSN.
    pub source: LogicalSlot,
}

impl LogicalSlot {
    /// Fails unless the slot is a valid logical slot of the connected database.
    pub async fn find_slot(sql: &SqlConnection, name: &str) -> Result<Option<Self>> {
        let query = "SELECT plugin::text, active, (confirmed_flush_lsn - '0/0')::int8, (restart_lsn - '0/0')::int8,
                CASE WHEN slot_type <> 'logical' THEN 'is a physical slot'
                     WHEN database <> current_database() THEN 'belongs to another database'
                     WHEN wal_status = 'lost' OR restart_lsn IS NULL THEN 'has been invalidated'
                     WHEN confirmed_flush_lsn IS NULL THEN 'is still being created' END
            FROM pg_replication_slots WHERE slot_name = $1";
        let Some(row) = sql.query_typed_opt(query, &[(&name, Type::TEXT)]).await? else { return Ok(None) };
        if let Some(reason) = row.get(4) {
            return Err(build_unusable_error(name, reason));
        }
        let (confirmed_lsn, restart_lsn) = (wal::get_lsn(&row, 2), wal::get_lsn(&row, 3));
        Ok(Some(Self { name: name.into(), plugin: row.get(0), is_active: row.get(1), confirmed_lsn, restart_lsn }))
    }

    pub fn is_pgoutput(&self) -> bool {
        self.plugin == "pgoutput"
    }

    /// The copy has the same LSNs, and the plugin `pgoutput`.
    pub fn build_copy_statement(&self, target_name: &str, is_temporary: bool) -> String {
        let (source, target) = (quote_literal(&self.name), quote_literal(target_name));
        format!("SELECT FROM pg_copy_logical_replication_slot({source}, {target}, {is_temporary}, 'pgoutput')")
    }

    /// Fails unless every change that the slot can decode was made with `publication` as it is now. A transaction below
    /// the slot's `catalog_xmin` is visible to all of its catalog snapshots.
    pub async fn require_older_publication(&self, sql: &SqlConnection, publication: &str) -> Result<()> {
        let schemas_sql = match sql.get_major_version() {
            15.. => "UNION ALL SELECT xmin FROM pg_publication_namespace WHERE pnpubid = p.oid",
            _ => "",
        };
        let query = format!(
            "SELECT FROM pg_replication_slots, pg_publication p, LATERAL (
                SELECT p.xmin UNION ALL SELECT xmin FROM pg_publication_rel WHERE prpubid = p.oid {schemas_sql}) entry (xid)
            WHERE slot_name = $1 AND pubname = $2 AND age(xid) BETWEEN 0 AND age(catalog_xmin) LIMIT 1"
        );
        match sql.query_typed_opt(&query, &[(&self.name, Type::TEXT), (&publication, Type::TEXT)]).await? {
            Some(_) => Err(self.build_publication_error(publication)),
            None => Ok(()),
        }
    }

    pub fn build_publication_error(&self, publication: &str) -> Error {
        let cause = format!(
            "the slot {} holds changes from before the publication {publication} was created or altered",
            self.name
        );
        let wait_mend = "let Debezium run until the slot has passed that point, which needs a few changes or \
                         heartbeats; `takeover --dry-run` shows when";
        let mend = match self.is_pgoutput() {
            true => format!("set --publication to the connector's publication.name. If it is that one, {wait_mend}"),
            false => wait_mend.into(),
        };
        Error::new(ErrorCode::TakeoverPublicationTooNew, cause, mend)
    }
}

impl TakeoverSlots {
    /// Returns `None` if the pipeline has taken over `debezium_name` already.
    pub async fn read_slots(
        pipeline: &Pipeline,
        sql: &SqlConnection,
        database: &DatabaseIdentity,
        checkpoint: Option<&Checkpoint>,
        debezium_name: &str,
    ) -> Result<Option<Self>> {
        let (debezium, is_in_place) =
            (LogicalSlot::find_slot(sql, debezium_name).await?, pipeline.slot_name == debezium_name);
        let takeover = checkpoint.and_then(|checkpoint| checkpoint.takeover.as_ref());
        let is_finished =
            takeover.filter(|takeover| takeover.slot_name == debezium_name).map(|takeover| takeover.is_finished);
        let mut source = debezium.clone();
        if let Some(slot) = ReplicationSlot::find_slot(sql, &pipeline.slot_name).await? {
            let is_own = match checkpoint {
                Some(checkpoint) => is_own_slot(pipeline, checkpoint, database, &slot).await?,
                None => false,
            };
            if is_finished == Some(false)
                && checkpoint.is_some_and(|checkpoint| is_claimed(checkpoint, database, &slot))
            {
                source = LogicalSlot::find_slot(sql, &slot.name)
                    .await
                    .map_err(|error| error.with_mend("drop it with `pgsluice teardown`, and repeat the takeover"))?;
            } else if is_own && is_finished == Some(true) && (is_in_place || debezium.is_none()) {
                return Ok(None);
            } else if is_own {
                let cause = format!("the pipeline {} has the slot {} already", pipeline.name, slot.name);
                let mend = "give this pipeline another --name, or run `pgsluice teardown` first";
                return Err(Error::new(ErrorCode::TakeoverPipelineExists, cause, mend));
            } else if !is_in_place {
                let cause = format!("the slot {} exists, and is not this pipeline's", slot.name);
                return Err(Error::new(ErrorCode::SlotNameTaken, cause, "give this pipeline another --name"));
            }
        }
        let source = source.ok_or_else(|| build_unusable_error(debezium_name, "does not exist"))?;
        Ok(Some(Self { debezium_name: debezium_name.into(), debezium, source }))
    }

    pub fn is_resumed(&self) -> bool {
        self.source.name != self.debezium_name
    }

    pub fn require_inactive(&self) -> Result<()> {
        match self.debezium.iter().chain([&self.source]).find(|slot| slot.is_active) {
            Some(slot) => Err(Error::new(
                ErrorCode::TakeoverSlotActive,
                format!("another process is reading the slot {}", slot.name),
                "stop the connector, and repeat the takeover; --dry-run works while it runs",
            )),
            None => Ok(()),
        }
    }
}

fn build_unusable_error(name: &str, reason: &str) -> Error {
    let mend = "give --slot the connector's slot.name, and --postgres its database";
    Error::new(ErrorCode::TakeoverSlotUnusable, format!("the slot {name} {reason}"), mend)
}
