//! Checks the condition of `resync --where`. The command checks it, and so does the process before it reads with it.
//!
//! Which rows are sent discloses the condition's value for each. So it may depend only on what the topic carries.
//! It may also quote a row's value, so no error includes its text, or a message of the server about it.

use super::publication::filter::normalize_filter;
use super::publication::filter_limits::find_filter_violation;
use crate::error::{Error, ErrorCode, ErrorKind, Result};
use crate::model::control_request::RowCondition;
use crate::model::definition::TableDefinition;
use crate::model::quote::{quote_ident, quote_list, quote_table};
use crate::policy::filter_text::may_name_other_schema;
use crate::postgres::SqlConnection;

const SYNTAX_MEND: &str = "write one SQL condition on the table's columns, such as region = 'eu'";
const COLUMN_MEND: &str = "name only columns that are sent to Kafka without a mask, without the table's name";

/// Returns one SQL expression that is equivalent to `condition`, and refers only to unmasked columns of `table`.
///
/// This runs a transaction on `sql`, which must have no concurrent user.
pub async fn check_row_condition(
    sql: &SqlConnection,
    table: &TableDefinition,
    condition: &RowCondition,
) -> Result<String> {
    build_expression(sql, table, &condition.0).await.map_err(|error| remove_server_message(table, error))
}

async fn build_expression(sql: &SqlConnection, table: &TableDefinition, text: &str) -> Result<String> {
    if text.trim().is_empty() || text.contains('\0') {
        return Err(build_condition_error(table, "is empty or contains a NUL character", SYNTAX_MEND));
    }
    // The planner would inline or run such a function, which may read any table, and leave no trace of it.
    if may_name_other_schema(text, &table.name.table) {
        let reason = "names another schema than pg_catalog, or has a period after a comment, E'' or $$";
        let mend = "use only built-in functions, operators and types, with plain string literals and no comment";
        return Err(build_condition_error(table, reason, mend));
    }
    let filter = normalize_filter(sql, &table.name, text).await?;
    // An excluded column that `exempt_keys` keeps in the definition is sent only if the records' key has it.
    let is_sent = |number| {
        !table.pattern_binding.is_key_only(number) || table.iter_record_key_columns().any(|key| key.number == number)
    };
    let unmasked_columns = table.columns.iter().filter(|column| column.masking.is_none() && is_sent(column.number));
    let column_names = Vec::from_iter(unmasked_columns.map(|column| &column.name));
    if let Some(name) = filter.columns.iter().find(|name| !column_names.contains(name)) {
        let reason = match name.as_str() {
            "*" => "refers to the whole row".to_owned(),
            _ => format!("names the column {name:?}, which is masked or is not sent to Kafka"),
        };
        return Err(build_condition_error(table, &reason, COLUMN_MEND));
    }
    // `filter.columns` omits what the planner folds away. Here the parser sees only the permitted columns, and no
    // whole-row reference resolves under both aliases.
    let (select_list, row_type) = (quote_list(column_names.iter().copied()), quote_table(&table.name));
    for (expression, alias) in [(text, table.name.table.as_str()), (filter.text.as_str(), "  ")] {
        let source = format!("(SELECT {select_list} FROM unnest(NULL::{row_type}[])) {}", quote_ident(alias));
        sql.prepare(&format!("SELECT FROM {source} WHERE ({expression}\n)")).await?;
    }
    match find_filter_violation(sql, &table.name, &filter).await? {
        Some(violation) => Err(build_condition_error(table, &violation.reason, violation.mend)),
        None => Ok(filter.text),
    }
}

/// Replaces an error that the server has raised for the condition with one that its SQLSTATE alone determines.
fn remove_server_message(table: &TableDefinition, error: Error) -> Error {
    let (reason, mend) = match error.get_sqlstate() {
        None if error.code == ErrorCode::FilterInvalid => {
            ("has a subquery, an aggregate, a window function or a relative time such as 'today'", SYNTAX_MEND)
        }
        None => return error,
        Some("42601") => ("has a syntax error, or is not exactly one expression", SYNTAX_MEND),
        Some("42703" | "42P01") => ("names a column that does not exist, is masked, or is not sent", COLUMN_MEND),
        Some("42804") => ("is not a boolean expression, or its types do not match", SYNTAX_MEND),
        Some("42883" | "42725") => ("has no matching operator or function for its types", SYNTAX_MEND),
        Some(sqlstate) if sqlstate.starts_with("22") => ("has a constant that is not valid for its type", SYNTAX_MEND),
        Some(sqlstate) if error.kind == ErrorKind::Transient && !sqlstate.starts_with("42") => return error,
        Some(_) => ("is rejected by PostgreSQL", SYNTAX_MEND),
    };
    Error { sqlstate: error.sqlstate, ..build_condition_error(table, reason, mend) }
}

fn build_condition_error(table: &TableDefinition, reason: &str, mend: &str) -> Error {
    let cause = format!("the condition of --where for {} {reason}", table.name);
    Error::new(ErrorCode::ConditionInvalid, cause, mend).with_table(&table.name)
}
