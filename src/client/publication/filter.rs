//! Validates a row filter on the server, and compares two spellings of one condition.
//!
//! The user's text is planned but never executed, in a read-only transaction and over a row of the table's type, so it
//! requires no privilege on the table. A publication accepts only built-in types, operators and functions, so the text
//! means the same under any `search_path`.
//!
//! EXPLAIN's rendering of an expression omits collations, so equal renderings prove nothing. The planner compares the
//! expression trees instead: it drops a sort key that equals an earlier one after constant folding.

use std::collections::{HashMap, HashSet};

use serde_json::Value as Json;
use tokio_postgres::SimpleQueryMessage;
use tokio_postgres::error::SqlState;

use crate::error::{Error, ErrorCode, ErrorKind, Result};
use crate::model::catalog_table::CatalogTable;
use crate::model::quote::{quote_ident, quote_list, quote_table};
use crate::model::row::TableName;
use crate::model::type_catalog::FIRST_USER_OID;
use crate::policy::filter_text::{RowFilter, count_collate_clauses, find_relative_time, preserve_array_casts};
use crate::postgres::SqlConnection;

/// Publishing a table's schema cancels its filter.
const FILTERS_QUERY: &str = "SELECT nspname, relname, pg_get_expr(prqual, prrelid), prrelid
    FROM pg_publication p JOIN pg_publication_rel ON prpubid = p.oid
    JOIN pg_class c ON c.oid = prrelid JOIN pg_namespace n ON n.oid = relnamespace
    WHERE pubname = $1::text AND prqual IS NOT NULL
      AND NOT EXISTS (SELECT FROM pg_publication_namespace WHERE pnpubid = p.oid AND pnnspid = n.oid)";

/// How a publication's row filter relates to a `where`.
#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord)]
pub(crate) enum FilterMatch {
    Different,
    /// EXPLAIN renders both alike, but they compare text under different collations.
    DifferentCollation,
    Equal,
}

/// Returns true if the row filter of `table_oid` in `publication` equals `expected`. With `was_recorded`, the
/// comparison is that of [`matches_recorded_filter`].
///
/// This runs a transaction on `sql`, which must have no concurrent user.
pub(super) async fn is_filter_enforced(
    sql: &SqlConnection,
    publication: &str,
    table_oid: u32,
    expected: &str,
    was_recorded: bool,
) -> Result<bool> {
    let query = format!("{FILTERS_QUERY} AND prrelid = $2");
    let Some(row) = sql.query_opt(&query, &[&publication, &table_oid]).await? else { return Ok(false) };
    let table = TableName::new(row.get::<_, &str>(0), row.get::<_, &str>(1));
    let Some(current) = row.get(2) else { return Ok(false) };
    if was_recorded {
        return matches_recorded_filter(sql, &table, current, expected).await;
    }
    normalize_filter(sql, &table, expected).await?;
    Ok(compare_filters(sql, &table, current, expected).await? == FilterMatch::Equal)
}

/// Whether the row filter `current` enforces `expected`, given that the stored state records that it does. Earlier
/// releases recorded that without comparing collations, and a column may have been renamed since.
pub(crate) async fn matches_recorded_filter(
    sql: &SqlConnection,
    table: &TableName,
    current: &str,
    expected: &str,
) -> Result<bool> {
    let filter_match = match compare_filters(sql, table, current, expected).await {
        Err(error) if error.kind == ErrorKind::Usage => FilterMatch::Different,
        filter_match => filter_match?,
    };
    // After a rename `expected` no longer refers to the filter's columns, so only the COLLATE clauses are comparable.
    let (current_count, expected_count) = (count_collate_clauses(current), count_collate_clauses(expected));
    let has_all_clauses = current_count >= expected_count && (current_count == 0) == (expected_count == 0);
    Ok(filter_match == FilterMatch::Equal || (filter_match == FilterMatch::Different && has_all_clauses))
}

/// `current` is from `pg_get_expr`, and [`normalize_filter`] has accepted `expected`.
pub(crate) async fn compare_filters(
    sql: &SqlConnection,
    table: &TableName,
    current: &str,
    expected: &str,
) -> Result<FilterMatch> {
    let filter_match = compare_expressions(sql, table, current, expected).await?;
    let rewritten = preserve_array_casts(current);
    if filter_match == FilterMatch::Equal || rewritten == current {
        return Ok(filter_match);
    }
    Ok(filter_match.max(compare_expressions(sql, table, &rewritten, expected).await?))
}

