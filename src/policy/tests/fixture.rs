//! An in-memory catalog, and the state of a pipeline that has streamed it.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::config::Config;
use crate::model::catalog_snapshot::CatalogSnapshot;
use crate::model::catalog_table::{
    CatalogColumn, CatalogTable, CatalogTables, ReplicaIdentity, TableStamps, UniqueIndex,
};
use crate::model::definition::PublishedOperations;
use crate::model::pattern_binding::ExcludedTable;
use crate::model::pipeline_state::PipelineState;
use crate::model::publication::{PublicationEntry, PublicationInfo, PublicationOptions};
use crate::model::retention::Retention;
use crate::model::row::TableName;
use crate::model::table_progress::TableProgress;
use crate::model::table_record::{KeySchema, KeySchemaField, TableRecord};
use crate::model::table_tree::{TableNode, TableTree};
use crate::policy::{ResolvedCatalog, assign_topics, resolve_tables};

const INT4_OID: u32 = 23;

pub(super) struct PolicyFixture {
    pub config: Arc<Config>,
    pub tables: BTreeMap<u32, CatalogTable>,
    pub publication: PublicationInfo,
    pub records: BTreeMap<TableName, TableRecord>,
    pub excluded_tables: Vec<ExcludedTable>,
    /// The progress of every table: streaming, with records in its topic.
    pub progress: TableProgress,
}

pub(super) fn build_name(table: &str) -> TableName {
    TableName::new("public", table)
}

impl PolicyFixture {
    pub fn new(toml: &str) -> Self {
        let operations = PublishedOperations { insert: true, update: true, delete: true, truncate: true };
        let options = PublicationOptions { operations, via_root: true, publishes_generated: Some(true) };
        Self {
            config: Arc::new(toml::from_str(toml).unwrap()),
            tables: BTreeMap::new(),
            publication: PublicationInfo::new("pub", options),
            records: BTreeMap::new(),
            excluded_tables: Vec::new(),
            progress: TableProgress {
                topic_has_records: true,
                retention: Retention::NoRetainedRows,
                ..Default::default()
            },
        }
    }

    pub fn set_config(&mut self, toml: &str) {
        self.config = Self::new(toml).config;
    }

    /// Creates an unpublished table whose primary key is its first column.
    pub fn create_table(&mut self, oid: u32, name: &str, column_names: &str) -> &mut CatalogTable {
        let key = Vec::from_iter(column_names.split(' ').take(1).map(String::from));
        let index = UniqueIndex {
            columns: key.clone(),
            is_primary: true,
            is_identity: true,
            is_valid: true,
            ..Default::default()
        };
        let table = CatalogTable {
            oid,
            name: build_name(name),
            is_partitioned: false,
            parent_oid: None,
            partition_oids: Vec::new(),
            has_inheritance_children: false,
            identity: ReplicaIdentity::Columns(key),
            columns: Vec::new(),
            last_dropped_number: 0,
            indexes: vec![index],
            debezium_key_columns: Vec::new(),
            owner: "app".into(),
            is_owned: true,
            has_row_security: false,
            size: None,
            stamps: TableStamps { filenode: oid, is_created_as_partition: true, ..Default::default() },
        };
        self.tables.insert(oid, table);
        self.set_columns(oid, column_names);
        self.get_table(oid)
    }

    pub fn create_published_table(&mut self, oid: u32, name: &str, column_names: &str) -> &mut CatalogTable {
        self.publish_table(oid);
        self.create_table(oid, name, column_names)
    }

    /// Creates an unpublished root, and two partitions with the next OIDs.
    pub fn create_partitioned_table(&mut self, oid: u32, name: &str) {
        self.create_table(oid, name, "id note").is_partitioned = true;
        for partition_oid in [oid + 1, oid + 2] {
            self.create_table(partition_oid, &format!("partition_{partition_oid}"), "id note").parent_oid = Some(oid);
        }
    }

    pub fn publish_table(&mut self, oid: u32) {
        self.publication.entries.insert(oid, PublicationEntry::default());
    }

    pub fn get_table(&mut self, oid: u32) -> &mut CatalogTable {
        self.tables.get_mut(&oid).unwrap()
    }

    /// `column_names` has a name for each column number, with `-` for a dropped column.
    pub fn set_columns(&mut self, oid: u32, column_names: &str) {
        let table = self.get_table(oid);
        table.columns.clear();
        for (number, name) in (1..).zip(column_names.split(' ')) {
            if name == "-" {
                table.last_dropped_number = number;
                continue;
            }
            let name = name.into();
            table.columns.push(CatalogColumn {
                number,
                name,
                has_utf8_name: true,
                type_oid: INT4_OID,
                ..Default::default()
            });
        }
    }

    pub fn remove_key(&mut self, oid: u32, identity: ReplicaIdentity) {
        let table = self.get_table(oid);
        (table.indexes, table.identity) = (Vec::new(), identity);
    }

    pub fn resolve_catalog(&self) -> ResolvedCatalog {
        let nodes = self.tables.values().map(|table| {
            let node = TableNode {
                name: table.name.clone(),
                has_utf8_name: true,
                schema_oid: 2200,
                is_partitioned: table.is_partitioned,
                parent_oid: table.parent_oid,
                partition_oids: Vec::new(),
            };
            (table.oid, node)
        });
        let (tree, mut publication) = (TableTree::new(nodes.collect()), self.publication.clone());
        publication.resolve_membership(&tree);
        let tables = CatalogTables::new(self.tables.clone());
        let snapshot = CatalogSnapshot { tree, tables, publication: Some(publication), ..Default::default() };
        let stored = PipelineState {
            tables: self.records.clone(),
            excluded_tables: self.excluded_tables.clone(),
            ..Default::default()
        };
        resolve_tables(&snapshot, &self.config, &stored)
    }

    /// Stores a record for each published table, as the pipeline does.
    pub fn store_tables(&mut self) {
        let catalog = self.resolve_catalog();
        self.excluded_tables.clone_from(&catalog.excluded_tables);
        for (name, topic) in assign_topics("p", &catalog, &self.records) {
            let definition = &catalog.tables[&name];
            let fields = Vec::from_iter(definition.iter_key_columns().map(|column| KeySchemaField {
                column_names: vec![column.name.clone()],
                column_type: column.column_type.clone(),
            }));
            let key_schema = (!fields.is_empty()).then_some(KeySchema { schema_id: 1, fields, first_table_name: None });
            self.records
                .insert(name, TableRecord { key_schema, ..TableRecord::new(Arc::clone(definition), topic.unwrap()) });
        }
    }
}
