//! Runs the steps of a cutover in order. Nothing persistent is created until the copy has passed every comparison.

use super::database::CutoverDatabase;
use super::{compare, drain, remap};
use crate::client::follower::StateFollower;
use crate::client::pipeline::Pipeline;
use crate::client::setup::find_server_errors;
use crate::client::state_access;
use crate::client::state_seeder::ExternalStateWriter;
use crate::error::{Error, ErrorCode, Result};
use crate::model::checkpoint::{Checkpoint, SlotClaim};
use crate::postgres::slot::{self, ReplicationSlot, SlotKind};

use crate::model::pipeline_state::PipelineState;

/// Returns the reasons why the copy cannot be used. If there are none, the pipeline has moved.
pub async fn run_cutover(old_pipeline: &Pipeline, new_pipeline: &Pipeline) -> Result<Vec<Error>> {
    let read_state = async || state_access::require_state_reader(old_pipeline).await?.build_state();
    let (old, copy, state) = tokio::try_join!(
        CutoverDatabase::open_connection(old_pipeline),
        CutoverDatabase::open_connection(new_pipeline),
        read_state()
    )?;
    if old.identity.system_identifier == copy.identity.system_identifier {
        let mend = "give --postgres the old database and --to its copy; a physical standby needs no cutover";
        return Err(Error::new(ErrorCode::ArgumentInvalid, "--postgres and --to connect to the same cluster", mend));
    }
    let checkpoint =
        state.checkpoint.as_ref().ok_or_else(|| state_access::build_pipeline_missing_error(old_pipeline))?;
    if !checkpoint.has_moved_from(&old.identity) || !checkpoint.database.is_same_as(&copy.identity) {
        state_access::find_database_mismatch(old_pipeline, &state, &old.identity).map_or(Ok(()), Err)?;
        if checkpoint.has_temporary_slot {
            return Err(Error::new(
                ErrorCode::ArgumentInvalid,
                format!("pipeline {} runs with --temporary, so it has no slot to move", old_pipeline.name),
                "start it on the copy; it loads at each start",
            ));
        }
        copy.find_leftover_slot(checkpoint).await?;
        let mut errors = find_server_errors(new_pipeline, &copy.sql, &checkpoint.publication).await?;
        if errors.is_empty() {
            errors = transfer_pipeline(&old, &copy).await?;
        }
        if !errors.is_empty() {
            return Ok(errors.into_iter().map(|error| error.with_context("the copy is not ready")).collect());
        }
    }
    let dropped = async { old.drop_claimed_slot(read_state().await?.checkpoint.as_ref()).await }.await;
    dropped.map_err(|error| error.with_mend("the pipeline has moved; repeat the cutover to drop its old slot"))?;
    Ok(Vec::new())
}

async fn transfer_pipeline(old: &CutoverDatabase<'_>, copy: &CutoverDatabase<'_>) -> Result<Vec<Error>> {
    tracing::info!(event = "cutover_catch_up", pipeline = old.pipeline.name, "waiting for the pipeline to catch up");
    StateFollower::from_existing_pipeline(old.pipeline).await?.wait_until_caught_up_or_stopped(&old.sql).await?;
    drain::acquire_leadership(old).await?;
    let (mut seeder, state) = ExternalStateWriter::acquire_epoch(old.pipeline).await?;
    state_access::find_database_mismatch(old.pipeline, &state, &old.identity).map_or(Ok(()), Err)?;
    let checkpoint =
        state.checkpoint.clone().ok_or_else(|| state_access::build_pipeline_missing_error(old.pipeline))?;
    drain::require_drained(old, &state, &checkpoint).await?;

    let mut new_state = remap::remap_state(&state, &old.sql, &copy.sql).await?;
    let old_tables = compare::PublishedTables::read_tables(old, &state, &checkpoint.publication).await?;
    let new_tables = compare::PublishedTables::read_tables(copy, &new_state, &checkpoint.publication).await?;
    let errors = compare::compare_definitions(&old_tables, &new_tables, &checkpoint.publication).await?;
    if !errors.is_empty() {
        return Ok(errors);
    }

    // The slot is temporary, so that an interruption during the long row comparison leaves no slot.
    let mut replication = copy.pipeline.connect_options.connect_replication().await?;
    let temporary_slot = format!("pgsluice_cutover_{}", replication.get_backend_pid());
    let (lsn, snapshot) = slot::create_slot(&temporary_slot, SlotKind::Exporting, &mut replication, &copy.sql).await?;
    let errors =
        compare::compare_rows(&old_tables, &new_tables, &snapshot.unwrap_or_default(), &mut replication).await?;
    drain::require_drained(old, &state, &checkpoint).await?;
    if !errors.is_empty() {
        return Ok(errors);
    }
    if copy.resolve_catalog(&new_state).await?.tables != new_tables.catalog.tables {
        let cause = "a table definition in the copy changed during the comparison";
        return Err(Error::new(ErrorCode::CutoverInterrupted, cause, "repeat the cutover"));
    }

    if let Some(leftover) = copy.find_leftover_slot(&checkpoint).await? {
        ReplicationSlot::drop_slot(&copy.sql, &leftover.name).await?;
    }
    // After a crash before the next commit, a repeated cutover recognizes the copy's slot by this claim.
    let slot_claim = Some(SlotClaim { database: copy.identity.clone(), lsn });
    let claiming_checkpoint = Some(Checkpoint { slot_claim, ..checkpoint.clone() });
    seeder
        .commit_state(PipelineState { checkpoint: claiming_checkpoint, ..PipelineState::default() }, Vec::new())
        .await?;
    copy.persist_slot(&temporary_slot).await?;
    let timeline = slot::identify_system(&mut replication).await?.0;
    remap::replace_definitions(&mut new_state, &new_tables.catalog);
    new_state.checkpoint = Some(remap::build_moved_checkpoint(checkpoint, &copy.identity, timeline, lsn));
    let committed = seeder.commit_state(new_state, Vec::new()).await;
    committed.map_err(|error| error.with_mend("repeat the cutover, which resumes from the stored state"))?;
    Ok(Vec::new())
}
