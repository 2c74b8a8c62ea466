//! A model of PostgreSQL: heaps of row versions, transactions with row locks, and a WAL.
//!
//! A commit is logged, flushed and made visible in separate steps, the last two in either order.

use std::collections::BTreeSet;
use std::rc::Rc;

use fastrand::Rng;

use super::schema::{ColumnRole, SimulatedKey, SimulatedSchema};
use crate::model::snapshot::Snapshot;

/// A row version, and its index in the table's heap.
type LocatedRow = (usize, SimulatedRow);

/// Row ids are below this. There are few, so that writers, chunks and sweeps conflict.
pub const ID_COUNT: u64 = 8;
const TENANT_COUNT: u64 = 3;
const GROUP_COUNT: u64 = 3;
/// The xid of rows that the stream never carried.
const FROZEN_XID: u32 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SimulatedRow {
    pub id: u64,
    /// Increases with each write in the database.
    pub version: u64,
    /// The column that the row filter tests.
    pub group: u64,
    /// An out-of-line value: the version that last set it.
    pub toast_version: u64,
    pub tenant: u64,
}

impl SimulatedRow {
    fn from_rng(id: u64, version: u64, rng: &mut Rng) -> Self {
        Self { id, version, group: rng.u64(..GROUP_COUNT), toast_version: version, tenant: rng.u64(..TENANT_COUNT) }
    }
}

#[derive(Clone, Copy, Default)]
pub struct SimulatedFilter {
    excluded_group: Option<u64>,
}

impl SimulatedFilter {
    pub fn includes_row(self, row: &SimulatedRow) -> bool {
        self.excluded_group != Some(row.group)
    }
}

struct HeapTuple {
    row: SimulatedRow,
    xmin: u32,
    xmax: Option<u32>,
}

/// What is fixed for a table during a run.
#[derive(Clone, Copy, Debug, Default)]
pub struct SimulatedTableOptions {
    pub is_partitioned: bool,
    /// It has `archive = true` and a `where`.
    pub is_archived: bool,
    /// Its config has no `archive`, so a dropped partition makes it stale. Only scenarios set this.
    pub is_archive_unset: bool,
    /// It has withheld and masked columns.
    pub has_rules: bool,
    /// It has one topic for each tenant.
    pub has_tenants: bool,
    /// While it has a key, the tenant column selects the partition.
    pub has_partition_column: bool,
    /// Its `topic` does not contain the table's name, so a rename keeps the topics.
    pub has_fixed_topic: bool,
}

pub struct SimulatedTable {
    pub options: SimulatedTableOptions,
    pub schema: Rc<SimulatedSchema>,
    /// The OID of the relation that stores its rows. A partitioned table may have none.
    pub leaf_oid: Option<u32>,
    pub filter: SimulatedFilter,
    pub membership_stamp: i64,
    pub attributes_stamp: i64,
    pub filenode: u32,
    /// It has had DDL after which the sequencer may replace streamed changes with a repair.
    pub may_skip_changes: bool,
    /// Indexed by TID.
    heap: Vec<HeapTuple>,
    /// For each id, the last time at which the expected content of the topic changed.
    modified_times: [u64; ID_COUNT as usize],
}

/// A change as it is published, under the row filter at the time of the write. With neither row it is a TRUNCATE.
#[derive(Clone)]
pub struct SimulatedChange {
    pub table_index: usize,
    pub leaf_oid: u32,
    pub schema: Rc<SimulatedSchema>,
    pub version: u64,
    pub old_row: Option<SimulatedRow>,
    pub new_row: Option<SimulatedRow>,
}

#[derive(Clone)]
pub enum WalEntry {
    Change(SimulatedChange),
    /// A call of `pg_logical_emit_message`, with a prefix that the config lists or not.
    Message {
        version: u64,
        has_listed_prefix: bool,
    },
}

