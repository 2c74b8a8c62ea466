//! Executes a record's description for one event. It reads only the cells that the description names.

use std::marker::PhantomData;

use super::cell::{convert_text, write_cell};
use super::compound::{CollectionWriter, StructWriter};
use super::conversion::CellConversion;
use super::schema::{CellSource, ConnectField, ConnectSchema, ConnectType, MetadataSource, RowSide, ValueSource};
use super::sink::ValueSink;
use super::source_cache::write_cached_source;
use super::temporal::get_placeholder;
use crate::message::event::ChangeEvent;
use crate::message::operation::{EventCause, Op};
use crate::message::text::calendar::is_finer_than_millis;
use crate::message::text::java_number::format_java_integer;
use crate::message::text::scalar::Unfit;
use crate::message::transform::CellTransform;
use crate::model::row::Cell;

/// What the cells of a record needed. Each column is one that the description names.
#[derive(Clone, Copy, Default)]
pub struct CellExceptions<'a> {
    /// The first column whose value is unfit.
    pub unfit_column: Option<&'a str>,
    /// The first column of a required field that has no value.
    pub null_column: Option<&'a str>,
    /// The first column for which the row is too short.
    pub absent_column: Option<&'a str>,
    /// The first column whose cell is [`Cell::Unchanged`].
    pub unchanged_column: Option<&'a str>,
    pub has_rounded: bool,
    /// Whether a field of the new row can lack its cell's value, which is unchanged, or null in a required field.
    has_missing: bool,
}

impl CellExceptions<'_> {
    /// Whether `unfit` or `missing` can have an entry.
    #[inline]
    pub fn has_listed_cells(&self) -> bool {
        self.unfit_column.is_some() || self.has_missing || self.has_rounded
    }
}

pub struct EventWriter<'a, 'e, S> {
    /// The record whose cells `unfit`, `reread` and `missing` describe.
    root: &'a ConnectField,
    event: &'e ChangeEvent<'e>,
    pub exceptions: CellExceptions<'a>,
    sink: PhantomData<S>,
}

