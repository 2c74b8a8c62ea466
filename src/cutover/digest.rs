//! Computes a digest of a table's published rows inside the server, so that no row is transferred.
//!
//! The digest depends on neither the row order nor the server's version or encoding. PostgreSQL 13 and 14 print a
//! `"char"` above 127 as one raw byte and later versions as an octal escape, so each `"char"` is hashed as its number.

use std::collections::HashMap;

use tokio_postgres::types::Type;

use crate::error::{Error, Result};
use crate::model::definition::TableDefinition;
use crate::model::quote::{quote_ident, quote_table};
use crate::postgres::SqlConnection;
use crate::postgres::catalog::build_name_sql;

/// For each type that contains `"char"`: the SQL before and after a value that extracts each component, and its type.
const COMPONENTS_QUERY: &str = r#"
    WITH RECURSIVE component (container, position, prefix, suffix, type) AS (
        SELECT oid, 0, '', '', typbasetype FROM pg_type WHERE typtype = 'd'
        UNION ALL SELECT oid, 0, 'unnest(', ')', typelem FROM pg_type WHERE typoutput = 'array_out'::regproc
        UNION ALL SELECT oid, 1, 'array_dims(', ')', 0 FROM pg_type WHERE typoutput = 'array_out'::regproc
        UNION ALL SELECT reltype, attnum, '(', ').' || quote_ident({name}), atttypid
            FROM pg_class c JOIN pg_attribute ON attrelid = c.oid WHERE reltype <> 0 AND attnum > 0 AND NOT attisdropped
        UNION ALL SELECT rngtypid, position::int4, accessor || '(', ')',
                CASE WHEN position <= 2 THEN rngsubtype ELSE 0 END
            FROM pg_range, unnest('{lower,upper,lower_inc,upper_inc,isempty}'::text[])
                WITH ORDINALITY a (accessor, position)
        UNION ALL SELECT (to_jsonb(r) ->> 'rngmultitypid')::oid, 0, 'unnest(', ')', rngtypid FROM pg_range r
    ), char_container (container) AS (
        SELECT '"char"'::regtype::oid
        UNION SELECT component.container FROM component JOIN char_container ON type = char_container.container
    )
    SELECT container, prefix, suffix, type FROM component JOIN char_container USING (container) ORDER BY position"#;

#[derive(PartialEq)]
pub(super) struct TableDigest {
    pub row_count: i64,
    hash_sum: Option<String>,
}

/// Computes digests on one connection.
pub(super) struct DigestReader<'a> {
    sql: &'a SqlConnection,
    /// By the OID of each type that contains `"char"`.
    char_containers: HashMap<u32, Vec<TypeComponent>>,
}

struct TypeComponent {
    /// Empty for a domain's base type.
    prefix: String,
    suffix: String,
    type_oid: u32,
}

impl<'a> DigestReader<'a> {
    pub async fn new(sql: &'a SqlConnection) -> Result<Self> {
        let mut char_containers: HashMap<u32, Vec<_>> = HashMap::new();
        for row in sql.query_typed(&COMPONENTS_QUERY.replace("{name}", &build_name_sql("attname")), &[]).await? {
            let component = TypeComponent { prefix: row.get(1), suffix: row.get(2), type_oid: row.get(3) };
            char_containers.entry(row.get(0)).or_default().push(component);
        }
        Ok(Self { sql, char_containers })
    }

    pub async fn compute_digest(&self, table: &TableDefinition, row_filter: Option<&String>) -> Result<TableDigest> {
        let values = table.columns.iter().map(|column| self.format_value(&quote_ident(&column.name), column.type_oid));
        // Like `convert_to`, `textsend` yields UTF-8, but it accepts an invalid byte that a cast has stored as text.
        let hash = format!("encode(sha256(textsend(ROW({})::text)), 'hex')", Vec::from_iter(values).join(", "));
        let query = format!(
            "SELECT count(*), sum(('x' || left({hash}, 16))::bit(64)::int8)::text FROM {} {} WHERE {}",
            if table.is_partitioned { "" } else { "ONLY" },
            quote_table(&table.name),
            row_filter.map_or("true", String::as_str),
        );
        let row = self.sql.query_typed_one(&query, &[]).await;
        let row = row.map_err(|error| Error::from(error).with_context(&table.name).with_table(&table.name))?;
        Ok(TableDigest { row_count: row.get(0), hash_sum: row.get(1) })
    }

    /// Returns SQL for `expression` with each `"char"` in it replaced by its number.
    fn format_value(&self, expression: &str, type_oid: u32) -> String {
        match self.char_containers.get(&type_oid).map(Vec::as_slice) {
            None if type_oid == Type::CHAR.oid() => format!(r#"{expression}::"char"::int4"#),
            None => expression.into(),
            Some([base]) if base.prefix.is_empty() => self.format_value(expression, base.type_oid),
            Some(components) => {
                let arrays = components.iter().map(|TypeComponent { prefix, suffix, type_oid }| {
                    let value = self.format_value("component", *type_oid);
                    format!("ARRAY(SELECT {value}::text FROM (SELECT {prefix}{expression}{suffix}) t (component))")
                });
                format!("ROW(num_nulls({expression}), {})", Vec::from_iter(arrays).join(", "))
            }
        }
    }
}