#[derive(Default)]
struct OpenTransaction {
    xid: u32,
    entries: Vec<WalEntry>,
    /// Table indexes with row ids.
    row_locks: BTreeSet<(usize, u64)>,
    truncated_tables: Vec<usize>,
    is_commit_logged: bool,
}

/// A commit record, which is one unit of WAL long.
pub struct WalCommit {
    /// None for a non-transactional message.
    pub xid: Option<u32>,
    pub end_lsn: u64,
    pub entries: Vec<WalEntry>,
}

#[derive(Clone)]
pub struct SimulatedSnapshot {
    next_xid: u32,
    running_xids: Vec<u32>,
}

impl SimulatedSnapshot {
    pub fn to_snapshot(&self) -> Snapshot {
        let running_xids: Vec<_> = self.running_xids.iter().map(u32::to_string).collect();
        format!("0:{}:{}", self.next_xid, running_xids.join(",")).parse().unwrap()
    }

    pub fn is_visible(&self, xid: u32) -> bool {
        xid < self.next_xid && !self.running_xids.contains(&xid)
    }
}

#[derive(Default)]
pub struct PostgresModel {
    pub major_version: u32,
    pub tables: Vec<SimulatedTable>,
    pub wal: Vec<WalCommit>,
    pub insert_lsn: u64,
    pub flush_lsn: u64,
    /// Counts simulation steps.
    pub time: u64,
    last_commit_time: u64,
    transactions: Vec<OpenTransaction>,
    /// Indexed by xid.
    aborted_flags: Vec<bool>,
    /// Indexed by version.
    writer_xids: Vec<u32>,
}

impl PostgresModel {
    pub fn new(major_version: u32) -> Self {
        Self { major_version, aborted_flags: vec![false], insert_lsn: 1, flush_lsn: 1, ..Self::default() }
    }

    pub fn create_table(&mut self, key: SimulatedKey, options: SimulatedTableOptions, rng: &mut Rng) {
        let table_index = self.tables.len();
        let mut schema = SimulatedSchema::new(table_index, key);
        if options.has_rules {
            for (name, role) in
                [("secret", ColumnRole::Withheld), ("note", ColumnRole::Public), ("card", ColumnRole::Masked)]
            {
                schema.add_column(name, role, 0, false);
            }
        }
        self.tables.push(SimulatedTable {
            options,
            schema: Rc::new(schema),
            leaf_oid: Some(to_table_oid(table_index)),
            filter: SimulatedFilter::default(),
            membership_stamp: 0,
            attributes_stamp: 0,
            filenode: 0,
            may_skip_changes: false,
            heap: Vec::new(),
            modified_times: Default::default(),
        });
        self.rewrite_table(table_index, rng);
    }

    pub fn take_snapshot(&self) -> SimulatedSnapshot {
        let running_xids = self.transactions.iter().map(|transaction| transaction.xid).collect();
        SimulatedSnapshot { next_xid: self.get_next_xid(), running_xids }
    }

    /// It also sees the commits that are logged and not visible yet.
    pub fn take_wal_snapshot(&self) -> SimulatedSnapshot {
        let open_transactions = self.transactions.iter().filter(|transaction| !transaction.is_commit_logged);
        let running_xids = open_transactions.map(|transaction| transaction.xid).collect();
        SimulatedSnapshot { next_xid: self.get_next_xid(), running_xids }
    }

    /// Each row with its TID.
    fn list_visible_rows(&self, table_index: usize, snapshot: &SimulatedSnapshot) -> Vec<(usize, SimulatedRow)> {
        let is_committed = |xid: u32| snapshot.is_visible(xid) && !self.aborted_flags[xid as usize];
        let tuples = self.tables[table_index].heap.iter().enumerate();
        let visible = tuples.filter(|(_, tuple)| is_committed(tuple.xmin) && !tuple.xmax.is_some_and(is_committed));
        visible.map(|(tid, tuple)| (tid, tuple.row)).collect()
    }

