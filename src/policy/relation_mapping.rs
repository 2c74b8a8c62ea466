//! Maps the columns of a Relation message to a table's definition. The Relation may predate any number of DDL changes.
//!
//! A column that the config withholds is in no mapping, so its cell is never passed to an encoder.

use super::column_facts::build_streamed_facts;
use super::column_numbers::resolve_column_numbers;
use super::excluded_tables::is_name_excluded;
use super::projection::ColumnProjection;
use crate::config::Config;
use crate::message::{EncodedColumn, MaskSecrets};
use crate::model::column_type::ColumnType;
use crate::model::definition::{ColumnDefinition, TableDefinition};
use crate::model::lsn::Lsn;
use crate::model::relation::{Relation, RelationColumn};
use crate::model::table_record::TableRecord;
use crate::model::type_catalog::TypeCatalog;

pub struct RelationContext<'a> {
    pub config: &'a Config,
    pub types: &'a TypeCatalog,
    pub mask_secrets: &'a MaskSecrets,
    /// The commit LSN of the transaction that is being decoded.
    pub commit_lsn: Lsn,
}

pub struct RelationMapping {
    /// The Relation's columns that may be sent.
    pub columns: Vec<EncodedColumn>,
    /// For each of `columns`, its index in the definition's columns, if it is still there.
    definition_indexes: Vec<Option<usize>>,
    /// Indexes into `columns`.
    pub key_indexes: Vec<usize>,
    /// Indexes into `columns`.
    pub message_key_indexes: Vec<usize>,
    /// An index into `columns`.
    pub tenant_index: Option<usize>,
    /// Indexes into `columns`.
    partition_indexes: Vec<usize>,
}

impl RelationMapping {
    pub fn into_projection(self, definition: &TableDefinition) -> ColumnProjection {
        let Self { columns, key_indexes, message_key_indexes, partition_indexes, .. } = self;
        let projection =
            ColumnProjection { columns, key_indexes, message_key_indexes, partition_indexes, ..Default::default() };
        definition.complete_projection(projection)
    }

    /// Whether the Relation's rows are valid under `definition`: columns may have been added since, but not changed,
    /// and an old row must carry the key and the routing columns.
    pub fn matches_definition(&self, relation: &Relation, definition: &TableDefinition) -> bool {
        let is_unchanged = |(mapped, defined): (&EncodedColumn, &ColumnDefinition)| {
            mapped.name == defined.name && mapped.column_type.can_widen_to(&defined.column_type)
        };
        // An old row follows its leaf's identity, regardless of a root's Relation.
        let has_identity = !definition.is_partitioned && relation.columns.iter().any(|column| column.is_in_identity);
        let is_in_identity = |&index: &usize| relation.columns[self.columns[index].cell_index].is_in_identity;
        let mut required_indexes = self.key_indexes.iter().chain(&self.tenant_index).chain(&self.partition_indexes);
        let has_required_columns = !has_identity || required_indexes.all(is_in_identity);
        self.columns.len() <= definition.columns.len()
            && self.columns.iter().zip(&definition.columns).all(is_unchanged)
            && (has_required_columns || !definition.operations.update)
    }

    /// For each of the Relation's `cell_count` cells, the index of the column of `definition` that can be reread for
    /// it.
    pub fn map_rereadable_cells(&self, cell_count: usize, definition: &TableDefinition) -> Vec<Option<usize>> {
        let mut column_indexes = vec![None; cell_count];
        for (column, definition_index) in self.columns.iter().zip(&self.definition_indexes) {
            column_indexes[column.cell_index] = definition_index
                .filter(|&index| column.column_type.can_widen_to(&definition.columns[index].column_type));
        }
        column_indexes
    }

    /// The cell index and the column index of each enum. The mapping must match `definition`.
    pub fn list_enum_cells(&self, definition: &TableDefinition) -> Vec<(usize, usize)> {
        let index_pairs = self.columns.iter().map(|column| column.cell_index).zip(0..);
        index_pairs.filter(|&(_, column_index)| definition.columns[column_index].enum_labels.is_some()).collect()
    }
}

/// None if the Relation's rows cannot be given a key, a topic and a partition, or must not be sent.
pub fn map_relation(relation: &Relation, record: &TableRecord, context: &RelationContext) -> Option<RelationMapping> {
    let (columns, definition_indexes): (Vec<_>, Vec<_>) = map_columns(relation, record, context)?.into_iter().unzip();
    let key_indexes = find_key_indexes(record, &columns)?;
    let find_index = |&column_index: &usize| definition_indexes.iter().position(|&index| index == Some(column_index));
    let message_key_indexes = record.definition.delivery.message_key.iter().map(find_index).collect::<Option<_>>()?;
    let tenant_index = match &record.definition.tenant_index {
        Some(tenant_index) => Some(find_index(tenant_index)?),
        None => None,
    };
    let partition_indexes =
        record.definition.delivery.partition_columns.iter().map(find_index).collect::<Option<_>>()?;
    Some(RelationMapping {
        columns,
        definition_indexes,
        key_indexes,
        message_key_indexes,
        tenant_index,
        partition_indexes,
    })
}

/// Whether an update in the partition `leaf` can change the row's topic or partition without sending its old row.
pub fn lacks_routing_identity(leaf: &Relation, root: &TableDefinition) -> bool {
    let is_absent = |routing: &ColumnDefinition| {
        leaf.columns.iter().any(|column| column.name == routing.name && !column.is_in_identity)
    };
    root.operations.update && root.iter_routing_columns().any(is_absent)
}

