//! The table's side of a comparison: the key and the digest that a topic should have for each row.
//!
//! Key columns are in the value too, and are compared like the others. `message::RowDigester` says how.

use hashbrown::{HashMap, HashSet};

use super::key_hash::{KeyHash, KeyNamespace, hash_key};
use crate::error::{Error, ErrorCode, Result};
use crate::message::{
    ColumnPartitioner, KeyEncoder, MaskSecrets, RowDigester, build_tenant_label, escape_invalid_utf8,
};
use crate::model::column_type::ColumnType;
use crate::model::row::Cell;
use crate::model::table_record::TableRecord;

const MAX_CACHED_TENANT_COUNT: usize = 1 << 14;

/// Takes rows whose cells are the definition's columns.
pub struct ExpectedRows {
    tenant_index: Option<usize>,
    /// By the tenant's text, so that its label is not allocated for each row.
    tenant_namespaces: HashMap<Vec<u8>, KeyNamespace>,
    /// With the key's schema id. `None` for a keyless table.
    key_encoder: Option<(KeyEncoder, u32)>,
    key_buffer: Vec<u8>,
    /// With the partition count of each topic. `None` without `partition_by`.
    partitioner: Option<(ColumnPartitioner, HashMap<KeyNamespace, i32>)>,
    digester: RowDigester,
    /// The columns of a loaded record, including the constants.
    pub(super) column_names: HashSet<String>,
    /// Those among them that a mask turns into text.
    pub(super) masked_column_names: HashSet<String>,
}

impl ExpectedRows {
    pub fn new(pipeline_name: &str, secrets: &MaskSecrets, record: &TableRecord) -> Result<Self> {
        let table = &record.definition;
        let mut maskings = table.columns.iter().flat_map(|column| &column.masking);
        if maskings.any(|masking| !secrets.has_secret(masking)) {
            let cause = "its columns were masked with another hmac key or salt";
            return Err(Error::new(ErrorCode::HmacKeyMismatch, cause, "give `verify` the pipeline's key"));
        }
        let projection = table.build_projection(Some(secrets));
        let value_encoder =
            table.build_value_encoder(pipeline_name, "", &projection, &mut record.field_history.clone());
        let partition_counts = record
            .topics
            .iter()
            .map(|topic| (KeyNamespace::from_tenant(topic.tenant.as_deref()), topic.partition_count));
        Ok(Self {
            partitioner: projection.build_partitioner().map(|partitioner| (partitioner, partition_counts.collect())),
            tenant_index: table.tenant_index,
            tenant_namespaces: HashMap::new(),
            key_encoder: record.build_key_encoder(pipeline_name, &projection),
            key_buffer: Vec::new(),
            digester: RowDigester::new(&value_encoder),
            masked_column_names: (table.columns.iter())
                .filter(|column| column.masking.is_some() && column.column_type == ColumnType::Text)
                .map(|column| column.name.clone())
                .collect(),
            column_names: value_encoder.get_fields().iter().map(|field| field.column.name.clone()).collect(),
        })
    }

    /// The namespace of the topic in which the row belongs.
    pub fn find_namespace(&mut self, row: &[Cell]) -> KeyNamespace {
        let Some(tenant_index) = self.tenant_index else { return KeyNamespace::default() };
        let build_namespace = |tenant: Option<&str>| KeyNamespace::from_tenant(Some(&build_tenant_label(tenant)));
        let Cell::Text(text) = row[tenant_index] else { return build_namespace(None) };
        if self.tenant_namespaces.len() > MAX_CACHED_TENANT_COUNT {
            self.tenant_namespaces.clear();
        }
        *self.tenant_namespaces.entry_ref(text).or_insert_with(|| build_namespace(Some(&escape_invalid_utf8(text))))
    }

    /// Returns the row's record key, which is empty for a keyless table, and its hash.
    pub fn encode_key(&mut self, row: &[Cell]) -> Result<(&[u8], KeyHash)> {
        self.key_buffer.clear();
        if let Some((encoder, schema_id)) = &self.key_encoder {
            encoder.encode_key(*schema_id, row, &mut self.key_buffer)?;
        }
        let namespace = self.find_namespace(row);
        let mut hash = hash_key(namespace, &self.key_buffer);
        if let Some((partitioner, partition_counts)) = &self.partitioner {
            let partition_count = partition_counts.get(&namespace).copied().unwrap_or(1);
            hash = hash.with_partition(partitioner.select_row_partition(row, partition_count, &mut self.key_buffer));
        }
        Ok((&self.key_buffer, hash))
    }

    pub fn compute_digest(&mut self, row: &[Cell]) -> Result<u64> {
        self.digester.compute_digest(row)
    }
}
