//! A table's pause, the error that it shows, and the offer of one in an error that blocks the pipeline.

use super::row::TableName;
use crate::error::{Error, ErrorCode, ErrorKind};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TablePause {
    /// The pause has interrupted or deferred a resync, so a differential repair does not suffice.
    pub needs_reload: bool,
}

/// The cause does not name the table.
pub fn build_paused_error(table: &TableName) -> Error {
    let mend = format!("run `pgsluice resume {}`", table.to_shell_word());
    Error::new(ErrorCode::TablePaused, "it is paused", mend).with_table(table)
}

/// Returns the table whose pause would end `error`.
pub fn find_pausable_table(error: &Error) -> Option<TableName> {
    // A section that matches no table may be a misspelling that leaves any table unprotected.
    let is_pausable = error.kind != ErrorKind::Transient && error.code != ErrorCode::RuleTableUnmatched;
    TableName::parse_sql_name(error.table.as_deref().filter(|_| is_pausable)?)
}

/// Appends `pause` to the mend of an error that blocks the pipeline because of one table.
pub fn add_pause_offer(error: Error) -> Error {
    let Some(table) = find_pausable_table(&error) else { return error };
    let offer = format!("to let the other tables continue meanwhile, run `pgsluice pause {}`", table.to_shell_word());
    let mend =
        error.mend.as_ref().map_or_else(|| offer.clone(), |mend| format!("{}; {offer}", mend.trim_end_matches(';')));
    error.with_mend(mend)
}

/// Kafka and the registry know only topics and subjects. If the cause of `error` names those of exactly one table,
/// this returns `error` with that table. `topics` pairs each topic or subject prefix with its table.
pub fn attribute_error_to_table<'a>(error: Error, topics: impl Iterator<Item = (&'a str, &'a TableName)>) -> Error {
    if error.table.is_some() || error.kind == ErrorKind::Transient {
        return error;
    }
    let words = error.cause.split(|character: char| !character.is_ascii_alphanumeric() && !"._-".contains(character));
    let words: Vec<_> = words.collect();
    let is_named =
        |topic: &str| words.iter().any(|word| matches!(word.strip_prefix(topic), Some("" | "-key" | "-value")));
    let mut tables = topics.filter(|(topic, _)| is_named(topic)).map(|(_, table)| table);
    match tables.next().filter(|&first| tables.all(|table| table == first)) {
        Some(table) => error.with_table(table),
        None => error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_error_that_names_one_table_offers_a_pause() {
        let (item, other) = (TableName::new("Sales", "item"), TableName::new("public", "item2"));
        let get_mend = |code, cause: &str| {
            let topics = [("p.item", &item), ("p.item2", &other)].into_iter();
            add_pause_offer(attribute_error_to_table(Error::without_mend(code, cause), topics)).mend
        };
        for cause in ["cannot write to topic p.item: too large", "subject \"p.item-value\" is read-only"] {
            assert!(get_mend(ErrorCode::RecordTooLarge, cause).unwrap().ends_with("`pgsluice pause '\"Sales\".item'`"));
        }
        assert_eq!(get_mend(ErrorCode::TopicNotCreated, "p.item, p.item2 do not exist"), None);
        assert_eq!(get_mend(ErrorCode::RecordTooLarge, "cannot write to topic p.outbox"), None);
        assert_eq!(get_mend(ErrorCode::KafkaUnavailable, "cannot write to topic p.item"), None);
    }
}