/// For a Relation that has no mapping: the cell indexes of the key, and that of the tenant column if there is one.
pub fn find_key_and_tenant_cells(
    relation: &Relation,
    record: &TableRecord,
    types: &TypeCatalog,
) -> Option<(Vec<usize>, Option<usize>)> {
    let definition = &record.definition;
    let tenant_column = definition.tenant_index.map(|index| &definition.columns[index]);
    let mut names = Vec::from_iter(relation.columns.iter().map(|column| &column.name));
    for defined in definition.iter_key_columns().chain(tenant_column) {
        if !names.contains(&&defined.name)
            && let Some(cell_index) = find_renamed_identity_cell(relation, record, defined)
        {
            names[cell_index] = &defined.name;
        }
    }
    let columns = relation.columns.iter().zip(&names).enumerate().map(|(cell_index, (streamed, &name))| {
        let defined = definition.columns.iter().find(|column| column.name == *name);
        EncodedColumn::new(cell_index, name, resolve_column_type(streamed, defined, types))
    });
    let tenant_cell_index = tenant_column.and_then(|tenant| names.iter().position(|&name| *name == tenant.name));
    Some((find_key_indexes(record, &Vec::from_iter(columns))?, tenant_cell_index))
}

/// The cell of the key or tenant column `defined`, which may have had a name that no catalog poll showed. None unless
/// exactly one cell can be it.
///
/// Columns keep their order. So the cell follows those of all published columns with a lower number, and at most one
/// more for each lower number that is no longer published.
fn find_renamed_identity_cell(relation: &Relation, record: &TableRecord, defined: &ColumnDefinition) -> Option<usize> {
    if record.left_publication || relation.oid != record.definition.oid {
        return None;
    }
    let published = record.definition.list_published_columns();
    let first_index = published.partition_point(|&(number, _)| number < defined.number);
    let has_identity = relation.columns.iter().any(|column| column.is_in_identity);
    let cells = relation.columns.iter().enumerate().take(defined.number as usize).skip(first_index);
    let mut candidates = cells.filter(|(_, streamed)| {
        (streamed.is_in_identity || !has_identity) && published.iter().all(|(_, name)| *name != streamed.name)
    });
    let (cell_index, _) = candidates.next()?;
    candidates.next().is_none().then_some(cell_index)
}

/// The Relation has the type, but only the definition has an array's declared dimensions.
fn resolve_column_type(
    streamed: &RelationColumn,
    defined: Option<&ColumnDefinition>,
    types: &TypeCatalog,
) -> ColumnType {
    if defined.is_some_and(|column| column.is_encoded_as_text) {
        return ColumnType::Text;
    }
    let dimensions =
        defined.filter(|column| column.type_oid == streamed.type_oid).map_or(0, |column| column.dimensions);
    types.resolve_type(streamed.type_oid, streamed.typmod, dimensions)
}

/// The Relation's columns that may be sent, each with its index in the definition's columns. None if the table has or
/// may have had rules, and its columns cannot be identified with certainty.
fn map_columns(
    relation: &Relation,
    record: &TableRecord,
    context: &RelationContext,
) -> Option<Vec<(EncodedColumn, Option<usize>)>> {
    let (definition, config) = (&record.definition, context.config);
    // The backlog may still have a withheld column that was dropped before the last rule ended.
    let is_restricted =
        definition.is_restricted || record.restricted_until_lsn.is_some_and(|lsn| context.commit_lsn < lsn);
    let has_newer_rules = || {
        config.get_table_config(&relation.name).has_rules()
            || config.rules.has_column_rules()
            || is_name_excluded(&config.rules, &relation.name)
    };
    if record.left_publication && (is_restricted || has_newer_rules()) {
        return None;
    }
    // Another table had this name, and may have had rules.
    if relation.oid != definition.oid && (is_restricted || config.has_rules()) {
        return None;
    }
    let numbers =
        if is_restricted { Some(resolve_column_numbers(relation, record, context.commit_lsn)?) } else { None };
    let columns = relation.columns.iter().enumerate().filter_map(|(cell_index, streamed)| {
        let definition_index = match &numbers {
            Some(numbers) => Some(definition.columns.iter().position(|column| column.number == numbers[cell_index])?),
            None => definition.columns.iter().position(|column| column.name == streamed.name),
        };
        let defined = definition_index.map(|index| &definition.columns[index]);
        let column = EncodedColumn {
            transform: defined.and_then(|column| column.build_transform(Some(context.mask_secrets))),
            facts: definition
                .message_options
                .is_debezium()
                .then(|| build_streamed_facts(streamed, defined, context.types)),
            ..EncodedColumn::new(cell_index, &streamed.name, resolve_column_type(streamed, defined, context.types))
        };
        Some((column, definition_index))
    });
    Some(columns.collect())
}

/// The indexes in `columns` of the fields of the table's key schema. None if one is missing or is encoded differently.
fn find_key_indexes(record: &TableRecord, columns: &[EncodedColumn]) -> Option<Vec<usize>> {
    let key_fields = record.key_schema.iter().flat_map(|schema| &schema.fields);
    let indexes = key_fields.zip(record.definition.iter_key_columns()).map(|(field, defined)| {
        let mut names = std::iter::once(&defined.name).chain(field.column_names.iter().rev());
        let index = names.find_map(|name| columns.iter().position(|column| &column.name == name))?;
        field.column_type.has_same_key_encoding(&columns[index].column_type).then_some(index)
    });
    indexes.collect()
}
