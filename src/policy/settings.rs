//! Looks up the config's settings for a table definition.

use crate::config::{Config, TableConfig};
use crate::message::{TypeMapping, map_type};
use crate::model::definition::TableDefinition;
use crate::model::message_options::TimestampMode;

impl TableDefinition {
    pub fn get_settings<'a>(&self, config: &'a Config) -> &'a TableConfig {
        config.get_section_config(self.get_section())
    }

    /// Whether any field has another type under `other_mode` than under the table's own `timestamps` setting.
    pub fn has_different_types_in_mode(&self, other_mode: TimestampMode) -> bool {
        let (own_mapping, other_mapping) =
            (TypeMapping::from(&*self.message_options), TypeMapping { timestamps: other_mode });
        let mut types = self.columns.iter().map(|column| &column.column_type);
        types.any(|column_type| map_type(column_type, &own_mapping) != map_type(column_type, &other_mapping))
    }
}
