//! Rereads rows by key and tenant, for the unchanged TOAST values that their updates did not include.

use futures_util::future::try_join;
use tokio_postgres::types::Type;

use super::TableReader;
use super::copy::CopyResult;
use crate::error::{Error, ErrorCode, Result};
use crate::model::lsn::Lsn;
use crate::model::quote::{quote_bytes, quote_ident, quote_table};
use crate::model::row::Cell;
use crate::model::snapshot::Snapshot;
use crate::model::table_read::{RereadRequest, RereadRow, build_oversized_row_error};
use crate::postgres::codec::copy_text::split_row;
use crate::postgres::position::read_position;
use crate::postgres::wal;

impl TableReader {
    /// For each of the first `key_count` keys, its row unless that is deleted or filtered out, and an LSN after
    /// every commit that the read saw. None if the caller must retry with fewer keys.
    pub async fn reread_rows(
        &mut self,
        request: &RereadRequest,
        key_count: usize,
    ) -> Result<Option<(Vec<Option<RereadRow>>, Snapshot, Lsn)>> {
        let mut parses_containers = true;
        let (read, mut text) = loop {
            let read = self.begin_read(&request.definition, None, &request.required_xids, None).await?;
            // These rows were just written, so they are cached. By default the planner would scan a medium-sized table.
            let prefer_index = self.sql.batch_execute("SET LOCAL random_page_cost = 0.1");
            let query = build_query(request, key_count, &read.filter, parses_containers);
            let columns = request.columns.iter().map(|&column| Some(&request.definition.columns[column]));
            let copy = self.copy_rows(&query, std::iter::once(None).chain(columns), key_count == 1);
            match try_join(prefer_index, copy).await.map(|((), result)| result) {
                Ok(CopyResult::Rows { text, .. }) => break (read, text),
                Ok(CopyResult::OversizedRow { row_bytes }) if key_count == 1 => {
                    let max_record_bytes = self.row_limit.max_record_bytes;
                    return Err(build_oversized_row_error(&request.definition.name, row_bytes, max_record_bytes));
                }
                Err(error) if !is_invalid_key_error(&error) => return Err(error.into()),
                // A stored key can violate a NOT VALID domain inside its type. Only its text can find that row.
                Err(_) if parses_containers && request.definition.key.iter().any(|part| part.is_container) => {
                    self.sql.batch_execute("ROLLBACK").await?;
                    parses_containers = false;
                }
                // No row can have any other key that its type rejects, for example after an enum label was renamed.
                Err(_) if key_count == 1 => break (read, Vec::new()),
                Ok(CopyResult::TooLarge | CopyResult::OversizedRow { .. }) | Err(_) => return Ok(None),
            }
        };
        let mut rows = vec![None; key_count];
        let (mut rest, mut cells) = (text.as_mut_slice(), Vec::new());
        while split_row(&mut rest, &mut cells)? {
            let row = cells.first().and_then(|index| rows.get_mut(index.as_str()?.parse::<usize>().ok()?));
            let values =
                cells.iter().skip(1).map(|cell| if let Cell::Text(text) = cell { Some(text.to_vec()) } else { None });
            *row.ok_or_else(|| {
                Error::without_mend(
                    ErrorCode::PostgresProtocolError,
                    format!("a reread of {key_count} keys returned a row with an invalid key index"),
                )
            })? = Some(values.collect());
        }
        let end_lsn = self.lsn_cache.get_end_lsn(&read.snapshot, read.insert_lsn);
        if read.durable_lsn < end_lsn {
            wal::wait_for_flush(&self.sql, end_lsn).await?;
        }
        if !rows.contains(&None) {
            return Ok(Some((rows, read.snapshot, end_lsn)));
        }
        // A partition's TRUNCATE also empties it for older snapshots, so only a later one is sure to see the removal.
        Ok(Some((rows, read_position(&self.sql).await?.0, end_lsn)))
    }
}

