//! How the rows of one Relation message are encoded, and which table they belong to.

use std::sync::Arc;

use super::change_filter::ChangeFilter;
use super::tuples::StreamedRow;
use crate::error::{Error, ErrorCode, Result};
use crate::model::definition::TableDefinition;
use crate::model::row::Cell;
use crate::postgres::codec::pgoutput::{ChangeKind, OldTupleKind};
use crate::sequencer::record_writer::TableEncoder;
use crate::sequencer::table_registry::TableId;

pub struct Route {
    pub relation_oid: u32,
    pub definition: Arc<TableDefinition>,
    pub encoder: TableEncoder,
    /// None if every change is sent.
    pub filter: Option<ChangeFilter>,
    pub cell_count: usize,
    /// The indexes of the cells that are sent.
    pub sent_cell_indexes: Vec<usize>,
    pub key_cell_indexes: Vec<usize>,
    pub message_key_cell_indexes: Vec<usize>,
    /// For each cell, the index of the definition's column that can be reread for it.
    pub rereadable_columns: Vec<Option<usize>>,
    /// The cell index and the column index of each enum. A label that is added, used and renamed leaves no other trace.
    pub enum_cells: Vec<(usize, usize)>,
    /// The route is rebuilt from a current catalog whenever its Relation is sent again, even unchanged.
    pub needs_catalog_check: bool,
}

impl Route {
    #[inline]
    pub fn get_table_id(&self) -> TableId {
        self.encoder.table_id
    }

    #[inline]
    pub fn check_cell_counts(&self, row: &StreamedRow) -> Result<()> {
        if row.old_kind != OldTupleKind::None && row.before.len() != self.cell_count {
            return Err(self.build_cell_count_error(row, row.before.len()));
        }
        if row.kind != ChangeKind::Delete && row.after.len() != self.cell_count {
            return Err(self.build_cell_count_error(row, row.after.len()));
        }
        Ok(())
    }

    #[cold]
    fn build_cell_count_error(&self, row: &StreamedRow, cell_count: usize) -> Error {
        let (table, lsn, expected_count) = (&self.definition.name, row.lsn, self.cell_count);
        let cause =
            format!("pgoutput tuple for {table} at LSN {lsn} has {cell_count} columns, expected {expected_count}");
        Error::without_mend(ErrorCode::StreamMalformed, cause).with_table(table)
    }

    pub fn has_unchanged_cells(&self, row: &[Cell]) -> bool {
        self.sent_cell_indexes.iter().any(|&cell_index| row.get(cell_index) == Some(&Cell::Unchanged))
    }

    /// Whether the definition has each enum label that the topic's rows will depend on.
    #[inline]
    pub fn has_only_known_enum_labels(&self, row: &StreamedRow) -> bool {
        self.are_enum_labels_known(row.after)
            && (!self.is_identified_by_value(row) || self.are_enum_labels_known(row.before))
    }

    /// Altering a composite, or an enum inside another type, sends no Relation message, and changes the text that
    /// identifies a keyless row.
    #[inline]
    pub fn is_identified_by_nested_type(&self, row: &StreamedRow) -> bool {
        self.is_identified_by_value(row) && self.definition.columns.iter().any(|column| column.nested_type_hash != 0)
    }

    #[inline]
    fn is_identified_by_value(&self, row: &StreamedRow) -> bool {
        row.old_kind == OldTupleKind::Full && self.key_cell_indexes.is_empty()
    }

    #[inline]
    fn are_enum_labels_known(&self, row: &[Cell]) -> bool {
        self.enum_cells.iter().all(|&(cell_index, column_index)| match row.get(cell_index) {
            Some(Cell::Text(label)) => self.definition.columns[column_index].has_label(label),
            _ => true,
        })
    }
}