/// Returns the output of `pg_get_expr` for each of the publication's row filters, by table OID.
pub(crate) async fn read_filter_texts(sql: &SqlConnection, publication: &str) -> Result<HashMap<u32, String>> {
    if sql.get_major_version() < 15 {
        return Ok(HashMap::new());
    }
    let rows = sql.query(FILTERS_QUERY, &[&publication]).await?;
    Ok(rows.iter().filter_map(|row| Some((row.get(3), row.get::<_, Option<_>>(2)?))).collect())
}

/// The OIDs of the `pg_publication_rel` rows whose filter or table has a collation other than the default (OID 100).
pub(super) async fn read_collated_entries(sql: &SqlConnection) -> Result<HashSet<u32>> {
    let query = "SELECT oid FROM pg_publication_rel WHERE prqual IS NOT NULL AND (prqual::text LIKE '%{COLLATE%'
        OR EXISTS (SELECT FROM pg_attribute WHERE attrelid = prrelid AND attcollation NOT IN (0, 100)))";
    Ok(sql.query(query, &[]).await?.iter().map(|row| row.get(0)).collect())
}

/// Fails if `text` is not one condition on the table's columns. The result has the planner's rendering where
/// that parses to the same expression, and otherwise `text` itself.
pub async fn normalize_filter(sql: &SqlConnection, table: &TableName, text: &str) -> Result<RowFilter> {
    let from_clause = format_from_clause(table, "");
    let plan = plan_read_only(sql, table, async {
        // Only one statement can be prepared, and only balanced text parses inside both `[]` and `()`.
        sql.prepare(&format!("SELECT ARRAY[{text}\n] {from_clause}")).await?;
        let query = format!("SELECT ({text}\n) AND true {from_clause}");
        sql.prepare(&query).await?;
        explain_query(sql, &query).await
    });
    let plan = plan.await?;
    let Some(output) = plan["Output"][0].as_str().filter(|_| plan["Plans"].is_null()) else {
        return Err(build_filter_error(table, "a row filter can have no subquery, aggregate or window"));
    };
    let filter = RowFilter::from_explain_output(output, &table.table);
    if let Some(word) = find_relative_time(text, output) {
        return Err(build_filter_error(
            table,
            &format!("the literal '{word}' is a different time whenever it is parsed"),
        ));
    }
    if count_collate_clauses(text) == 0 {
        match compare_expressions(sql, table, &filter.text, text).await {
            Ok(FilterMatch::Equal) => return Ok(filter),
            Err(error) if error.kind != ErrorKind::Usage => return Err(error),
            _ => {}
        }
    }
    // The line break ends a trailing comment.
    let terminator = if text.contains("--") { "\n" } else { "" };
    Ok(RowFilter { text: format!("{}{terminator}", text.trim()), is_verbatim: true, ..filter })
}

/// The columns that `filter.text` refers to only in operands that the planner folds away. A publication stores the
/// unfolded expression, so they too must be in the replica identity.
pub(crate) async fn find_folded_columns(
    sql: &SqlConnection,
    table: &CatalogTable,
    filter: &RowFilter,
) -> Result<Vec<String>> {
    let text = filter.text.replace("\"\"", "\"").to_lowercase();
    let iter_names = || table.columns.iter().map(|column| &column.name);
    let is_candidate = |name: &&String| !filter.columns.contains(name) && text.contains(&name.to_lowercase());
    let (mut folded_columns, placeholder) = (Vec::new(), " ".to_owned());
    for candidate in iter_names().filter(is_candidate) {
        let aliases = quote_list(iter_names().map(|name| if name == candidate { &placeholder } else { name }));
        let from_clause = format_from_clause(&table.name, &format!("({aliases})"));
        match sql.prepare(&format!("SELECT ({}) {from_clause}", filter.text)).await {
            Err(error) if error.code() == Some(&SqlState::UNDEFINED_COLUMN) => folded_columns.push(candidate.clone()),
            prepared => drop(prepared?),
        }
    }
    Ok(folded_columns)
}

