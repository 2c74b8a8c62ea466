//! Quotes identifiers and values for SQL, so that no name or value can change the structure of a statement.

use super::row::TableName;

pub fn quote_ident(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// A comma-separated list of identifiers.
pub fn quote_list<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    Vec::from_iter(names.into_iter().map(|name| quote_ident(name))).join(", ")
}

pub fn quote_table(name: &TableName) -> String {
    format!("{}.{}", quote_ident(&name.schema), quote_ident(&name.table))
}

/// Valid in replication commands, and in SQL under `standard_conforming_strings`, which every session sets.
pub fn quote_literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// An expression for a value's text, which the caller casts to the value's type. PostgreSQL 13 and 14 print a `"char"`
/// above 127 as one raw byte, which a literal cannot contain.
pub fn quote_bytes(text: &[u8]) -> String {
    if let Ok(text) = str::from_utf8(text) {
        return quote_literal(text);
    }
    let parts = text.utf8_chunks().flat_map(|chunk| {
        let invalid_bytes = chunk.invalid().iter().map(|byte| format!(r#"({})::"char"::text"#, byte.cast_signed()));
        std::iter::once(quote_literal(chunk.valid())).chain(invalid_bytes)
    });
    format!("({})", parts.collect::<Vec<_>>().join(" || "))
}
