//! The connections that the steps of a comparison share, and the pipeline's state as of the last catch-up.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;

use super::feed::TopicFeed;
use crate::client::follower::StateFollower;
use crate::client::pipeline::Pipeline;
use crate::compare::{ComparisonHost, KeyHash, is_lock_timeout};
use crate::error::{Error, ErrorCode, Result};
use crate::model::definition::TableDefinition;
use crate::model::lsn::Lsn;
use crate::model::row::TableName;
use crate::model::snapshot::Snapshot;
use crate::model::table_progress::TableProgress;
use crate::model::table_record::{TableRecord, TopicRecord};
use crate::postgres::SqlConnection;

const LOCK_RETRY_DELAY: Duration = Duration::from_millis(500);
/// A read is retried this many times in a row before the comparison starts again.
const MAX_LOCK_TIMEOUT_COUNT: u32 = 6;
/// Lock timeouts that are further apart than this are not in a row.
const LOCK_TIMEOUT_INTERVAL: Duration = Duration::from_secs(5);

pub struct VerifyContext {
    pub pipeline: Pipeline,
    pub runtime: Handle,
    pub sql: SqlConnection,
    pub follower: StateFollower,
}

impl VerifyContext {
    pub fn wait_until_caught_up(&mut self) -> Result<()> {
        self.runtime.block_on(self.follower.wait_until_caught_up_or_stopped(&self.sql))
    }

    pub fn get_publication_name(&self) -> &str {
        self.follower.state.checkpoint.as_ref().map_or("", |checkpoint| &checkpoint.publication)
    }
}

impl TopicFeed for VerifyContext {
    fn get_connection(&self) -> (&Handle, &SqlConnection) {
        (&self.runtime, &self.sql)
    }

    fn get_table_progress(&self, table: &TableName) -> TableProgress {
        self.follower.state.table_progress.get(table).cloned().unwrap_or_default()
    }

    fn wait_for_table(&mut self, record: &TableRecord) -> Result<Vec<TopicRecord>> {
        self.wait_until_caught_up()?;
        let is_unchanged = |current: &&TableRecord| {
            current.definition == record.definition
                && current.key_schema == record.key_schema
                && current.topics.starts_with(&record.topics)
                && !current.left_publication
        };
        let current = self.follower.state.tables.get(&record.definition.name).filter(is_unchanged);
        current.map(|current| current.topics.clone()).ok_or_else(|| {
            Error::without_mend(ErrorCode::VerifyInterrupted, "the table or its publication has changed")
        })
    }
}

/// Serves one attempt to compare a table. Any change of the table ends the attempt with a transient error.
pub struct VerifyHost<'a> {
    feed: &'a mut dyn TopicFeed,
    pub record: &'a TableRecord,
    lock_timeout_count: u32,
    last_timeout_time: Instant,
}

impl<'a> VerifyHost<'a> {
    pub fn new(feed: &'a mut dyn TopicFeed, record: &'a TableRecord) -> Self {
        Self { feed, record, lock_timeout_count: 0, last_timeout_time: Instant::now() }
    }

    /// See [`TopicFeed::can_wait`].
    pub fn can_wait(&self) -> bool {
        self.feed.can_wait()
    }
}

impl ComparisonHost for VerifyHost<'_> {
    /// Only the pipeline knows which transactions it has sent, so this lists all that are running.
    fn list_invisible_xids(&mut self) -> Result<Vec<u32>> {
        if !self.can_wait() {
            return Ok(Vec::new());
        }
        let query = "SELECT transactionid::text::oid FROM pg_locks WHERE locktype = 'transactionid' AND granted";
        let (runtime, sql) = self.feed.get_connection();
        let rows = runtime.block_on(sql.query_typed(query, &[]))?;
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }

    fn get_definition(&mut self, failure: Option<Error>) -> Result<Arc<TableDefinition>> {
        if let Some(error) = failure {
            let is_consecutive = self.last_timeout_time.elapsed() < LOCK_TIMEOUT_INTERVAL;
            self.lock_timeout_count = if is_consecutive { self.lock_timeout_count + 1 } else { 1 };
            if !self.can_wait() || !is_lock_timeout(&error) || self.lock_timeout_count > MAX_LOCK_TIMEOUT_COUNT {
                return Err(error);
            }
            std::thread::sleep(LOCK_RETRY_DELAY);
            self.last_timeout_time = Instant::now();
        }
        Ok(Arc::clone(&self.record.definition))
    }

    fn wait_for_stream(&mut self, _: &Snapshot, _: Lsn) -> Result<Vec<TopicRecord>> {
        self.feed.wait_for_table(self.record)
    }

    fn is_key_unsent(&mut self, key: KeyHash) -> Result<bool> {
        self.feed.is_key_unsent(key)
    }

    fn reserve_memory(&mut self) -> Result<()> {
        if self.can_wait() { Ok(()) } else { Err(build_wait_refused_error()) }
    }
}

pub fn build_wait_refused_error() -> Error {
    Error::without_mend(ErrorCode::VerifyInterrupted, "the table is large, or differs from its prefetched topics")
}

pub fn build_repair_error() -> Error {
    Error::without_mend(ErrorCode::VerifyInterrupted, "its topic was being repaired")
}
