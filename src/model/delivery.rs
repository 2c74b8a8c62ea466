//! The settings of a table that select its events and key its records, and so limit what its topic guarantees.

/// The default is a table that has its own compacted topic, and sends every change.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TableDelivery {
    /// Each skipped operation is also cleared in the definition's `operations`.
    pub skips_inserts: bool,
    pub skips_updates: bool,
    pub skips_deletes: bool,
    pub skips_truncates: bool,
    /// An update is skipped if its old row shows that no sent column has changed.
    pub skips_unchanged: bool,
    pub omits_tombstones: bool,
    /// A TRUNCATE is sent as one `t` event with a null key, and deletes no row.
    pub has_truncate_events: bool,
    pub is_sweep_disabled: bool,
    /// The indexes in the definition's columns of a record key that does not identify a row. Empty if records have the
    /// definition's `key`, which identifies rows for loads and rereads in either case.
    pub message_key: Vec<usize>,
    /// The indexes in the definition's columns of `partition_by`. Empty if the record's key selects the partition.
    pub partition_columns: Vec<usize>,
    /// The names and values of the string fields that routes add to each key.
    pub key_constants: Vec<(String, String)>,
    /// The topic has, or may have, records of another table.
    pub is_topic_shared: bool,
    /// An outbox router sends the table's rows, so it has no topic of its own.
    pub is_outbox: bool,
}

impl TableDelivery {
    /// Whether a key's latest record may belong to another row. No record of such a topic is ever removed or looked up.
    #[inline]
    pub fn is_append_only(&self) -> bool {
        self.is_topic_shared || self.is_outbox || !self.message_key.is_empty()
    }

    #[inline]
    pub fn has_partition_columns(&self) -> bool {
        !self.partition_columns.is_empty()
    }

    /// Whether a delete or a `t` event may be sent that is not a streamed DELETE or TRUNCATE.
    #[inline]
    pub fn allows_sweep(&self) -> bool {
        !(self.is_sweep_disabled || self.has_truncate_events || self.is_append_only())
    }

    /// Whether an insert, an update or a delete is sent that `earlier` skipped.
    pub fn sends_more_operations_than(&self, earlier: &Self) -> bool {
        (earlier.skips_inserts && !self.skips_inserts)
            || (earlier.skips_updates && !self.skips_updates)
            || (earlier.skips_deletes && !self.skips_deletes)
    }

    /// A compacted topic keeps one record of each key, and rejects the null key of a `t` event.
    pub fn allows_compaction(&self) -> bool {
        !(self.is_append_only() || self.has_truncate_events)
    }
}
