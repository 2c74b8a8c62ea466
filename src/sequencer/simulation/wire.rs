//! Encodes the model's WAL as the frames that pgoutput sends.

use std::collections::{BTreeMap, VecDeque};

use super::schema::{ColumnRole, SimulatedColumn, WITHHELD_MARKER};
use super::server::{PostgresModel, SimulatedChange, SimulatedRow, WalCommit, WalEntry, to_table_oid};

/// The only prefix in `outbox.prefixes`.
pub const OUTBOX_PREFIX: &str = "event";

pub fn get_type_oid(column: &SimulatedColumn) -> u32 {
    const TEXT_OID: u32 = 25;
    const INT8_OID: u32 = 20;
    if column.is_text() { TEXT_OID } else { INT8_OID }
}

/// One replication connection. A change's LSN is its version, by which the consumer identifies it.
#[derive(Default)]
pub struct WalSender {
    sent_lsn: u64,
    /// By table index and leaf OID: the schema revision of the last Relation, and its name if a rename resends it.
    sent_relations: BTreeMap<(usize, Option<u32>), (u32, Option<String>)>,
    frames: VecDeque<Vec<u8>>,
}

impl WalSender {
    pub fn new(start_lsn: u64) -> Self {
        Self { sent_lsn: start_lsn, ..Self::default() }
    }

    pub fn take_frame(&mut self, server: &PostgresModel) -> Option<Vec<u8>> {
        if self.frames.is_empty() && self.sent_lsn < server.flush_lsn {
            let unsent = server.wal.iter().find(|commit| commit.end_lsn > self.sent_lsn && !commit.entries.is_empty());
            if let Some(commit) = unsent.filter(|commit| commit.end_lsn <= server.flush_lsn) {
                self.push_commit(commit, server);
                self.sent_lsn = commit.end_lsn;
            } else {
                self.sent_lsn = server.flush_lsn;
                self.push_frame(&[b"k", &self.sent_lsn.to_be_bytes(), &[0; 9]]);
            }
        }
        self.frames.pop_front()
    }

    fn push_commit(&mut self, commit: &WalCommit, server: &PostgresModel) {
        let (commit_lsn, end_lsn) = ((commit.end_lsn - 1).to_be_bytes(), commit.end_lsn.to_be_bytes());
        if let Some(xid) = commit.xid {
            self.push_message(0, &[b"B", &commit_lsn, &[0; 8], &xid.to_be_bytes()]);
        }
        for entry in &commit.entries {
            match entry {
                WalEntry::Change(change) => self.push_change(change, server),
                &WalEntry::Message { version, has_listed_prefix } => {
                    let (prefix, content) = if has_listed_prefix {
                        (OUTBOX_PREFIX, &*version.to_string())
                    } else {
                        ("other", WITHHELD_MARKER)
                    };
                    let (flags, content) = ([u8::from(commit.xid.is_some())], encode_length_prefixed(content));
                    let lsn = if commit.xid.is_some() { (version + 1).to_be_bytes() } else { end_lsn };
                    self.push_message(0, &[b"M", &flags, &lsn, prefix.as_bytes(), b"\0", &content]);
                }
            }
        }
        if commit.xid.is_some() {
            self.push_message(0, &[b"C\0", &commit_lsn, &end_lsn, &[0; 8]]);
        }
    }

    fn push_change(&mut self, change: &SimulatedChange, server: &PostgresModel) {
        let &SimulatedChange { table_index, leaf_oid, ref schema, version, old_row, new_row } = change;
        let (options, table_oid) = (server.tables[table_index].options, to_table_oid(table_index));
        let is_tenant_in_identity =
            options.has_tenants || options.has_partition_column || schema.is_in_key(ColumnRole::Tenant);
        let is_in_identity = |column: &SimulatedColumn| {
            !schema.is_keyed()
                || column.role == ColumnRole::Id
                || (column.role == ColumnRole::Tenant && is_tenant_in_identity)
        };

        let leaf_oid = (options.is_partitioned && old_row.or(new_row).is_some()).then_some(leaf_oid);
        // Renaming a root does not invalidate its partitions' cache entries.
        let announcement = (schema.revision, (!options.is_partitioned).then(|| schema.name.table.clone()));
        if self.sent_relations.insert((table_index, leaf_oid), announcement.clone()) != Some(announcement) {
            let identity = if schema.is_keyed() { 'd' } else { 'f' };
            let mut body = format!("public\0{}\0{identity}\0", schema.name.table).into_bytes();
            body.push(schema.columns.len() as u8);
            for column in &schema.columns {
                body.push(u8::from(is_in_identity(column)));
                body.extend([column.name.as_bytes(), b"\0", &get_type_oid(column).to_be_bytes(), &[0xff; 4]].concat());
            }
            for oid in [table_oid].into_iter().chain(leaf_oid) {
                self.push_message(0, &[b"R", &oid.to_be_bytes(), &body]);
            }
        }

        let encode_old_tuple = |row: SimulatedRow| {
            let tag = if schema.is_keyed() { b'K' } else { b'O' };
            encode_tuple(tag, &schema.columns, |column| {
                encode_cell(column.format_value(&row).filter(|_| is_in_identity(column)))
            })
        };
        let encode_new_tuple = |row: SimulatedRow, has_all_values: bool| {
            encode_tuple(b'N', &schema.columns, |column| match column.is_unchanged_in(&row) && !has_all_values {
                true => b"u".into(),
                false => encode_cell(column.format_value(&row)),
            })
        };
        let oid = table_oid.to_be_bytes();
        match (old_row, new_row) {
            (None, None) => self.push_message(version, &[b"T\0\0\0\x01\0", &oid]),
            (Some(old), None) => self.push_message(version, &[b"D", &oid, &encode_old_tuple(old)]),
            // An update that moves a row into the filter has its unchanged values only under identity FULL.
            (None, Some(new)) => self.push_message(version, &[b"I", &oid, &encode_new_tuple(new, !schema.is_keyed())]),
            (Some(old), Some(new)) => {
                let has_same_identity = old.id == new.id && (old.tenant == new.tenant || !is_tenant_in_identity);
                let old_tuple = if schema.is_keyed() && has_same_identity { Vec::new() } else { encode_old_tuple(old) };
                self.push_message(version, &[b"U", &oid, &old_tuple, &encode_new_tuple(new, false)]);
            }
        }
    }

    fn push_message(&mut self, lsn: u64, parts: &[&[u8]]) {
        self.push_frame(&[b"w", &lsn.to_be_bytes(), &[0; 16], &parts.concat()]);
    }

    fn push_frame(&mut self, parts: &[&[u8]]) {
        let body = parts.concat();
        self.frames.push_back([&b"d"[..], &(body.len() as u32 + 4).to_be_bytes(), &body].concat());
    }
}

fn encode_tuple(tag: u8, columns: &[SimulatedColumn], encode_column: impl Fn(&SimulatedColumn) -> Vec<u8>) -> Vec<u8> {
    let mut tuple = vec![tag, 0, columns.len() as u8];
    columns.iter().for_each(|column| tuple.extend_from_slice(&encode_column(column)));
    tuple
}

fn encode_cell(text: Option<String>) -> Vec<u8> {
    text.map_or(b"n".into(), |text| [&b"t"[..], &encode_length_prefixed(&text)].concat())
}

fn encode_length_prefixed(text: &str) -> Vec<u8> {
    [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat()
}
