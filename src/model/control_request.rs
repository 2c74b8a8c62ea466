//! Requests from other commands to a pipeline, which are sent through its control topic.

use std::fmt;

use super::checkpoint::DatabaseIdentity;
use super::row::TableName;

/// A request that is not rejected completes like `Wait`: once every earlier commit is readable in Kafka.
#[derive(Clone, Debug, PartialEq)]
pub enum ControlRequest {
    Resync(ResyncRequest),
    Table(TableRequest),
    /// The slot was dropped deliberately, so the next process may create a new one.
    Teardown,
    /// `apply` has removed these rules deliberately.
    DropRules {
        rule_hashes: Vec<u64>,
    },
    /// A session has found the slot missing, so a later slot of that name is not the pipeline's.
    SlotMissing,
    /// `resync --outbox`: the operator has acknowledged that the outbox topic was deleted.
    AcceptOutboxLoss,
    Wait,
    /// A record that this release does not fully understand, with the reason.
    Unknown(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ResyncRequest {
    /// `None` means every table.
    pub table: Option<TableName>,
    pub is_purge: bool,
    /// Only a pipeline that reads this database applies the request.
    pub database: DatabaseIdentity,
    /// The slot with the pipeline's name is to be treated as its own, and so are the topics that its name wrote.
    pub is_adoption: bool,
}

/// A request that concerns exactly one table.
#[derive(Clone, Debug, PartialEq)]
pub struct TableRequest {
    pub table: TableName,
    pub action: TableAction,
    /// Only a pipeline that reads this database applies the request.
    pub database: DatabaseIdentity,
}

#[derive(Clone, Debug, PartialEq)]
pub enum TableAction {
    /// `verify --repair`: compare the table with its topics, and send only the differences.
    Repair,
    /// `resync --where`: send the published rows that match.
    ResyncRows(RowCondition),
    Pause {
        /// `--discard-changes` was given.
        may_discard_changes: bool,
    },
    Resume,
}

/// The unchecked SQL text of `resync --where`. It may quote row values, so it has no `Display`, and `Debug` omits it.
#[derive(Clone, PartialEq)]
pub struct RowCondition(pub String);

impl fmt::Debug for RowCondition {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("RowCondition(..)")
    }
}

impl ResyncRequest {
    pub fn new(table: Option<TableName>, purge: bool, database: DatabaseIdentity) -> Self {
        Self { table, is_purge: purge, database, is_adoption: false }
    }

    pub fn includes_table(&self, table: &TableName) -> bool {
        self.table.as_ref().is_none_or(|name| name == table)
    }
}

impl ControlRequest {
    pub fn from_table_action(table: TableName, action: TableAction, database: DatabaseIdentity) -> Self {
        Self::Table(TableRequest { table, action, database })
    }

    /// Returns the table that the request pauses, with true, or resumes, with false. A resync resumes the table that it
    /// names.
    pub fn get_pause_change(&self) -> Option<(&TableName, bool)> {
        match self {
            Self::Table(TableRequest { table, action: TableAction::Pause { .. }, .. }) => Some((table, true)),
            Self::Table(TableRequest { table, action: TableAction::Resume, .. })
            | Self::Resync(ResyncRequest { table: Some(table), .. }) => Some((table, false)),
            _ => None,
        }
    }

    pub fn as_resync(&self) -> Option<&ResyncRequest> {
        if let Self::Resync(resync) = self { Some(resync) } else { None }
    }

    pub fn is_adoption(&self) -> bool {
        matches!(self, Self::Resync(ResyncRequest { is_adoption: true, .. }))
    }

    /// Returns the reason if a pipeline that reads `database` must reject the request.
    pub fn find_rejection(&self, database: &DatabaseIdentity) -> Option<&str> {
        match self {
            Self::Unknown(reason) => Some(reason),
            Self::Resync(resync) if !resync.database.is_same_as(database) => Some("the resync is for another database"),
            Self::Table(request) if !request.database.is_same_as(database) => {
                Some("the request is for another database")
            }
            _ => None,
        }
    }
}

/// Those of `requests`, each with its offset, that a pipeline which reads `database` has yet to apply.
pub fn iter_unapplied_requests<'a>(
    requests: &'a [(i64, ControlRequest)],
    applied_offset: i64,
    database: &DatabaseIdentity,
) -> impl Iterator<Item = &'a (i64, ControlRequest)> {
    let is_accepted = |request: &ControlRequest| request.find_rejection(database).is_none();
    requests.iter().filter(move |(offset, request)| *offset >= applied_offset && is_accepted(request))
}
