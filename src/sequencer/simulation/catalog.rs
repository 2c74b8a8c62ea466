//! The config and the resolved catalog that correspond to the model's tables.

use std::path::Path;
use std::sync::Arc;

use super::kafka::DEFAULT_PARTITION_COUNT;
use super::schema::{ColumnRole, SimulatedColumn, build_initial_name};
use super::server::{PostgresModel, to_table_oid};
use super::wire::{OUTBOX_PREFIX, get_type_oid};
use crate::config::{Config, parse_config};
use crate::model::binding::SectionBinding;
use crate::model::column_type::ColumnType;
use crate::model::definition::{
    ColumnDefinition, ColumnMasking, KeyColumn, LeafTable, PublishedOperations, TableDefinition,
};
use crate::model::delivery::TableDelivery;
use crate::model::mask::Mask;
use crate::policy::ResolvedCatalog;

pub const PIPELINE_NAME: &str = "p";

/// The table's topic. With tenants, each topic is this, a dot and the tenant.
pub fn get_topic_prefix(server: &PostgresModel, table_index: usize) -> String {
    let table = &server.tables[table_index];
    let name = if table.options.has_fixed_topic { &build_initial_name(table_index) } else { &table.schema.name };
    format!("{PIPELINE_NAME}.public.{}", name.table)
}

/// Returns the table index and the tenant, or None for the state and outbox topics.
pub fn parse_topic_name(topic: &str) -> Option<(usize, Option<u64>)> {
    let suffix = topic.strip_prefix(PIPELINE_NAME)?.strip_prefix(".public.t")?;
    Some((suffix[..1].parse().unwrap(), suffix.split_once('.').map(|(_, tenant)| tenant.parse().unwrap())))
}

pub fn build_config(server: &PostgresModel) -> Config {
    let mut text = format!("outbox.prefixes = [{OUTBOX_PREFIX:?}]\ntopics.partitions = {DEFAULT_PARTITION_COUNT}\n");
    for (table_index, table) in server.tables.iter().enumerate() {
        let (options, section) = (table.options, build_initial_name(table_index).table);
        text += &format!("[tables.{section}]\n");
        if !options.is_archive_unset {
            text += &format!("archive = {}\n", options.is_archived);
        }
        if options.has_rules {
            text += "never = ['secret']\nmask.card = 'last:4'\n";
        }
        if options.has_fixed_topic || options.has_tenants {
            let table_part = if options.has_fixed_topic { &section } else { "{table}" };
            let tenant_part = if options.has_tenants { ".{tenant}" } else { "" };
            text += &format!("topic = '{{name}}.public.{table_part}{tenant_part}'\n");
        }
    }
    parse_config(Path::new("pgsluice.toml"), &text, &|_| None).unwrap()
}

pub fn read_catalog(server: &PostgresModel, config: &Config) -> ResolvedCatalog {
    let definitions = (0..server.tables.len()).map(|table_index| build_definition(server, table_index, config));
    let tables = definitions.map(|definition| (definition.name.clone(), Arc::new(definition))).collect();
    ResolvedCatalog { tables, ..ResolvedCatalog::default() }
}

/// A rule stays bound to its table and column through renames, as the policy layer binds it.
fn build_definition(server: &PostgresModel, table_index: usize, config: &Config) -> TableDefinition {
    let table = &server.tables[table_index];
    let (schema, options, oid, section) =
        (&table.schema, table.options, to_table_oid(table_index), build_initial_name(table_index));
    let (withheld_columns, columns): (Vec<_>, Vec<_>) =
        schema.columns.iter().partition(|column| column.role == ColumnRole::Withheld);
    let key_indexes = (0..columns.len()).filter(|&index| schema.is_in_key(columns[index].role));
    // Under `archive` a new filenode is the only evidence of a TRUNCATE, so it must not be visible before the commit.
    let filenode = table.filenode - if options.is_archived { server.count_open_truncates(table_index) } else { 0 };
    let leaf = table.leaf_oid.map(|oid| LeafTable {
        oid,
        name: schema.name.clone(),
        filenode,
        membership_stamp: table.membership_stamp,
        is_fully_streamed: false,
        is_directly_readable: true,
    });
    let binding = SectionBinding {
        section: section.clone(),
        oid,
        first_name: section.clone(),
        revision: 0,
        columns: Vec::new(),
        allowed_names: None,
    };
    let tenant_index = columns.iter().position(|column| column.role == ColumnRole::Tenant);
    let partition_columns = Vec::from_iter(tenant_index.filter(|_| options.has_partition_column && schema.is_keyed()));
    TableDefinition {
        name: schema.name.clone(),
        oid,
        is_partitioned: options.is_partitioned,
        is_partition: false,
        operations: PublishedOperations { insert: true, update: true, delete: true, truncate: true },
        membership_stamp: table.membership_stamp,
        has_publication_entry: true,
        filter_oid: options.is_archived.then_some(0),
        attributes_stamp: table.attributes_stamp,
        columns: columns.iter().copied().map(build_column_definition).collect(),
        has_column_list: false,
        last_column_number: schema.last_column_number,
        last_dropped_number: schema.last_dropped_number,
        key: key_indexes.map(|column_index| KeyColumn { column_index, ..KeyColumn::default() }).collect(),
        lacks_replica_identity: false,
        key_constraint_oid: schema.is_keyed().then_some(schema.key_revision),
        leaves: Vec::from_iter(leaf),
        withheld_columns: withheld_columns.iter().map(|column| (column.number, column.name.into())).collect(),
        bindings: vec![binding],
        is_restricted: options.has_rules,
        expected_filters: Vec::from_iter(options.is_archived.then(String::new)),
        topic: config.get_section_config(Some(&section)).topic.clone(),
        tenant_index: tenant_index.filter(|_| options.has_tenants),
        constants: Default::default(),
        message_options: Default::default(),
        pattern_binding: Default::default(),
        delivery: TableDelivery { partition_columns, ..Default::default() },
        traces: Default::default(),
        error: None,
    }
}

fn build_column_definition(column: &SimulatedColumn) -> ColumnDefinition {
    let is_masked = column.role == ColumnRole::Masked;
    ColumnDefinition {
        number: column.number,
        name: column.name.into(),
        type_oid: get_type_oid(column),
        base_type_oid: get_type_oid(column),
        dimensions: 0,
        column_type: if column.is_text() { ColumnType::Text } else { ColumnType::Long },
        is_encoded_as_text: is_masked,
        masking: is_masked.then_some(ColumnMasking { mask: Mask::Last(4), key_fingerprint: None }),
        has_missing_value: column.has_default,
        enum_labels: None,
        nested_type_hash: 0,
        facts: None,
    }
}