/// Whether a key's text is not valid input for its type. Such an error points at the literal, while one from computing
/// the row filter has no position.
fn is_invalid_key_error(error: &tokio_postgres::Error) -> bool {
    let is_value_error = |code: &str| ["22", "23", "P0"].iter().any(|class| code.starts_with(class));
    error.as_db_error().is_some_and(|db_error| db_error.position().is_some() && is_value_error(db_error.code().code()))
}

/// Selects each key's index in `request.keys` and the requested columns of its row.
///
/// The index's operators find the candidates. The text of the key and of the tenant then decides, as it does for a
/// record's key and topic, because an operator can treat `1.0` and `1.00`, or `a` and `A`, as equal.
///
/// No type is named, since that takes USAGE on its schema. The first row of the list gives the literals their types.
fn build_query(request: &RereadRequest, key_count: usize, filter: &str, parses_containers: bool) -> String {
    let table = &request.definition;
    let source = format!("{} {}", if table.is_partitioned { "" } else { "ONLY" }, quote_table(&table.name));
    let quote_column = |column: usize| quote_ident(&table.columns[column].name);
    // CASE resolves a domain to its base type: a domain over an enum has no `=`, and rows may violate a constraint.
    let select_base_value = |column| format!("CASE WHEN true THEN {} END", quote_column(column));

    // For each column of the list after the first: its type, its part of the key, and its condition.
    let (mut types, mut part_indexes, mut conditions) = (Vec::new(), Vec::new(), Vec::new());
    let mut selected = Vec::new();
    let keys = &request.keys[..key_count];
    for (index, part) in table.key.iter().enumerate() {
        // Text that is not UTF-8 cannot be a literal, and of the types that can hold it only `"char"` can be named.
        let is_char = table.columns[part.column_index].base_type_oid == Type::CHAR.oid();
        let has_invalid_text = !is_char && keys.iter().any(|key| str::from_utf8(&key[index]).is_err());
        if (part.is_container && !parses_containers) || has_invalid_text {
            continue;
        }
        let collate = part.collation.as_ref().map_or_else(String::new, |collation| format!("COLLATE {collation}"));
        selected.push(format!("{} AS key{index}", select_base_value(part.column_index)));
        conditions.push(format!(
            "t.key{index} {collate} {} requested.column{}",
            part.equality_operator,
            types.len() + 2
        ));
        types.push(format!("(SELECT {} FROM {source} LIMIT 0)", select_base_value(part.column_index)));
        part_indexes.push((index, if is_char { r#"::"char""# } else { "" }));
    }
    for (index, column) in table.key.iter().map(|part| part.column_index).chain(table.tenant_index).enumerate() {
        // Unlike a cast, `concat` gives the text that the stream has.
        let name = quote_column(column);
        selected.push(format!(r#"CASE WHEN num_nulls({name}) = 0 THEN concat({name}) END COLLATE "C" AS text{index}"#));
        let equals = if index < table.key.len() { "=" } else { "IS NOT DISTINCT FROM" };
        conditions.push(format!("t.text{index} {equals} requested.column{}", types.len() + 2));
        types.push("NULL::text".into());
        part_indexes.push((index, ""));
    }
    let columns = request.columns.iter().enumerate();
    selected.extend(columns.map(|(index, &column)| format!("{} AS value{index}", quote_column(column))));

    let rows = keys.iter().enumerate().map(|(index, key)| {
        let literals = part_indexes
            .iter()
            .map(|&(part, cast)| key.get(part).map_or_else(|| "NULL".into(), |text| quote_bytes(text) + cast));
        format!("({index}, {})", Vec::from_iter(literals).join(", "))
    });
    format!(
        "SELECT requested.column1, {values} FROM (VALUES (NULL, {types}), {rows}) requested
         JOIN (SELECT {selected} FROM {source} WHERE {filter}) t ON {conditions}",
        values = Vec::from_iter((0..request.columns.len()).map(|index| format!("t.value{index}"))).join(", "),
        types = types.join(", "),
        rows = Vec::from_iter(rows).join(", "),
        selected = selected.join(", "),
        conditions = conditions.join(" AND "),
    )
}