    /// Each visible row that passes the row filter, with its TID.
    pub fn list_published_rows(&self, table_index: usize, snapshot: &SimulatedSnapshot) -> Vec<(usize, SimulatedRow)> {
        let mut rows = self.list_visible_rows(table_index, snapshot);
        rows.retain(|(_, row)| self.tables[table_index].filter.includes_row(row));
        rows
    }

    pub fn get_end_tid(&self, table_index: usize) -> u64 {
        self.tables[table_index].heap.len() as u64
    }

    /// Table OIDs with the xids that write them.
    pub fn list_writers(&self) -> Vec<(u32, u32)> {
        let locks = self.transactions.iter().flat_map(|transaction| {
            transaction.row_locks.iter().map(|&(table_index, _)| (to_table_oid(table_index), transaction.xid))
        });
        locks.collect()
    }

    /// An uncommitted TRUNCATE blocks the table's readers.
    pub fn count_open_truncates(&self, table_index: usize) -> u32 {
        let truncated_tables = self.transactions.iter().flat_map(|transaction| &transaction.truncated_tables);
        truncated_tables.filter(|&&index| index == table_index).count() as u32
    }

    /// In commit order.
    pub fn iter_committed_entries(&self) -> impl Iterator<Item = &WalEntry> {
        self.wal.iter().flat_map(|commit| &commit.entries)
    }

    pub fn iter_committed_changes(&self) -> impl Iterator<Item = &SimulatedChange> {
        self.iter_committed_entries().filter_map(|entry| match entry {
            WalEntry::Change(change) => Some(change),
            WalEntry::Message { .. } => None,
        })
    }

    /// Whether no crash can roll back `version`.
    pub fn is_durable(&self, version: u64) -> bool {
        let xid = self.writer_xids[version as usize];
        xid == FROZEN_XID || self.wal.iter().any(|commit| commit.xid == Some(xid) && commit.end_lsn <= self.flush_lsn)
    }

    pub fn is_row_stable_since(&self, table_index: usize, id: u64, time: u64) -> bool {
        self.tables[table_index].modified_times[id as usize] < time
            && self.iter_lock_holders(table_index, id).next().is_none()
    }

    pub fn is_idle_since(&self, time: u64) -> bool {
        let mut modified_times = self.tables.iter().flat_map(|table| table.modified_times);
        self.transactions.is_empty() && self.last_commit_time < time && modified_times.all(|modified| modified < time)
    }

    /// Exempts the table from the comparison for every earlier `wait` request.
    pub fn mark_table_modified(&mut self, table_index: usize) {
        self.tables[table_index].modified_times.fill(self.time);
    }

    /// Inserts, updates or deletes one row, unless that would wait for a lock.
    pub fn write_row(&mut self, table_index: usize, rng: &mut Rng) {
        let id = rng.u64(..ID_COUNT);
        let new_id = if rng.u8(..5) == 0 { rng.u64(..ID_COUNT) } else { id };
        let Some((xid, change, rows)) = self.start_statement(table_index, &[id, new_id], rng) else { return };
        let find_row = |id| rows.iter().copied().find(|(_, row)| row.id == id);
        let random_row = SimulatedRow::from_rng(id, change.version, rng);
        let new_row = match find_row(id) {
            None => Some(random_row),
            Some(_) if rng.u8(..4) == 0 => None,
            Some((_, old_row)) => Some(SimulatedRow {
                id: if find_row(new_id).is_none() { new_id } else { id },
                toast_version: if rng.bool() { old_row.toast_version } else { change.version },
                tenant: if rng.u8(..4) > 0 { old_row.tenant } else { random_row.tenant },
                ..random_row
            }),
        };
        let table = &mut self.tables[table_index];
        find_row(id).inspect(|&(tid, _)| table.heap[tid].xmax = Some(xid));
        table.heap.extend(new_row.map(|row| HeapTuple { row, xmin: xid, xmax: None }));
        let [old_row, new_row] =
            [find_row(id).map(|(_, row)| row), new_row].map(|row| row.filter(|row| table.filter.includes_row(row)));
        if old_row.or(new_row).is_some() {
            self.get_transaction(xid).entries.push(WalEntry::Change(SimulatedChange { old_row, new_row, ..change }));
        }
    }

