//! Keeps the encoded `source` of the last record, which is half of a JSON envelope. The next record of the same table and
//! transaction copies it, and encodes only the few fields that differ.

use std::cell::Cell;
use std::sync::Arc;

use super::schema::{ConnectField, MetadataSource, ValueSource};
use super::sink::ValueSink;
use crate::message::event::EventSource;
use crate::message::operation::EventCause;

thread_local! {
    /// It is not in the encoder, which decoders share between threads.
    static LAST_SOURCE: Cell<Option<Box<CachedSource>>> = const { Cell::new(None) };
}

#[derive(Default)]
struct CachedSource {
    /// Holding them keeps their address from identifying another struct.
    fields: Arc<[ConnectField]>,
    /// None if `bytes` must not be reused.
    transaction: Option<(EventCause, Option<u32>, i64)>,
    /// The struct without the values of the fields that differ between the records of a transaction.
    bytes: Vec<u8>,
    /// For each such field, its offset in `bytes` and its index.
    gaps: Vec<(usize, usize)>,
}

/// Writes the struct that has `fields`. `write_field` returns false, and appends nothing, for a null.
///
/// All calls for one `fields` must have the same sink, and that must not omit null fields.
#[inline]
pub fn write_cached_source<'a, S: ValueSink>(
    fields: &'a Arc<[ConnectField]>,
    source: &EventSource,
    mut write_field: impl FnMut(&'a ConnectField, &mut Vec<u8>) -> bool,
    out: &mut Vec<u8>,
) {
    let mut write_value = |field: &'a ConnectField, out: &mut Vec<u8>| {
        if !write_field(field, out) {
            S::write_null(&field.schema, out);
        }
    };
    let mut cached = LAST_SOURCE.take().unwrap_or_default();
    let transaction = source.get_origin().is_none().then_some((source.cause, source.xid, source.commit_micros));
    if !Arc::ptr_eq(&cached.fields, fields) {
        (cached.fields, cached.transaction) = (Arc::clone(fields), None);
    }
    if transaction.is_none() || cached.transaction != transaction {
        let CachedSource { bytes, gaps, .. } = &mut *cached;
        bytes.clear();
        gaps.clear();
        S::begin_struct(bytes);
        for (index, field) in fields.iter().enumerate() {
            S::begin_field(field, index == 0, bytes);
            if is_constant_in_transaction(&field.source) {
                write_value(field, bytes)
            } else {
                gaps.push((bytes.len(), index))
            }
        }
        S::end_struct(bytes);
        cached.transaction = transaction;
    }
    let mut copied_length = 0;
    for &(offset, index) in &cached.gaps {
        out.extend_from_slice(&cached.bytes[copied_length..offset]);
        write_value(&fields[index], out);
        copied_length = offset;
    }
    out.extend_from_slice(&cached.bytes[copied_length..]);
    LAST_SOURCE.set(Some(cached));
}

fn is_constant_in_transaction(source: &ValueSource) -> bool {
    use MetadataSource::{Cause, CommitTime, Origin, OriginLsn, Snapshot, Xid};
    matches!(
        source,
        ValueSource::Constant(_)
            | ValueSource::Null
            | ValueSource::Metadata(Cause | CommitTime(_) | Origin | OriginLsn | Snapshot | Xid)
    )
}
