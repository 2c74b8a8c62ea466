//! Parses pgoutput's messages (protocol 1, text values). No I/O, and no allocation for a row.

use std::fmt;

use super::byte_reader::{ByteReader, build_malformed_error};
use crate::error::Result;
use crate::model::lsn::Lsn;
use crate::model::relation::{Relation, RelationColumn};
use crate::model::row::{Cell, TableName};

#[derive(Debug, PartialEq)]
pub enum PgoutputMessage<'a> {
    /// `commit_time` is in Unix microseconds.
    Begin {
        commit_lsn: Lsn,
        commit_time: i64,
        xid: u32,
    },
    /// A stream that starts at `end_lsn` resumes with the next transaction.
    Commit {
        end_lsn: Lsn,
    },
    /// With the transaction's commit LSN on that origin.
    Origin(&'a str, Lsn),
    Relation(Relation),
    Change(RowChange<'a>),
    Truncate(Vec<u32>),
    LogicalMessage(LogicalMessage<'a>),
    /// Describes a custom type. Its fields are not parsed, as types are read from the catalog.
    Type,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChangeKind {
    Insert,
    Update,
    Delete,
}

/// Which columns of the old row a change carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OldTupleKind {
    None,
    /// The replica identity's columns. The others are null regardless of their values.
    Key,
    Full,
}

/// Its tuples are parsed on demand, so that skipping a change costs nothing.
#[derive(Clone, Copy, PartialEq)]
pub struct RowChange<'a> {
    pub relation_oid: u32,
    pub kind: ChangeKind,
    tuples: &'a [u8],
}

impl<'a> RowChange<'a> {
    /// Replaces the contents of `old_cells` and `new_cells`. If the change lacks a tuple, that vector is left empty.
    pub fn parse_tuples(&self, old_cells: &mut Vec<Cell<'a>>, new_cells: &mut Vec<Cell<'a>>) -> Result<OldTupleKind> {
        old_cells.clear();
        new_cells.clear();
        self.read_tuples(old_cells, new_cells).ok_or_else(|| build_malformed_error("row change"))
    }

    fn read_tuples(&self, old_cells: &mut Vec<Cell<'a>>, new_cells: &mut Vec<Cell<'a>>) -> Option<OldTupleKind> {
        let mut reader = ByteReader(self.tuples);
        let old_kind = match (self.tuples.first()?, self.kind) {
            (b'N', ChangeKind::Insert | ChangeKind::Update) => OldTupleKind::None,
            (b'K', ChangeKind::Update | ChangeKind::Delete) => OldTupleKind::Key,
            (b'O', ChangeKind::Update | ChangeKind::Delete) => OldTupleKind::Full,
            _ => return None,
        };
        if old_kind != OldTupleKind::None {
            reader.read_u8()?;
            read_tuple(&mut reader, old_cells)?;
        }
        if self.kind != ChangeKind::Delete {
            reader.read_u8().filter(|&tag| tag == b'N')?;
            read_tuple(&mut reader, new_cells)?;
        }
        reader.0.is_empty().then_some(old_kind)
    }
}

/// Omits the values, so that no log line can contain them.
impl fmt::Debug for RowChange<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Change").field("relation", &self.relation_oid).field("kind", &self.kind).finish_non_exhaustive()
    }
}

/// From `pg_logical_emit_message`. A transactional one comes inside its transaction, and any other between two.
#[derive(PartialEq)]
pub struct LogicalMessage<'a> {
    pub lsn: Lsn,
    pub prefix: &'a [u8],
    pub content: &'a [u8],
}

/// Omits the prefix and the content, so that no log line can contain them.
impl fmt::Debug for LogicalMessage<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Emitted").field("lsn", &self.lsn).finish_non_exhaustive()
    }
}

pub fn parse_message(payload: &[u8]) -> Result<PgoutputMessage<'_>> {
    read_message(ByteReader(payload)).ok_or_else(|| build_malformed_error("pgoutput message"))
}

