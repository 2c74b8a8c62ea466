//! The limits that PostgreSQL places on a publication's row filter: only built-in types, collations and immutable
//! functions.

use super::filter::find_unsupported_cast;
use crate::error::Result;
use crate::model::quote::quote_table;
use crate::model::row::TableName;
use crate::model::type_catalog::FIRST_USER_OID;
use crate::policy::filter_text::{RowFilter, has_user_defined_collation};
use crate::postgres::SqlConnection;

const STORED_RESULT_MEND: &str = "store the result in a column, and filter on that column";

pub struct FilterViolation {
    /// A predicate whose subject is the filter. It names only objects of the catalog, and quotes no literal.
    pub reason: String,
    pub mend: &'static str,
}

/// Returns the first limit that `filter` exceeds.
pub async fn find_filter_violation(
    sql: &SqlConnection,
    table: &TableName,
    filter: &RowFilter,
) -> Result<Option<FilterViolation>> {
    let build_violation = |reason: String, mend| Ok(Some(FilterViolation { reason, mend }));
    let columns_query = "SELECT name, atttypid < $3 IS TRUE, attcollation >= $3 IS TRUE FROM unnest($2::text[]) name
        LEFT JOIN pg_attribute ON attrelid = to_regclass($1::text) AND attname = name";
    let columns = sql.query(columns_query, &[&quote_table(table), &filter.columns, &FIRST_USER_OID]).await?;
    if let Some(row) = columns.iter().find(|row| !row.get::<_, bool>(1)) {
        let column: &str = row.get(0);
        let reason = format!("uses {column:?}, and a row filter cannot use an enum, a domain or an extension's type");
        return build_violation(reason, "filter on a column of a built-in type");
    }
    if has_user_defined_collation(&filter.text) || columns.iter().any(|row| row.get(2)) {
        let reason = "has a user-defined collation in a column or a COLLATE clause, which a row filter cannot use";
        return build_violation(reason.into(), "use a built-in collation");
    }
    let functions_query = "SELECT proname FROM pg_proc WHERE proname = ANY($1::text[])
         GROUP BY proname HAVING NOT bool_or(provolatile = 'i' AND oid < $2) LIMIT 1";
    if !filter.functions.is_empty()
        && let Some(row) = sql.query_opt(functions_query, &[&filter.functions, &FIRST_USER_OID]).await?
    {
        let function: &str = row.get(0);
        let reason = format!("calls {function}(), and a row filter can call only built-in, immutable functions");
        return build_violation(reason, STORED_RESULT_MEND);
    }
    if let Some(syntax) = filter.unsupported_syntax {
        return build_violation(format!("uses {syntax}, which a row filter cannot use"), STORED_RESULT_MEND);
    }
    let Some((source_type, target_type)) = find_unsupported_cast(sql, table, filter).await? else { return Ok(None) };
    build_violation(
        format!("casts {source_type} to {target_type}, which a row filter cannot do"),
        "remove each cast that converts through text or depends on a setting: compare the column with a value of its \
         own type, or store the converted value in a column",
    )
}