    pub fn truncate_table(&mut self, table_index: usize, rng: &mut Rng) {
        let Some((xid, change, rows)) = self.start_statement(table_index, &Vec::from_iter(0..ID_COUNT), rng) else {
            return;
        };
        let table = &mut self.tables[table_index];
        rows.iter().for_each(|&(tid, _)| table.heap[tid].xmax = Some(xid));
        table.filenode += 1;
        let transaction = self.get_transaction(xid);
        transaction.truncated_tables.push(table_index);
        transaction.entries.push(WalEntry::Change(change));
    }

    /// Locks `ids`, and returns the xid, a change without rows, and the rows that the statement sees.
    fn start_statement(
        &mut self,
        table_index: usize,
        ids: &[u64],
        rng: &mut Rng,
    ) -> Option<(u32, SimulatedChange, Vec<LocatedRow>)> {
        let (leaf_oid, xid) = (self.tables[table_index].leaf_oid?, self.choose_xid(rng));
        if ids.iter().any(|&id| self.iter_lock_holders(table_index, id).any(|holder| holder != xid)) {
            return None;
        }
        self.get_transaction(xid).row_locks.extend(ids.iter().map(|&id| (table_index, id)));
        self.insert_lsn += 1;
        let mut snapshot = self.take_snapshot();
        snapshot.running_xids.retain(|&other| other != xid);
        let (schema, version) = (Rc::clone(&self.tables[table_index].schema), self.allocate_version(xid));
        let change = SimulatedChange { table_index, leaf_oid, schema, version, old_row: None, new_row: None };
        Some((xid, change, self.list_visible_rows(table_index, &snapshot)))
    }

    /// pgoutput sends messages from PostgreSQL 14.
    pub fn emit_message(&mut self, rng: &mut Rng) {
        if self.major_version < 14 {
            return;
        }
        let xid = (rng.u8(..4) > 0).then(|| self.choose_xid(rng));
        let version = self.allocate_version(xid.unwrap_or(FROZEN_XID));
        let message = WalEntry::Message { version, has_listed_prefix: rng.u8(..4) > 0 };
        match xid {
            Some(xid) => self.get_transaction(xid).entries.push(message),
            None => self.log_commit(None, vec![message]),
        }
    }

    /// An open transaction or a new one.
    fn choose_xid(&self, rng: &mut Rng) -> u32 {
        let index = self.choose_transaction(false, rng).filter(|_| rng.u8(..3) > 0);
        index.map_or(self.get_next_xid(), |index| self.transactions[index].xid)
    }

    /// Begins the transaction if `xid` is the next one.
    fn get_transaction(&mut self, xid: u32) -> &mut OpenTransaction {
        if xid == self.get_next_xid() {
            self.aborted_flags.push(false);
            self.transactions.push(OpenTransaction { xid, ..OpenTransaction::default() });
        }
        self.transactions.iter_mut().find(|transaction| transaction.xid == xid).unwrap()
    }

    fn get_next_xid(&self) -> u32 {
        self.aborted_flags.len() as u32
    }

    /// Logs the commit of one transaction, or occasionally aborts it.
    pub fn end_transaction(&mut self, rng: &mut Rng) {
        let Some(index) = self.choose_transaction(false, rng) else { return };
        let transaction = &mut self.transactions[index];
        if rng.u8(..10) == 0 {
            self.aborted_flags[transaction.xid as usize] = true;
            return self.release_locks(index);
        }
        transaction.is_commit_logged = true;
        let (xid, entries) = (transaction.xid, std::mem::take(&mut transaction.entries));
        self.log_commit(Some(xid), entries);
    }

