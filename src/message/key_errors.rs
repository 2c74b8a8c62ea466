//! The errors for a row whose key cannot be encoded.

use crate::error::{Error, ErrorCode};
use crate::model::row::TableName;

pub fn build_missing_key_error(table: &TableName, column: &str) -> Error {
    let argument = table.to_shell_word();
    let cause = format!("a row of {table} has no value in the key column {column:?}");
    let mend =
        format!("make the table's replica identity cover its key, then run `pgsluice resync {argument} --purge`");
    Error::new(ErrorCode::KeyValueMissing, cause, mend).with_table(table)
}

pub fn build_unfit_key_error(table: &TableName, column: &str) -> Error {
    let argument = table.to_shell_word();
    let cause = format!("the key column {column:?} of {table} has a value that its field's type cannot represent");
    let mend = format!(
        "encode the column as text, with `text = [{column:?}]` in the table's config section, then run \
         `pgsluice resync {argument} --purge`"
    );
    Error::new(ErrorCode::KeyValueUnfit, cause, mend).with_table(table)
}
