//! Creates the pipeline's slot so that, after a crash at any step, it is either gone or recorded as the pipeline's own.
//!
//! A persistent slot is first created as a temporary one. It is copied to its name only after the stored checkpoint
//! claims its LSN.

use crate::client::ownership::build_foreign_slot_error;
use crate::client::pipeline::Pipeline;
use crate::error::Result;
use crate::model::checkpoint::{Checkpoint, DatabaseIdentity, SlotClaim};
use crate::model::lsn::Lsn;
use crate::model::quote::{quote_ident, quote_literal};
use crate::postgres::slot::{self, ReplicationSlot, SlotKind};
use crate::postgres::{ReplicationConnection, SqlConnection};
use crate::runtime::supervisor_state::RunOptions;
use crate::state::StateWriter;

/// Drops the old slot if `has_own_slot`, and returns the LSN at which the new one starts. `stored` is the checkpoint in
/// Kafka.
pub async fn replace_slot(
    pipeline: &Pipeline,
    replication: &mut ReplicationConnection,
    sql: &SqlConnection,
    options: RunOptions,
    writer: &mut StateWriter,
    stored: Checkpoint,
    has_own_slot: bool,
) -> Result<Lsn> {
    let name = &pipeline.slot_name;
    if has_own_slot {
        ReplicationSlot::drop_slot_if_exists(sql, name).await?;
    }
    let store_claim = async |lsn| {
        let slot_claim = Some(SlotClaim { database: DatabaseIdentity::read_current(sql).await?, lsn });
        writer.store_checkpoint(Checkpoint { slot_claim, ..stored }).await
    };
    let lsn = if options.temporary {
        slot::create_slot(name, SlotKind::Temporary, replication, sql).await?.0
    } else if count_free_slots(sql).await? < 2 {
        // The copy needs a second slot, so the claim must follow the creation.
        let (lsn, _) = slot::create_slot(name, SlotKind::Persistent, replication, sql).await?;
        store_claim(lsn).await?;
        lsn
    } else {
        let staging_name = format!("pgsluice_new_{}", replication.get_backend_pid());
        let (lsn, _) = slot::create_slot(&staging_name, SlotKind::Temporary, replication, sql).await?;
        if let Some(slot) = ReplicationSlot::find_slot(sql, name).await? {
            return Err(build_foreign_slot_error(&slot, "resync --all"));
        }
        store_claim(lsn).await?;
        let (source, target) = (quote_literal(&staging_name), quote_literal(name));
        replication
            .run_query(&format!("SELECT FROM pg_copy_logical_replication_slot({source}, {target}, false)"))
            .await?;
        replication.run_query(&format!("DROP_REPLICATION_SLOT {}", quote_ident(&staging_name))).await?;
        lsn
    };
    tracing::info!(event = "slot_created", slot = name, %lsn, "created the slot");
    Ok(lsn)
}

async fn count_free_slots(sql: &SqlConnection) -> Result<i64> {
    let query = "SELECT current_setting('max_replication_slots')::int - count(*) FROM pg_replication_slots";
    Ok(sql.query_typed_one(query, &[]).await?.get(0))
}