fn read_message(mut reader: ByteReader<'_>) -> Option<PgoutputMessage<'_>> {
    Some(match reader.read_u8()? {
        b'I' => read_change(reader, ChangeKind::Insert)?,
        b'U' => read_change(reader, ChangeKind::Update)?,
        b'D' => read_change(reader, ChangeKind::Delete)?,
        b'B' => PgoutputMessage::Begin {
            commit_lsn: reader.read_lsn()?,
            commit_time: reader.read_unix_micros()?,
            xid: reader.read_u32()?,
        },
        b'C' => {
            let (_flags, _commit_lsn) = (reader.read_u8()?, reader.read_lsn()?);
            PgoutputMessage::Commit { end_lsn: reader.read_lsn()? }
        }
        b'O' => {
            let lsn_at_origin = reader.read_lsn()?;
            PgoutputMessage::Origin(reader.read_str()?, lsn_at_origin)
        }
        b'R' => PgoutputMessage::Relation(read_relation(reader)?),
        b'T' => {
            let (count, _options) = (reader.read_u32()?, reader.read_u8()?);
            PgoutputMessage::Truncate((0..count).map(|_| reader.read_u32()).collect::<Option<_>>()?)
        }
        b'M' => {
            let (_flags, lsn, prefix, length) =
                (reader.read_u8()?, reader.read_lsn()?, reader.read_until_nul()?, reader.read_u32()?);
            PgoutputMessage::LogicalMessage(LogicalMessage {
                lsn,
                prefix,
                content: reader.read_bytes(length as usize)?,
            })
        }
        b'Y' => PgoutputMessage::Type,
        _ => return None,
    })
}

fn read_change(mut reader: ByteReader<'_>, kind: ChangeKind) -> Option<PgoutputMessage<'_>> {
    Some(PgoutputMessage::Change(RowChange { relation_oid: reader.read_u32()?, kind, tuples: reader.0 }))
}

fn read_relation(mut reader: ByteReader<'_>) -> Option<Relation> {
    let oid = reader.read_u32()?;
    let schema = Some(reader.read_str()?).filter(|schema| !schema.is_empty()).unwrap_or("pg_catalog");
    let name = TableName::new(schema, reader.read_str()?);
    let identity = reader.read_u8()?;
    let columns = (0..reader.read_u16()?).map(|_| {
        Some(RelationColumn {
            is_in_identity: reader.read_u8()? & 1 != 0,
            name: reader.read_str()?.to_owned(),
            type_oid: reader.read_u32()?,
            typmod: reader.read_i32()?,
        })
    });
    Some(Relation { oid, name, replica_identity: identity, columns: columns.collect::<Option<_>>()? })
}

fn read_tuple<'a>(reader: &mut ByteReader<'a>, cells: &mut Vec<Cell<'a>>) -> Option<()> {
    for _ in 0..reader.read_u16()? {
        cells.push(match reader.read_u8()? {
            b't' => {
                let length = reader.read_u32()?;
                Cell::Text(reader.read_bytes(length as usize)?)
            }
            b'n' => Cell::Null,
            b'u' => Cell::Unchanged,
            _ => return None,
        });
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const UPDATE: &[u8] = b"U\0\0\0\x07K\0\x02t\0\0\0\x011nN\0\x02t\0\0\0\x06secretu";

    fn parse_with_tuples(payload: &[u8]) -> Result<()> {
        if let PgoutputMessage::Change(change) = parse_message(payload)? {
            change.parse_tuples(&mut Vec::new(), &mut Vec::new())?;
        }
        Ok(())
    }

    #[test]
    fn an_update_has_both_tuples() {
        let PgoutputMessage::Change(change) = parse_message(UPDATE).unwrap() else { panic!("not a change") };
        let (mut old_cells, mut new_cells) = (vec![Cell::Null], vec![Cell::Null]);
        assert_eq!(change.parse_tuples(&mut old_cells, &mut new_cells), Ok(OldTupleKind::Key));
        assert_eq!(old_cells, [Cell::Text(b"1"), Cell::Null]);
        assert_eq!(new_cells, [Cell::Text(b"secret"), Cell::Unchanged]);
        assert_eq!(format!("{change:?}"), "Change { relation: 7, kind: Update, .. }");
    }

    #[test]
    fn a_truncated_message_is_an_error() {
        let messages: [&[u8]; 6] = [
            UPDATE,
            b"R\0\0\0\x07public\0t\0d\0\x01\x01id\0\0\0\0\x17\xff\xff\xff\xff",
            b"B\0\0\0\0\0\0\0\x01\x7f\xff\xff\xff\xff\xff\xff\xff\0\0\0\x09",
            b"C\0\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x02",
            b"O\0\0\0\0\0\0\0\x01east\0",
            b"T\0\0\0\x02\0\0\0\0\x07\0\0\0\x08",
        ];
        for message in messages {
            parse_with_tuples(message).unwrap();
            assert!((0..message.len()).all(|length| parse_with_tuples(&message[..length]).is_err()));
        }
    }
}
