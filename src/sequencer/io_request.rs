//! The I/O that the sequencer asks its caller to perform, and the results that have no other module.

use std::sync::Arc;

use crate::error::Error;
use crate::model::control_request::ControlRequest;
use crate::model::definition::TableDefinition;
use crate::model::lsn::Lsn;
use crate::model::snapshot::Snapshot;
use crate::model::table_read::RereadRequest;
use crate::model::topic_read::LookupRequest;
use crate::policy::ResolvedCatalog;

#[derive(Debug)]
pub enum StepError {
    /// The caller performs the I/O, supplies the result, and repeats the call.
    NeedsIo(IoRequest),
    Failed(Error),
}

#[derive(Debug)]
pub enum IoRequest {
    /// A catalog poll whose snapshot is newer than the last one's.
    PollCatalog,
    /// These topics cannot take their table's new key.
    DeleteTopics(Vec<String>),
    CreateTopics(Vec<TopicRequest>),
    AcquireEventTopics(Vec<EventTopicRequest>),
    /// Pairs of subject and schema.
    RegisterSchemas(Vec<(String, String)>),
    Reread(RereadRequest),
    /// All records written so far must be committed before the lookup.
    Lookup(Box<LookupRequest>),
    /// For the load of `definition`'s table.
    ExportSnapshot {
        definition: Arc<TableDefinition>,
        required_xids: Vec<u32>,
    },
}

#[derive(Clone, Debug)]
pub struct TopicRequest {
    pub definition: Arc<TableDefinition>,
    pub topic: String,
    /// Set for a tenant's topic, whose records have been assigned to partitions already.
    pub partition_count: Option<i32>,
}

/// For a topic that belongs to no table.
#[derive(Clone, Debug)]
pub struct EventTopicRequest {
    pub topic: String,
    /// The state lists it as the pipeline's.
    pub is_recorded: bool,
}

#[derive(Clone, Debug)]
pub struct ProvisionedTopic {
    pub partition_count: i32,
    pub has_records: bool,
}

/// The result of one poll of the server. Each field was read after those above it.
#[derive(Debug)]
pub struct PollResult {
    /// Each with its offset in the control topic.
    pub requests: Vec<(i64, ControlRequest)>,
    /// Set if the catalog has changed.
    pub catalog: Option<ResolvedCatalog>,
    /// Set if the catalog was polled.
    pub catalog_snapshot: Option<Snapshot>,
    /// Pairs of a table's OID and a transaction that is writing it. Set if the writers were polled.
    pub writers: Option<Vec<(u32, u32)>>,
    pub snapshot: Snapshot,
    pub insert_lsn: Lsn,
    pub flush_lsn: Lsn,
    /// In Unix microseconds.
    pub server_time: i64,
}

impl From<Error> for StepError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<IoRequest> for StepError {
    fn from(request: IoRequest) -> Self {
        Self::NeedsIo(request)
    }
}
