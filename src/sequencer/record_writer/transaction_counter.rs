//! Counts the events of the open source transaction, for its END record and for each event's `transaction` field.

use std::collections::HashMap;

use crate::model::checkpoint::TransactionCounts;
use crate::model::lsn::Lsn;
use crate::model::row::TableName;

#[derive(Default)]
pub struct TransactionCounter {
    /// The open transaction, or one that the last session committed a part of.
    counts: Option<TransactionCounts>,
    /// Indexes into its `event_counts`, by table.
    indexes: HashMap<String, usize>,
    total_count: u64,
    /// That of the open transaction.
    xid: Option<u32>,
    /// Reused for each table's name.
    name_buffer: String,
}

impl TransactionCounter {
    pub fn new(counts: Option<TransactionCounts>) -> Self {
        Self { counts, ..Self::default() }
    }

    /// False for an event that a load or a sweep writes within the transaction, and for a deferred change.
    #[inline]
    pub fn is_counting(&self, xid: Option<u32>) -> bool {
        self.xid.is_some() && self.xid == xid
    }

    /// Returns false if the transaction is resumed, so that its BEGIN record is in Kafka already.
    pub fn begin_transaction(&mut self, xid: u32, commit_lsn: Lsn) -> bool {
        let resumed = self.counts.take().filter(|counts| counts.commit_lsn == commit_lsn);
        let is_new = resumed.is_none();
        let counts = self.counts.insert(resumed.unwrap_or(TransactionCounts { commit_lsn, event_counts: Vec::new() }));
        self.indexes = counts.event_counts.iter().map(|(name, _)| name.clone()).zip(0..).collect();
        (self.total_count, self.xid) = (counts.event_counts.iter().map(|(_, count)| count).sum(), Some(xid));
        is_new
    }

    /// Returns the event's number in the transaction and among the events of `table`. None if no transaction is open.
    pub fn count_event(&mut self, table: &str) -> Option<(u64, u64)> {
        let event_counts = &mut self.counts.as_mut().filter(|_| self.xid.is_some())?.event_counts;
        let index = self.indexes.get(table).copied().unwrap_or_else(|| {
            self.indexes.insert(table.into(), event_counts.len());
            event_counts.push((table.into(), 0));
            event_counts.len() - 1
        });
        event_counts[index].1 += 1;
        self.total_count += 1;
        Some((self.total_count, event_counts[index].1))
    }

    pub fn count_table_event(&mut self, table: &TableName) -> Option<(u64, u64)> {
        let mut name = std::mem::take(&mut self.name_buffer);
        name.clear();
        name.extend([&table.schema, ".", &table.table]);
        let order = self.count_event(&name);
        self.name_buffer = name;
        order
    }

    /// None if no transaction is open.
    #[inline]
    pub fn end_transaction(&mut self) -> Option<Vec<(String, u64)>> {
        let counts = self.counts.take()?;
        self.xid.take().map(|_| counts.event_counts)
    }

    pub fn get_counts(&self) -> Option<&TransactionCounts> {
        self.counts.as_ref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resumed_transaction_continues_its_counts() {
        let mut counter = TransactionCounter::default();
        assert!(counter.begin_transaction(1, Lsn(7)));
        assert_eq!(["a", "b"].map(|table| counter.count_event(table)), [Some((1, 1)), Some((2, 1))]);

        let mut counter = TransactionCounter::new(counter.get_counts().cloned());
        assert_eq!(counter.count_event("a"), None);
        assert!(!counter.begin_transaction(1, Lsn(7)));
        assert_eq!(counter.count_event("a"), Some((3, 2)));
        assert_eq!(counter.end_transaction(), Some(vec![("a".into(), 2), ("b".into(), 1)]));
        assert!(counter.get_counts().is_none() && counter.begin_transaction(1, Lsn(9)));
    }
}
