//! Assigns a schema field to each column, consistently over a table's lifetime.
//!
//! A field name belongs to one column permanently, and its type changes only by Avro's promotion rules. All fields of a
//! row are optional, so each schema of a table can read the records of all earlier ones.

use std::collections::HashSet;
use std::sync::Arc;

use super::transform::{CellTransform, truncate_bytea_text};
use super::type_mapping::{TypeMapping, map_type};
use crate::error::{Error, ErrorCode, Result};
use crate::model::column_facts::ColumnFacts;
use crate::model::column_type::ColumnType;
use crate::model::field_history::FieldHistory;
use crate::model::message_options::{MessageFormat, MessageOptions};
use crate::model::row::Cell;

/// The metadata fields that follow the row in a flat value.
pub const FLAT_METADATA_FIELDS: [&str; 9] =
    ["__op", "__deleted", "__position", "__ts_ms", "__cause", "__tx_id", "__unfit", "__reread", "__missing"];

/// A column that is sent to Kafka.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EncodedColumn {
    /// Its index among a row's cells.
    pub cell_index: usize,
    pub name: String,
    pub column_type: ColumnType,
    /// If it is set, `column_type` is text, or bytes for [`CellTransform::FirstBytes`].
    pub transform: Option<CellTransform>,
    /// Set in Debezium's dialect, except for a constant.
    pub facts: Option<Arc<ColumnFacts>>,
}

impl EncodedColumn {
    pub fn new(cell_index: usize, name: impl Into<String>, ty: ColumnType) -> Self {
        Self { cell_index, name: name.into(), column_type: ty, transform: None, facts: None }
    }

    /// Returns the text to encode, and the transform that makes a string of it, if there is one.
    #[inline]
    pub(super) fn split_transform<'a>(&self, text: &'a [u8]) -> (&'a [u8], Option<&CellTransform>) {
        match &self.transform {
            Some(CellTransform::FirstBytes(byte_count)) => (truncate_bytea_text(text, *byte_count), None),
            transform => (text, transform.as_ref()),
        }
    }
}

/// A field of a key or of a value's row, and its column.
#[derive(Clone, Debug)]
pub struct SchemaField {
    pub name: String,
    /// With the field's type, which can differ from the column's own.
    pub column: EncodedColumn,
    pub is_nullable: bool,
}

impl SchemaField {
    #[inline]
    pub(super) fn get_cell<'a>(&self, row: &[Cell<'a>]) -> Result<Cell<'a>> {
        let EncodedColumn { cell_index, name, transform, .. } = &self.column;
        if let Some(CellTransform::Constant(_) | CellTransform::Stars(_)) = transform {
            return Ok(Cell::Text(&[]));
        }
        row.get(*cell_index).copied().ok_or_else(|| {
            let cause = format!("a row has {} cells, but column {name:?} is cell {cell_index}", row.len());
            Error::new(ErrorCode::Internal, cause, "report this as a bug in pgsluice")
        })
    }
}

/// Adds new fields to `history`.
pub(super) fn assign_value_fields(
    columns: &[EncodedColumn],
    options: &MessageOptions,
    history: &mut FieldHistory,
) -> Vec<SchemaField> {
    let mapping = TypeMapping::from(options);
    let mapped = columns
        .iter()
        .map(|column| EncodedColumn { column_type: map_type(&column.column_type, &mapping), ..column.clone() });
    let reserved_names = if options.format == MessageFormat::Flat { &FLAT_METADATA_FIELDS[..] } else { &[] };
    assign_fields(&Vec::from_iter(mapped), reserved_names, history)
}

pub(super) fn assign_key_fields(columns: &[EncodedColumn]) -> Vec<SchemaField> {
    let mut fields = assign_fields(columns, &[], &mut FieldHistory::default());
    for field in &mut fields {
        (field.column.column_type, field.is_nullable) = (field.column.column_type.to_key_type(), false);
    }
    fields
}

fn assign_fields(columns: &[EncodedColumn], reserved_names: &[&str], history: &mut FieldHistory) -> Vec<SchemaField> {
    history.0.values_mut().for_each(|fields| fields.retain(|(name, _)| !reserved_names.contains(&name.as_str())));
    let mut used_names: HashSet<String> = history.0.values().flatten().map(|(name, _)| name.clone()).collect();
    used_names.extend(reserved_names.iter().map(|&name| name.to_owned()));
    // A column whose name is a valid field name gets it before any name is generated.
    for column in columns {
        if to_avro_name(&column.name) == column.name && used_names.insert(column.name.clone()) {
            history.0.entry(column.name.clone()).or_default().push((column.name.clone(), column.column_type.clone()));
        }
    }
    columns.iter().map(|column| assign_field(column, &mut used_names, history)).collect()
}

fn assign_field(column: &EncodedColumn, used_names: &mut HashSet<String>, history: &mut FieldHistory) -> SchemaField {
    let fields = history.0.entry(column.name.clone()).or_default();
    // A narrowed column stays in its wider field. An array does not, so that its elements keep their declared type.
    let can_hold_column = |ty: &ColumnType| {
        *ty == column.column_type || (column.column_type.can_widen_to(ty) && !matches!(ty, ColumnType::Array(_)))
    };
    let index = fields.iter().position(|(_, ty)| can_hold_column(ty)).unwrap_or_else(|| {
        let index = fields.iter().position(|(_, ty)| ty.can_promote_to(&column.column_type)).unwrap_or_else(|| {
            fields.push((reserve_field_name(&to_avro_name(&column.name), used_names), column.column_type.clone()));
            fields.len() - 1
        });
        fields[index].1 = column.column_type.clone();
        index
    });
    let (name, ty) = fields[index].clone();
    SchemaField { name, column: EncodedColumn { column_type: ty, ..column.clone() }, is_nullable: true }
}

/// The first unused name among `base`, `base_2`, `base_3` and so on.
pub(super) fn reserve_field_name(base: &str, used_names: &mut HashSet<String>) -> String {
    let (mut name, mut suffix) = (base.to_owned(), 1);
    while !used_names.insert(name.clone()) {
        suffix += 1;
        name = format!("{base}_{suffix}");
    }
    name
}

/// Replaces the characters that Avro does not allow in a name. Several names can have the same result.
pub fn to_avro_name(name: &str) -> String {
    let sanitized = name.replace(|character: char| !character.is_ascii_alphanumeric(), "_");
    if sanitized.starts_with(|first: char| !first.is_ascii_digit()) { sanitized } else { format!("_{sanitized}") }
}
