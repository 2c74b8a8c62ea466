//! Turns a definition's columns into an encoder's input, so that the stream, a load, a sweep and `verify` all produce
//! the same records.

use crate::config::Config;
use crate::message::{CellTransform, ColumnPartitioner, EncodedColumn, MaskSecrets, ValueEncoder};
use crate::model::column_type::ColumnType;
use crate::model::definition::{ColumnDefinition, TableDefinition};
use crate::model::field_history::FieldHistory;

/// The columns of a record, and which of them form its key.
#[derive(Default)]
pub struct ColumnProjection {
    pub columns: Vec<EncodedColumn>,
    /// The indexes in `columns` of the key that identifies a row.
    pub key_indexes: Vec<usize>,
    /// The indexes in `columns` of the records' key, if that is another one.
    pub message_key_indexes: Vec<usize>,
    /// The indexes in `columns` of those that the value omits.
    pub key_only_indexes: Vec<usize>,
    /// The indexes in `columns` of `partition_by`.
    pub partition_indexes: Vec<usize>,
}

pub fn build_mask_secrets(config: &Config) -> MaskSecrets {
    MaskSecrets::new(config.get_hmac_key(), config.rules.masks.iter().filter_map(|rule| rule.salt.as_deref()))
}

impl ColumnDefinition {
    /// Without `secrets`, a mask that needs one redacts the value.
    pub fn build_transform(&self, secrets: Option<&MaskSecrets>) -> Option<CellTransform> {
        self.masking.as_ref().map(|masking| secrets.unwrap_or(&MaskSecrets::default()).build_transform(masking))
    }
}

impl TableDefinition {
    /// For rows that have one cell for each of the definition's columns.
    pub fn build_projection(&self, secrets: Option<&MaskSecrets>) -> ColumnProjection {
        let columns = self.columns.iter().enumerate().map(|(cell_index, column)| EncodedColumn {
            transform: column.build_transform(secrets),
            facts: column.facts.clone(),
            ..EncodedColumn::new(cell_index, &column.name, column.column_type.clone())
        });
        let key_indexes = self.key.iter().map(|key_column| key_column.column_index).collect();
        self.complete_projection(ColumnProjection {
            columns: columns.collect(),
            key_indexes,
            message_key_indexes: self.delivery.message_key.clone(),
            key_only_indexes: Vec::new(),
            partition_indexes: self.delivery.partition_columns.clone(),
        })
    }

    /// Separates the key columns that `[rules]` exempts from the value's, and adds the constants.
    pub(super) fn complete_projection(&self, mut projection: ColumnProjection) -> ColumnProjection {
        let ColumnProjection { columns, key_indexes, message_key_indexes, key_only_indexes, .. } = &mut projection;
        let message_key_columns = self.delivery.message_key.iter().map(|&index| &self.columns[index]);
        let key_columns = key_indexes.iter_mut().zip(self.iter_key_columns());
        for (index, column) in key_columns.chain(message_key_indexes.iter_mut().zip(message_key_columns)) {
            if self.pattern_binding.is_exempt_in_key(column.number) {
                if !self.pattern_binding.is_key_only(column.number) {
                    columns.push(EncodedColumn { transform: None, ..columns[*index].clone() });
                    *index = columns.len() - 1;
                }
                key_only_indexes.push(*index);
            }
        }
        self.append_constants(projection)
    }

    /// Adds any new field of `projection` to `field_history`.
    pub fn build_value_encoder(
        &self,
        pipeline_name: &str,
        database_name: &str,
        projection: &ColumnProjection,
        field_history: &mut FieldHistory,
    ) -> ValueEncoder {
        ValueEncoder::new(
            pipeline_name,
            &self.name,
            database_name,
            &projection.list_value_columns(),
            &self.message_options,
            field_history,
        )
    }

    /// Adds the table's `constants` to the value, and those and the routes' fields to the key if there is one.
    pub fn append_constants(&self, mut projection: ColumnProjection) -> ColumnProjection {
        let key_constants = self.delivery.key_constants.iter().map(|(name, text)| ((name, text), true));
        for ((name, text), is_key_only) in self.constants.iter().map(|entry| (entry, false)).chain(key_constants) {
            let ColumnProjection { columns, key_indexes, message_key_indexes, key_only_indexes, .. } = &mut projection;
            for indexes in [key_indexes, message_key_indexes].into_iter().filter(|indexes| !indexes.is_empty()) {
                indexes.push(columns.len());
            }
            key_only_indexes.extend(is_key_only.then_some(columns.len()));
            let transform = Some(CellTransform::Constant(text.clone()));
            columns.push(EncodedColumn { transform, ..EncodedColumn::new(usize::MAX, name, ColumnType::Text) });
        }
        projection
    }
}

impl ColumnProjection {
    pub fn list_key_columns(&self) -> Vec<EncodedColumn> {
        self.key_indexes.iter().map(|&index| self.columns[index].clone()).collect()
    }

    pub fn list_message_key_columns(&self) -> Vec<EncodedColumn> {
        self.message_key_indexes.iter().map(|&index| self.columns[index].clone()).collect()
    }

    /// None without `partition_by`.
    pub fn build_partitioner(&self) -> Option<ColumnPartitioner> {
        ColumnPartitioner::new(self.partition_indexes.iter().map(|&index| self.columns[index].clone()).collect())
    }

    pub fn list_value_columns(&self) -> Vec<EncodedColumn> {
        let columns = self.columns.iter().enumerate().filter(|(index, _)| !self.key_only_indexes.contains(index));
        columns.map(|(_, column)| column.clone()).collect()
    }

    /// For cells that were read back from a topic, and so are already masked unless the key has them unmasked.
    pub fn remove_masks(mut self) -> Self {
        let unmasked_cells = Vec::from_iter(self.key_only_indexes.iter().map(|&index| self.columns[index].cell_index));
        for column in self.columns.iter_mut().filter(|column| !unmasked_cells.contains(&column.cell_index)) {
            column.transform.take_if(|transform| !matches!(transform, CellTransform::Constant(_)));
        }
        self
    }
}