type OptionalRow<'e> = Option<&'e [Cell<'e>]>;

impl<'a, 'e, S: ValueSink> EventWriter<'a, 'e, S> {
    #[inline]
    pub fn new(root: &'a ConnectField, event: &'e ChangeEvent<'e>) -> Self {
        Self { root, event, exceptions: CellExceptions::default(), sink: PhantomData }
    }

    /// Writes `field` as a whole key, value or header. Returns false, and appends nothing, if its value is null.
    #[inline]
    pub fn write_root(&mut self, field: &'a ConnectField, out: &mut Vec<u8>) -> bool {
        self.write_field(field, self.event.after.or(self.event.before), out)
    }

    #[inline]
    fn write_field(&mut self, field: &'a ConnectField, row: OptionalRow<'e>, out: &mut Vec<u8>) -> bool {
        let schema = &field.schema;
        match &field.source {
            ValueSource::Cell(source) => self.write_cell_field(source, schema, row, out),
            ValueSource::Metadata(source) => self.write_metadata(*source, schema, out),
            ValueSource::Constant(text) => write_string::<S>(Some(text), schema, out),
            ValueSource::Null => false,
            ValueSource::Struct if S::CACHES_SOURCE && field.get_name() == "source" => {
                self.write_source(schema, row, out)
            }
            ValueSource::Struct => self.write_struct(schema, row, out),
            ValueSource::Row(side) => {
                get_row(self.event, *side).is_some_and(|row| self.write_struct(schema, Some(row), out))
            }
            ValueSource::Transaction => self.event.transaction_order.is_some() && self.write_struct(schema, row, out),
        }
    }

    fn write_source(&mut self, schema: &'a ConnectSchema, row: OptionalRow<'e>, out: &mut Vec<u8>) -> bool {
        let (ConnectType::Struct(fields), source) = (&schema.kind, self.event.source) else { return false };
        S::begin_value(schema, out);
        write_cached_source::<S>(fields, source, |field, out| self.write_field(field, row, out), out);
        true
    }

    fn write_struct(&mut self, schema: &'a ConnectSchema, row: OptionalRow<'e>, out: &mut Vec<u8>) -> bool {
        S::begin_value(schema, out);
        let mut fields = StructWriter::<S>::new(schema, out);
        for field in schema.get_fields() {
            fields.write_nullable(|_, out| self.write_field(field, row, out));
        }
        fields.end_struct();
        true
    }

    #[inline]
    fn write_cell_field(
        &mut self,
        source: &'a CellSource,
        schema: &ConnectSchema,
        row: OptionalRow,
        out: &mut Vec<u8>,
    ) -> bool {
        let (start, name) = (out.len(), source.column.name.as_str());
        match row.map_or(Some(Cell::Null), |row| get_cell(source, row)) {
            Some(Cell::Text(text)) => match write_cell::<S>(source, schema, text, out) {
                Ok(()) => {
                    self.exceptions.has_rounded |= source.lists_rounded_values && is_finer_than_millis(text);
                    return true;
                }
                Err(unfit) => {
                    out.truncate(start);
                    self.exceptions.unfit_column.get_or_insert(name);
                    return write_placeholder::<S>(source, schema, unfit, out);
                }
            },
            Some(Cell::Null) => {}
            Some(Cell::Unchanged) => {
                self.exceptions.unchanged_column.get_or_insert(name);
                self.exceptions.has_missing = true;
            }
            None => _ = self.exceptions.absent_column.get_or_insert(name),
        }
        if schema.is_optional {
            return false;
        }
        self.exceptions.null_column.get_or_insert(name);
        self.exceptions.has_missing |= self.event.after.is_some();
        write_fallback::<S>(source, schema, out)
    }

    #[inline]
    fn write_metadata(&self, metadata: MetadataSource, schema: &ConnectSchema, out: &mut Vec<u8>) -> bool {
        let (event, source) = (self.event, self.event.source);
        let write_text = |text: Option<&str>, out: &mut Vec<u8>| write_string::<S>(text, schema, out);
        let write_flag = |is_set: bool, out: &mut Vec<u8>| write_text(Some(if is_set { "true" } else { "false" }), out);
        let is_deleted = matches!(event.op, Op::Delete | Op::Truncate);
        let integer = match metadata {
            MetadataSource::Position => Some(event.position),
            MetadataSource::CommitTime(unit) => unit.convert_micros(source.commit_micros),
            MetadataSource::ProcessingTime(unit) => unit.convert_micros(source.processing_micros),
            MetadataSource::Xid => source.xid.map(i64::from),
            MetadataSource::Lsn => Some(event.lsn as i64),
            MetadataSource::OriginLsn => source.get_origin().and(source.origin_lsn).map(|lsn| lsn as i64),
            MetadataSource::TotalOrder => event.transaction_order.map(|(order, _)| order as i64),
            MetadataSource::TableOrder => event.transaction_order.map(|(_, order)| order as i64),
            MetadataSource::Op => return write_text(Some(event.op.as_str()), out),
            MetadataSource::Cause => return write_text(Some(source.cause.as_str()), out),
            MetadataSource::Origin => return write_text(source.get_origin(), out),
            MetadataSource::Snapshot => return write_flag(source.cause == EventCause::Load, out),
            MetadataSource::IsDeleted if schema.kind == ConnectType::String => return write_flag(is_deleted, out),
            MetadataSource::IsDeleted => {
                S::begin_value(schema, out);
                S::write_boolean(is_deleted, out);
                return true;
            }
            MetadataSource::Sequence => {
                S::begin_value(schema, out);
                S::write_string_with(out, |out| format_sequence(source.previous_commit_lsn, event.lsn, out));
                return true;
            }
            MetadataSource::XidAndLsn | MetadataSource::XidText => {
                let Some(xid) = event.transaction_order.and(source.xid) else { return false };
                S::begin_value(schema, out);
                S::write_string_with(out, |out| {
                    format_java_integer(xid.into(), out);
                    if metadata == MetadataSource::XidAndLsn {
                        out.push(b':');
                        format_java_integer(event.lsn as i64, out);
                    }
                });
                return true;
            }
            MetadataSource::Unfit => {
                let has_entries = self.exceptions.unfit_column.is_some() || self.exceptions.has_rounded;
                return has_entries && self.write_unfit_map(schema, out);
            }
            MetadataSource::Reread => {
                let is_reread = |_: &ConnectField, source: &CellSource, _: Cell| {
                    event.reread_cells.contains(&source.column.cell_index)
                };
                return !event.reread_cells.is_empty() && self.write_column_names(schema, is_reread, out);
            }
            MetadataSource::Missing => {
                // A row can be older than its column's NOT NULL constraint.
                let is_missing = |field: &ConnectField, _: &CellSource, cell: Cell| {
                    cell == Cell::Unchanged || (cell == Cell::Null && !field.schema.is_optional)
                };
                return self.exceptions.has_missing && self.write_column_names(schema, is_missing, out);
            }
        };
        let Some(integer) = integer else { return false };
        S::begin_value(schema, out);
        S::write_integer(integer, out);
        true
    }

    #[cold]
    fn write_unfit_map(&self, schema: &ConnectSchema, out: &mut Vec<u8>) -> bool {
        write_unless_empty::<S>(schema, out, |entries, out| {
            visit_cells(self.root, self.event, &mut |side, field, source, cell| {
                let Cell::Text(text) = cell else { return };
                if is_listed_as_unfit::<S>(source, &field.schema, text, out) {
                    let prefix = side.map_or("", RowSide::get_path_prefix);
                    let append_path =
                        |out: &mut Vec<u8>| out.extend([prefix, &source.column.name].into_iter().flat_map(str::bytes));
                    let write_text = |out: &mut Vec<u8>| S::write_string(text, out);
                    entries.write_entry(out, |out| S::write_string_with(out, append_path), Some(write_text));
                }
            });
        })
    }

    /// Lists the columns of the new row for which `is_listed` returns true.
    #[cold]
    fn write_column_names(
        &self,
        schema: &ConnectSchema,
        is_listed: impl Fn(&ConnectField, &CellSource, Cell) -> bool,
        out: &mut Vec<u8>,
    ) -> bool {
        write_unless_empty::<S>(schema, out, |items, out| {
            visit_cells(self.root, &ChangeEvent { before: None, ..*self.event }, &mut |_, field, source, cell| {
                if is_listed(field, source, cell) {
                    items.write_item(out, Some(|out: &mut _| S::write_string(source.column.name.as_bytes(), out)));
                }
            });
        })
    }
}

/// None if `row` is too short.
#[inline]
pub fn get_cell<'e>(source: &CellSource, row: &[Cell<'e>]) -> Option<Cell<'e>> {
    if let Some(CellTransform::Constant(_) | CellTransform::Stars(_)) = source.column.transform {
        return Some(Cell::Text(&[]));
    }
    row.get(source.column.cell_index).copied()
}