/// Returns the source and target types of a cast in `filter` that a publication does not accept. It accepts only a
/// binary-coercible cast or one by an immutable built-in function, and so no conversion through text.
pub(super) async fn find_unsupported_cast(
    sql: &SqlConnection,
    table: &TableName,
    filter: &RowFilter,
) -> Result<Option<(String, String)>> {
    let query = "SELECT format_type($1, NULL), format_type($2, NULL) WHERE $1::oid <> $2::oid AND NOT EXISTS (
        SELECT FROM pg_cast LEFT JOIN pg_proc ON pg_proc.oid = castfunc WHERE castsource = $1 AND casttarget = $2
          AND (castmethod = 'b' OR (provolatile = 'i' AND castfunc < $3)))";
    let from_clause = format_from_clause(table, "");
    // A cast of an array constructor is parsed as a cast of each element.
    for (operand, type_name) in filter.casts.iter().filter(|(operand, _)| !operand.starts_with("(ARRAY[")) {
        let statement = sql.prepare(&format!("SELECT {operand}, NULL::{type_name} {from_clause}")).await?;
        let [source_oid, target_oid] = [0, 1].map(|index| statement.columns()[index].type_().oid());
        if let Some(row) = sql.query_opt(query, &[&source_oid, &target_oid, &FIRST_USER_OID]).await? {
            return Ok(Some((row.get(0), row.get(1))));
        }
    }
    Ok(None)
}

async fn compare_expressions(sql: &SqlConnection, table: &TableName, left: &str, right: &str) -> Result<FilterMatch> {
    // The planner also drops a constant sort key, so each key includes a column of a third item in FROM.
    let [left, right] = [left, right].map(|text| format!("ARRAY[({text}\n) AND true, \"  \".\"  \"]"));
    let from_clause = format_from_clause(table, "");
    let query = format!("SELECT {left}, {right} {from_clause}, unnest(NULL::bool[]) \"  \" ORDER BY 1, 2");
    let plan = plan_read_only(sql, table, explain_query(sql, &query)).await?;
    Ok(match plan["Sort Key"].as_array().map(Vec::as_slice) {
        Some([_]) => FilterMatch::Equal,
        Some([left, right]) if left == right => FilterMatch::DifferentCollation,
        _ => FilterMatch::Different,
    })
}

/// With a second item in FROM, EXPLAIN qualifies each column with the table's alias, which distinguishes it from a
/// keyword.
fn format_from_clause(table: &TableName, column_aliases: &str) -> String {
    let (row_type, alias) = (quote_table(table), quote_ident(&table.table));
    format!("FROM unnest(NULL::{row_type}[]) {alias}{column_aliases}, (SELECT) \" \"")
}

async fn plan_read_only(
    sql: &SqlConnection,
    table: &TableName,
    planning: impl Future<Output = Result<Json, tokio_postgres::Error>>,
) -> Result<Json> {
    sql.batch_execute("BEGIN READ ONLY").await?;
    let plan = planning.await;
    sql.batch_execute("ROLLBACK").await?;
    plan.map_err(|error| match error.as_db_error() {
        Some(server_error) if *server_error.code() == SqlState::INSUFFICIENT_PRIVILEGE => Error::new(
            ErrorCode::PrivilegeMissing,
            format!("cannot check `where` for {table}: {}", server_error.message()),
            "GRANT USAGE on that schema to this role",
        ),
        // No row has been read, so the message can quote only the text itself.
        Some(server_error) if matches!(&server_error.code().code()[..2], "0A" | "22" | "3F" | "42") => {
            let sqlstate = server_error.code().code().as_bytes().try_into().ok();
            Error { sqlstate, ..build_filter_error(table, server_error.message()) }
        }
        _ => error.into(),
    })
}

fn build_filter_error(table: &TableName, reason: &str) -> Error {
    let mend = "write one SQL condition on the table's columns, such as region = 'eu'";
    Error::new(ErrorCode::FilterInvalid, format!("`where` for {table} is not valid: {reason}"), mend).with_table(table)
}

/// Returns the root node of the plan for `query`.
pub(crate) async fn explain_query(sql: &SqlConnection, query: &str) -> Result<Json, tokio_postgres::Error> {
    let messages = sql.simple_query(&format!("EXPLAIN (VERBOSE, FORMAT JSON) {query}")).await?;
    let plan = messages.iter().find_map(|message| match message {
        SimpleQueryMessage::Row(row) => serde_json::from_str::<Json>(row.get(0)?).ok(),
        _ => None,
    });
    Ok(plan.unwrap_or_default()[0]["Plan"].clone())
}
