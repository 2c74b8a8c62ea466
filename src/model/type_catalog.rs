//! The database's derived types: the base of each domain, the element of each array, and the labels of each enum.

use std::collections::HashMap;

use xxhash_rust::xxh3::Xxh3;

use super::column_facts::SourceType;
use super::column_type::ColumnType;
use super::definition::EnumLabel;

pub const FIRST_USER_OID: u32 = 16384;

#[derive(Debug)]
pub enum TypeStructure {
    Domain {
        base_oid: u32,
        typmod: i32,
        dimensions: i32,
    },
    Array {
        element_oid: u32,
        is_comma_delimited: bool,
    },
    Enum(Vec<EnumLabel>),
    /// A composite type or a range, with the OIDs of its fields' types or of its subtype.
    Composite(Vec<u32>),
    /// A built-in scalar whose text depends on other objects or on a setting, such as `regclass` or `money`.
    TextSource,
}

/// The part of a `pg_type` row that only Debezium's dialect needs.
#[derive(Debug)]
pub struct TypeFacts {
    pub name: String,
    pub is_builtin: bool,
    /// True for a domain that is NOT NULL.
    pub is_not_null: bool,
    /// In sort order.
    pub enum_labels: Option<Vec<String>>,
}

#[derive(Debug, Default)]
pub struct TypeCatalog {
    /// By type OID. Other scalar types have no entry.
    pub structures: HashMap<u32, TypeStructure>,
    pub money_scale: u8,
    /// By type OID. Empty unless a table may have Debezium's dialect.
    pub facts: HashMap<u32, TypeFacts>,
}

impl TypeCatalog {
    /// The type as which a column of type `oid` is encoded. A type that has been dropped is encoded as text.
    pub fn resolve_type(&self, oid: u32, typmod: i32, dimensions: i32) -> ColumnType {
        match self.structures.get(&oid) {
            Some(&TypeStructure::Domain { base_oid, typmod, dimensions }) => {
                self.resolve_type(base_oid, typmod, dimensions)
            }
            Some(TypeStructure::Array { .. }) if dimensions > 1 => ColumnType::Text,
            // The encoder supports no other delimiter than that of `box`. PostGIS types have their own.
            Some(&TypeStructure::Array { element_oid, is_comma_delimited: false })
                if self.resolve_type(element_oid, -1, 0) != ColumnType::Box =>
            {
                ColumnType::Text
            }
            Some(&TypeStructure::Array { element_oid, .. }) => {
                ColumnType::from_element(self.resolve_type(element_oid, typmod, 0))
            }
            _ => ColumnType::from_scalar_oid(oid, typmod, self.money_scale),
        }
    }

    /// A type that has been dropped is described as text.
    pub fn describe_type(&self, oid: u32, typmod: i32) -> SourceType {
        let Some(facts) = self.facts.get(&oid) else { return SourceType::from_builtin("text", -1) };
        let declared_name = facts.name.clone();
        match self.structures.get(&oid) {
            Some(&TypeStructure::Domain { base_oid, typmod, .. }) => {
                SourceType { declared_name, ..self.describe_type(base_oid, typmod) }
            }
            Some(&TypeStructure::Array { element_oid, .. }) => SourceType {
                declared_name,
                is_array: true,
                has_domain_elements: self.get_base_oid(element_oid) != element_oid,
                ..self.describe_type(element_oid, typmod)
            },
            _ => SourceType {
                is_builtin: facts.is_builtin,
                enum_labels: facts.enum_labels.clone(),
                ..SourceType::from_builtin(&facts.name, typmod)
            },
        }
    }

    /// `oid` with all domains resolved.
    pub fn get_base_oid(&self, oid: u32) -> u32 {
        match self.structures.get(&oid) {
            Some(&TypeStructure::Domain { base_oid, .. }) => self.get_base_oid(base_oid),
            _ => oid,
        }
    }

    pub fn get_enum_labels(&self, oid: u32) -> Option<&[EnumLabel]> {
        match self.structures.get(&self.get_base_oid(oid)) {
            Some(TypeStructure::Enum(labels)) => Some(labels),
            _ => None,
        }
    }

    /// Zero for a plain enum, whose labels are compared one by one so that adding a label causes no repair.
    /// The hash is stored, so a change to its computation reloads tables.
    pub fn hash_nested_types(&self, oid: u32) -> u64 {
        let base_oid = self.get_base_oid(oid);
        if self.get_enum_labels(base_oid).is_some() || !self.is_alterable(base_oid) {
            return 0;
        }
        let mut hasher = Xxh3::new();
        self.update_hash(base_oid, &mut hasher);
        hasher.digest()
    }

    /// The OIDs of the [`TypeStructure::TextSource`] types that type `oid` is or contains.
    pub fn find_text_sources(&self, oid: u32) -> Vec<u32> {
        match self.structures.get(&oid) {
            Some(
                TypeStructure::Domain { base_oid: inner_oid, .. } | TypeStructure::Array { element_oid: inner_oid, .. },
            ) => self.find_text_sources(*inner_oid),
            Some(TypeStructure::Composite(field_oids)) => {
                field_oids.iter().flat_map(|&field_oid| self.find_text_sources(field_oid)).collect()
            }
            Some(TypeStructure::TextSource) => vec![oid],
            Some(TypeStructure::Enum(_)) | None => Vec::new(),
        }
    }

    fn is_alterable(&self, oid: u32) -> bool {
        match self.structures.get(&oid) {
            Some(
                TypeStructure::Domain { base_oid: inner_oid, .. } | TypeStructure::Array { element_oid: inner_oid, .. },
            ) => self.is_alterable(*inner_oid),
            Some(TypeStructure::Enum(_) | TypeStructure::Composite(_)) => oid >= FIRST_USER_OID,
            Some(TypeStructure::TextSource) | None => false,
        }
    }

    fn update_hash(&self, oid: u32, hasher: &mut Xxh3) {
        match self.structures.get(&oid) {
            Some(
                TypeStructure::Domain { base_oid: inner_oid, .. } | TypeStructure::Array { element_oid: inner_oid, .. },
            ) => self.update_hash(*inner_oid, hasher),
            Some(TypeStructure::Enum(labels)) => {
                labels.iter().for_each(|label| hasher.update(&label.xmin.to_le_bytes()))
            }
            Some(TypeStructure::Composite(field_oids)) => {
                for &field_oid in field_oids {
                    hasher.update(&field_oid.to_le_bytes());
                    self.update_hash(field_oid, hasher);
                }
            }
            Some(TypeStructure::TextSource) | None => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use xxhash_rust::xxh3::xxh3_64;

    use super::*;

    #[test]
    fn nested_type_hash_covers_field_oids_and_label_xmins_in_order() {
        let structures = HashMap::from([
            (20_000, TypeStructure::Enum(vec![EnumLabel { hash: 1, xmin: 700 }, EnumLabel { hash: 2, xmin: 701 }])),
            (20_001, TypeStructure::Composite(vec![2205, 20_000])),
            (20_002, TypeStructure::Array { element_oid: 20_001, is_comma_delimited: true }),
            (2205, TypeStructure::TextSource),
        ]);
        let types = TypeCatalog { structures, ..TypeCatalog::default() };
        let stored_hash = xxh3_64([2205_u32, 20_000, 700, 701].map(u32::to_le_bytes).as_flattened());
        assert_eq!([20_000, 20_002, 2205].map(|oid| types.hash_nested_types(oid)), [0, stored_hash, 0]);
        assert_eq!(types.find_text_sources(20_002), [2205]);
    }
}