#[inline]
fn get_row<'e>(event: &ChangeEvent<'e>, side: RowSide) -> OptionalRow<'e> {
    if side == RowSide::Before { event.before } else { event.after }
}

type CellVisitor<'a> = dyn FnMut(Option<RowSide>, &ConnectField, &CellSource, Cell) + 'a;

/// Calls `visit` for each cell that `root` has for `event`. It gets the cell's side if that is a field of `root`.
fn visit_cells(root: &ConnectField, event: &ChangeEvent, visit: &mut CellVisitor) {
    let mut visit_field = |side, field: &ConnectField, row: OptionalRow| {
        if let Some((source, row)) = field.get_cell_source().zip(row) {
            visit(side, field, source, get_cell(source, row).unwrap_or(Cell::Null));
        }
    };
    let row =
        if let ValueSource::Row(side) = root.source { get_row(event, side) } else { event.after.or(event.before) };
    if root.get_cell_source().is_some() {
        return visit_field(None, root, row);
    }
    for field in root.schema.get_fields() {
        if let ValueSource::Row(side) = field.source {
            field.schema.get_fields().iter().for_each(|field| visit_field(Some(side), field, get_row(event, side)));
        } else {
            visit_field(None, field, row);
        }
    }
}

/// Uses the end of `out` as scratch space, and restores its length.
fn is_listed_as_unfit<S: ValueSink>(
    source: &CellSource,
    schema: &ConnectSchema,
    text: &[u8],
    out: &mut Vec<u8>,
) -> bool {
    let length = out.len();
    let is_unfit = write_cell::<S>(source, schema, text, out).is_err();
    out.truncate(length);
    is_unfit || (source.lists_rounded_values && is_finer_than_millis(text))
}

/// Writes what the field of an unfit cell holds. Returns false if that is null.
#[cold]
fn write_placeholder<S: ValueSink>(
    source: &CellSource,
    schema: &ConnectSchema,
    unfit: Unfit,
    out: &mut Vec<u8>,
) -> bool {
    if let CellConversion::Temporal(temporal_type, form) = source.conversion
        && let Some(count) = get_placeholder(temporal_type, form, unfit)
    {
        S::begin_value(schema, out);
        S::write_integer(count, out);
        return true;
    }
    !schema.is_optional && write_fallback::<S>(source, schema, out)
}

fn write_fallback<S: ValueSink>(source: &CellSource, schema: &ConnectSchema, out: &mut Vec<u8>) -> bool {
    let start = out.len();
    S::begin_value(schema, out);
    let result = convert_text::<S>(&source.conversion, schema, source.fallback_text.as_bytes(), out);
    result.inspect_err(|_| out.truncate(start)).is_ok()
}

#[inline]
fn write_string<S: ValueSink>(text: Option<&str>, schema: &ConnectSchema, out: &mut Vec<u8>) -> bool {
    let Some(text) = text else { return false };
    S::begin_value(schema, out);
    S::write_string(text.as_bytes(), out);
    true
}

/// Returns false, and appends nothing, if `write_items` writes no item.
fn write_unless_empty<S: ValueSink>(
    schema: &ConnectSchema,
    out: &mut Vec<u8>,
    write_items: impl FnOnce(&mut CollectionWriter<S>, &mut Vec<u8>),
) -> bool {
    let start = out.len();
    S::begin_value(schema, out);
    let mut items = CollectionWriter::new(schema, out);
    write_items(&mut items, out);
    let is_empty = items.end_collection(out) == 0;
    if is_empty {
        out.truncate(start);
    }
    !is_empty
}

/// Appends a JSON array of two LSNs, each a decimal string.
fn format_sequence(previous_commit_lsn: Option<u64>, lsn: u64, out: &mut Vec<u8>) {
    for (separator, lsn) in [(b'[', previous_commit_lsn), (b',', Some(lsn))] {
        out.push(separator);
        if let Some(lsn) = lsn {
            out.push(b'"');
            format_java_integer(lsn as i64, out);
            out.push(b'"');
        } else {
            out.extend_from_slice(b"null");
        }
    }
    out.push(b']');
}
