//! Checks the condition of a `resync --where` before its first read, and again for each new definition of its table.
//!
//! Anyone who can write to the control topic can send a condition, and the rules may have changed since the command
//! checked it. A read validates its definition in turn, so the condition sees only the columns that it was checked for.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::OnceCell;

use crate::client::row_condition::check_row_condition;
use crate::error::{Error, ErrorCode, Result};
use crate::model::control_request::RowCondition;
use crate::model::definition::TableDefinition;
use crate::model::row_resync::build_cancellation_error;
use crate::model::table_read::{ChunkMethod, ChunkRequest};
use crate::postgres::SqlConnection;
use crate::sequencer::Sequencer;

/// Shared by the reads of one resync under one definition.
pub(super) struct ReadCondition {
    request_offset: i64,
    definition: Arc<TableDefinition>,
    condition: RowCondition,
    checked_expression: OnceCell<String>,
}

impl ReadCondition {
    pub async fn get_checked_expression(&self, sql: &SqlConnection) -> Result<&str> {
        let check_condition = || check_row_condition(sql, &self.definition, &self.condition);
        Ok(self.checked_expression.get_or_try_init(check_condition).await?)
    }
}

#[derive(Default)]
pub(super) struct ReadConditions {
    /// The latest one of each table, by OID.
    conditions: HashMap<u32, Arc<ReadCondition>>,
    failures: Vec<(Arc<ReadCondition>, Error)>,
}

impl ReadConditions {
    /// None unless `request`, which must be outstanding, is for a `resync --where`.
    pub fn find_condition(&mut self, sequencer: &Sequencer, request: &ChunkRequest) -> Option<Arc<ReadCondition>> {
        let ChunkRequest { definition, method: ChunkMethod::VisibleVersions, .. } = request else { return None };
        let (request_offset, condition) = sequencer.get_row_condition(&definition.name)?;
        let is_current = |cached: &Arc<ReadCondition>| {
            cached.request_offset == request_offset && Arc::ptr_eq(&cached.definition, definition)
        };
        if !self.conditions.get(&definition.oid).is_some_and(is_current) {
            let (definition, condition) = (Arc::clone(definition), condition.clone());
            let current = ReadCondition { request_offset, definition, condition, checked_expression: OnceCell::new() };
            self.conditions.insert(current.definition.oid, Arc::new(current));
        }
        self.conditions.get(&definition.oid).cloned()
    }

    /// `error` would otherwise block the pipeline. It cancels only the resync.
    pub fn record_failure(&mut self, condition: Arc<ReadCondition>, error: &Error) {
        // The server's message may quote the condition.
        let has_server_message = error.sqlstate.is_some() && error.code != ErrorCode::ConditionInvalid;
        let reason =
            if has_server_message { "PostgreSQL failed to read the table with its condition" } else { &error.cause };
        let cancellation = build_cancellation_error(&condition.definition.name, reason);
        self.failures.push((condition, Error { sqlstate: error.sqlstate, ..cancellation }));
    }

    pub fn cancel_failed_resyncs(&mut self, sequencer: &mut Sequencer) {
        for (condition, error) in self.failures.drain(..) {
            sequencer.cancel_row_resync(&condition.definition.name, condition.request_offset, error);
        }
    }
}
