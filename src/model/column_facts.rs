//! What Debezium's schemas say about a column beyond its [`super::column_type::ColumnType`].
//!
//! A definition has these facts only in Debezium's dialect, and only for the columns that are sent. A default and an
//! enum's labels are data, so a masked column has neither.

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ColumnFacts {
    pub source_type: SourceType,
    /// True if the column or its domain is NOT NULL now. An older row may still have a NULL.
    pub is_not_null: bool,
    /// The default that Debezium extracts from the column's expression, as PostgreSQL's text. It may be invalid for the
    /// type, in which case the column has none.
    pub default: Option<String>,
}

/// A PostgreSQL type, by the names in `pg_type`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SourceType {
    /// As the JDBC driver reports it, such as `int4`, `serial`, `_text` or the name of a domain.
    pub declared_name: String,
    /// With all domains resolved. For an array, that of its elements.
    pub base_name: String,
    /// True if `base_name` is in `pg_catalog`.
    pub is_builtin: bool,
    pub is_array: bool,
    pub has_domain_elements: bool,
    /// The column's type modifier, or else its domain's. It is -1 if there is none.
    pub typmod: i32,
    /// Set if `base_name` is an enum, in its sort order.
    pub enum_labels: Option<Vec<String>>,
}

impl SourceType {
    /// For a scalar type in `pg_catalog`.
    pub fn from_builtin(name: &str, typmod: i32) -> Self {
        Self {
            declared_name: name.into(),
            base_name: name.into(),
            is_builtin: true,
            is_array: false,
            has_domain_elements: false,
            typmod,
            enum_labels: None,
        }
    }
}

impl ColumnFacts {
    /// For a nullable column without a default.
    pub fn from_type(source_type: SourceType) -> Self {
        Self { source_type, is_not_null: false, default: None }
    }
}