    /// Logs and flushes a transaction that every snapshot sees. It does not change the heap.
    pub fn log_frozen_transaction(&mut self, entries: Vec<WalEntry>) {
        self.log_commit(Some(FROZEN_XID), entries);
        self.flush_wal();
    }

    fn log_commit(&mut self, xid: Option<u32>, entries: Vec<WalEntry>) {
        (self.insert_lsn, self.last_commit_time) = (self.insert_lsn + 1, self.time);
        self.wal.push(WalCommit { xid, end_lsn: self.insert_lsn, entries });
    }

    pub fn end_all_transactions(&mut self, rng: &mut Rng) {
        while !self.transactions.is_empty() {
            self.end_transaction(rng);
            self.make_commit_visible(rng);
        }
    }

    pub fn make_commit_visible(&mut self, rng: &mut Rng) {
        self.choose_transaction(true, rng).inspect(|&index| self.release_locks(index));
    }

    pub fn flush_wal(&mut self) {
        self.flush_lsn = self.insert_lsn;
    }

    pub fn crash_and_recover(&mut self) {
        let lost_xids =
            self.wal.extract_if(.., |commit| commit.end_lsn > self.flush_lsn).filter_map(|commit| commit.xid);
        let uncommitted = self.transactions.drain(..).filter(|transaction| !transaction.is_commit_logged);
        for xid in lost_xids.chain(uncommitted.map(|transaction| transaction.xid)) {
            self.aborted_flags[xid as usize] = true;
        }
        self.insert_lsn = self.flush_lsn;
        (0..self.tables.len()).for_each(|table_index| self.mark_table_modified(table_index));
    }

    /// ALTER PUBLICATION does not wait for the table's writers.
    pub fn change_filter(&mut self, table_index: usize, rng: &mut Rng) {
        let table = &mut self.tables[table_index];
        table.filter.excluded_group = Some(rng.u64(..=GROUP_COUNT)).filter(|&group| group < GROUP_COUNT);
        table.membership_stamp += 1;
        self.mark_table_modified(table_index);
        self.log_ddl();
    }

    pub fn alter_column(&mut self, table_index: usize, rng: &mut Rng) {
        let (has_rules, next_version) = (self.tables[table_index].options.has_rules, self.writer_xids.len() as u64);
        let roles = [ColumnRole::Public, ColumnRole::Masked, ColumnRole::Withheld];
        let roles = if has_rules { &roles } else { &roles[..1] };
        self.alter_table(table_index, |table| {
            let (schema, is_id_renamed) = (Rc::make_mut(&mut table.schema), rng.u8(..8) == 0);
            if is_id_renamed {
                schema.rename_id_column()
            } else {
                schema.alter_text_column(roles, next_version, rng)
            }
            table.attributes_stamp += 1;
            table.may_skip_changes |= has_rules || is_id_renamed;
        });
    }

    /// The checks of an archived table assume one set of topics and keys.
    pub fn rename_table(&mut self, table_index: usize, _: &mut Rng) {
        if !self.tables[table_index].options.is_archived {
            self.alter_table(table_index, |table| {
                Rc::make_mut(&mut table.schema).rename_table();
                table.may_skip_changes = true;
            });
        }
    }

    /// An archived table is exempt, as in [`Self::rename_table`].
    pub fn change_key(&mut self, table_index: usize, rng: &mut Rng) {
        if !self.tables[table_index].options.is_archived {
            self.alter_table(table_index, |table| {
                Rc::make_mut(&mut table.schema).change_key(rng);
                table.may_skip_changes = true;
            });
        }
    }

    /// Alternates DDL and committed writes with no catalog poll between them, so that only the stream shows each state.
    pub fn run_migration(&mut self, table_index: usize, rng: &mut Rng) {
        let ddl_statements = [Self::alter_column, Self::rename_table, Self::change_key];
        let apply_ddl = ddl_statements[rng.usize(..5).saturating_sub(2)];
        for _ in 0..rng.usize(1..5) {
            self.end_all_transactions(rng);
            apply_ddl(self, table_index, rng);
            (0..rng.usize(..4)).for_each(|_| self.write_row(table_index, rng));
        }
    }

