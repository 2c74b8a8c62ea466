//! Cells and table names. A cell is PostgreSQL's text, borrowed from the buffer of the stream, a load or a reread.

use std::fmt;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cell<'a> {
    Null,
    /// An out-of-line value that an UPDATE did not modify, and so the server did not send.
    Unchanged,
    /// Normally UTF-8. The server does not check it in a UTF-8 database; see `message::escape_invalid_utf8`.
    Text(&'a [u8]),
}

impl<'a> Cell<'a> {
    pub fn as_str(self) -> Option<&'a str> {
        if let Self::Text(text) = self { str::from_utf8(text).ok() } else { None }
    }
}

/// Omits the value, so that it cannot reach a log.
impl fmt::Debug for Cell<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => formatter.write_str("Null"),
            Self::Unchanged => formatter.write_str("Unchanged"),
            Self::Text(text) => write!(formatter, "Text({} bytes)", text.len()),
        }
    }
}

/// A table's schema and name, unquoted as in the catalog.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TableName {
    pub schema: String,
    pub table: String,
}

impl TableName {
    pub fn new(schema: impl Into<String>, table: impl Into<String>) -> Self {
        Self { schema: schema.into(), table: table.into() }
    }

    /// Parses a name as SQL does: `orders`, `Sales.Orders` or `"Back.Office"."Order"`. The default schema is `public`.
    pub fn parse_sql_name(text: &str) -> Option<Self> {
        let mut parts = vec![String::new()];
        let mut is_quoted = false;
        let mut characters = text.trim().chars().peekable();
        while let Some(character) = characters.next() {
            let part = parts.last_mut()?;
            match character {
                '"' if is_quoted && characters.next_if_eq(&'"').is_some() => part.push('"'),
                '"' => is_quoted = !is_quoted,
                _ if is_quoted => part.push(character),
                '.' => parts.push(String::new()),
                _ => part.push(character.to_ascii_lowercase()),
            }
        }
        match &parts[..] {
            _ if is_quoted || parts.iter().any(String::is_empty) => None,
            [table] => Some(Self::new("public", table)),
            [schema, table] => Some(Self::new(schema, table)),
            _ => None,
        }
    }

    /// `schema.table` without quotes, which is what a pattern is matched against.
    pub fn to_unquoted(&self) -> String {
        format!("{}.{}", self.schema, self.table)
    }

    /// Quotes the name as one shell argument, for a command in a mend.
    pub fn to_shell_word(&self) -> String {
        let text = self.to_string();
        if text.contains('"') { format!("'{}'", text.replace('\'', r"'\''")) } else { text }
    }
}

/// Quoted where [`TableName::parse_sql_name`] needs it. State record keys contain this text, so it must not change.
/// It is not for SQL statements, which quote every name.
impl fmt::Display for TableName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quote_part = |part: &str| {
            let is_plain = part.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
            if is_plain { part.to_owned() } else { format!("\"{}\"", part.replace('"', "\"\"")) }
        };
        formatter.pad(&format!("{}.{}", quote_part(&self.schema), quote_part(&self.table)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_as_in_sql() {
        assert_eq!(TableName::parse_sql_name("Orders"), Some(TableName::new("public", "orders")));
        assert_eq!(
            TableName::parse_sql_name(r#""Back.Office"."it's ""x""""#),
            Some(TableName::new("Back.Office", "it's \"x\""))
        );
        for invalid_name in ["", "a.", "a.b.c", "\"open"] {
            assert_eq!(TableName::parse_sql_name(invalid_name), None, "{invalid_name}");
        }
    }

    #[test]
    fn a_shell_word_survives_the_shell() {
        assert_eq!(TableName::new("public", "t_1").to_shell_word(), "public.t_1");
        for name in [TableName::new("Sales", "Order"), TableName::new("a.b", r#"it's "$HOME" \ * `x`"#)] {
            let command = format!("printf '%s' {}", name.to_shell_word());
            let word = std::process::Command::new("sh").args(["-c", &command]).output().unwrap().stdout;
            assert_eq!(TableName::parse_sql_name(str::from_utf8(&word).unwrap()), Some(name));
        }
    }

    #[test]
    fn a_displayed_name_parses_back() {
        for name in [TableName::new("public", "t1"), TableName::new("a.b", "Or\"der")] {
            assert_eq!(TableName::parse_sql_name(&name.to_string()), Some(name));
        }
    }
}
