//! Finds the tables that a comparison of only the stored ones would overlook.

use std::collections::BTreeSet;

use super::context::VerifyContext;
use crate::client::catalog_reader::read_resolved_catalog;
use crate::error::{Error, ErrorCode, Result};
use crate::model::row::TableName;
use crate::postgres::RESYNC_MEND;

pub struct TableCoverage {
    /// Published, but not sent until the config names them.
    pub held_tables: Vec<TableName>,
    /// One for each table that should be streamed and is not.
    pub errors: Vec<Error>,
}

pub fn check_coverage(context: &mut VerifyContext, table: Option<&TableName>) -> Result<TableCoverage> {
    let mut unrecorded_tables = list_unrecorded_tables(context)?;
    // A table may have been created or dropped since the pipeline last caught up.
    if !unrecorded_tables.is_empty() {
        context.wait_until_caught_up()?;
        unrecorded_tables = &unrecorded_tables & &list_unrecorded_tables(context)?;
    }
    let state = &context.follower.state;
    let is_selected = |name: &&TableName| table.is_none_or(|table| table == *name);
    let mut errors = state.list_delivery_errors();
    errors.retain(|error| table.is_none_or(|table| error.table.as_deref() == Some(&table.to_string())));
    errors.extend(unrecorded_tables.iter().filter(is_selected).map(|name| {
        let cause = format!("{name} is published, but the pipeline's state has no record of it");
        let mend = format!("restart the pipeline; if it blocks, {RESYNC_MEND}");
        Error::new(ErrorCode::TableUnrecorded, cause, mend).with_table(name)
    }));
    if table.is_none() && errors.is_empty() && state.tables.values().all(|record| record.left_publication) {
        let mend = "add tables to the publication, and name them in the config if it has rules";
        errors.push(Error::new(ErrorCode::NoTablesStreamed, "the pipeline streams no table", mend));
    }
    Ok(TableCoverage { held_tables: state.held_tables.iter().filter(is_selected).cloned().collect(), errors })
}

fn list_unrecorded_tables(context: &VerifyContext) -> Result<BTreeSet<TableName>> {
    let (state, config) = (&context.follower.state, context.pipeline.config.clone());
    let publication = context.get_publication_name();
    let catalog = context.runtime.block_on(read_resolved_catalog(&context.sql, publication, config, state))?;
    let is_recorded = |name: &TableName| {
        state.tables.get(name).is_some_and(|record| !record.left_publication)
            || state.table_progress.get(name).is_some_and(|progress| progress.is_undelivered())
            || state.held_tables.binary_search(name).is_ok()
    };
    Ok(catalog.tables.into_keys().chain(catalog.held_tables).filter(|name| !is_recorded(name)).collect())
}