    /// Does nothing if ALTER TABLE would wait for a writer.
    fn alter_table(&mut self, table_index: usize, apply_ddl: impl FnOnce(&mut SimulatedTable)) {
        if !self.has_writers(table_index) {
            apply_ddl(&mut self.tables[table_index]);
            self.mark_table_modified(table_index);
            self.log_ddl();
        }
    }

    pub fn vacuum_table(&mut self, table_index: usize, rng: &mut Rng) {
        if !self.has_writers(table_index) {
            let rows = self.list_visible_rows(table_index, &self.take_snapshot());
            self.replace_heap(table_index, rows.into_iter().map(|(_, row)| row).collect(), rng);
            // A partition's new filenode is indistinguishable from a TRUNCATE, so its table is loaded again.
            if self.tables[table_index].options.is_partitioned {
                self.mark_table_modified(table_index);
            }
        }
    }

    /// Replaces the rows without an event: an ALTER TABLE that rewrites, or a partition that is attached or detached.
    pub fn rewrite_table(&mut self, table_index: usize, rng: &mut Rng) {
        if self.has_writers(table_index) {
            return;
        }
        let table = &mut self.tables[table_index];
        table.attributes_stamp += 1;
        if table.options.is_partitioned {
            table.leaf_oid = rng.bool().then_some(to_table_oid(table_index) + table.attributes_stamp as u32);
        }
        let id_count = if table.leaf_oid.is_some() { ID_COUNT } else { 0 };
        let version = self.allocate_version(FROZEN_XID);
        let mut rows = Vec::new();
        for id in 0..id_count {
            if rng.u8(..4) > 0 {
                rows.push(SimulatedRow::from_rng(id, version, rng));
            }
        }
        self.replace_heap(table_index, rows, rng);
        self.mark_table_modified(table_index);
    }

    fn replace_heap(&mut self, table_index: usize, mut rows: Vec<SimulatedRow>, rng: &mut Rng) {
        rng.shuffle(&mut rows);
        let table = &mut self.tables[table_index];
        table.heap = rows.into_iter().map(|row| HeapTuple { row, xmin: FROZEN_XID, xmax: None }).collect();
        table.filenode += 1;
        self.log_ddl();
    }

    fn log_ddl(&mut self) {
        self.insert_lsn += 1;
        self.flush_wal();
    }

    fn allocate_version(&mut self, xid: u32) -> u64 {
        self.writer_xids.push(xid);
        self.writer_xids.len() as u64 - 1
    }

    fn has_writers(&self, table_index: usize) -> bool {
        (0..ID_COUNT).any(|id| self.iter_lock_holders(table_index, id).next().is_some())
    }

    fn iter_lock_holders(&self, table_index: usize, id: u64) -> impl Iterator<Item = u32> {
        let holders = self.transactions.iter().filter(move |holder| holder.row_locks.contains(&(table_index, id)));
        holders.map(|holder| holder.xid)
    }

    /// Returns an index into `transactions`.
    fn choose_transaction(&self, is_commit_logged: bool, rng: &mut Rng) -> Option<usize> {
        let indexes = 0..self.transactions.len();
        rng.choice(Vec::from_iter(
            indexes.filter(|&index| self.transactions[index].is_commit_logged == is_commit_logged),
        ))
    }

    fn release_locks(&mut self, transaction_index: usize) {
        for (table_index, id) in self.transactions.remove(transaction_index).row_locks {
            self.tables[table_index].modified_times[id as usize] = self.time;
        }
    }
}

pub fn to_table_oid(table_index: usize) -> u32 {
    (table_index as u32 + 1) * 1000
}

pub fn to_table_index(oid: u32) -> usize {
    oid as usize / 1000 - 1
}
