//! Warns of data that is withheld now and will be sent after `apply`.
//!
//! `policy` finds the recorded rules that the config has lost. This adds the row filters and column lists that the
//! publication loses, which need not have come from the config.

use std::collections::HashMap;

use super::input::PlanInput;
use super::prediction::RunPrediction;
use crate::error::{Error, ErrorCode};
use crate::model::definition::{ColumnDefinition, TableDefinition};
use crate::model::quote::quote_list;
use crate::policy::lost_rules::EnforcedRules;

pub(super) fn list_widening_warnings(input: &PlanInput, prediction: &RunPrediction) -> Vec<Error> {
    let lost_rules = EnforcedRules::from_state(input.stored).find_lost_rules(&prediction.catalog, input.get_config());
    let mut warnings = Vec::from_iter(lost_rules.into_iter().map(|(table, rules)| {
        let cause = format!("the config has lost rules that the pipeline enforces for {table}: {}", rules.join(", "));
        let mend = "to keep them, restore them in the config, or pass the pipeline's --config";
        Error::new(ErrorCode::PlanRemovesRule, cause, mend).with_table(table)
    }));
    // The pipeline may not have seen a rename yet.
    let streamed_records = input.stored.tables.values().filter(|record| !record.left_publication);
    let records_by_oid: HashMap<_, _> = streamed_records.map(|record| (record.definition.oid, record)).collect();
    for planned in prediction.catalog.tables.values() {
        let record = records_by_oid.get(&planned.oid).copied().or(input.stored.tables.get(&planned.name));
        warnings.extend(find_lost_filter(input, planned));
        warnings.extend(record.and_then(|record| find_lost_list_columns(input, &record.definition, planned)));
    }
    warnings
}

fn find_lost_filter(input: &PlanInput, planned: &TableDefinition) -> Option<Error> {
    if !input.is_managed || !planned.expected_filters.is_empty() {
        return None;
    }
    let (tables, name) = (&input.snapshot.tables, &planned.name);
    // A change of `via_partition_root` moves a filter between a root and its partitions.
    let mut related_tables = tables.iter_lineage(&tables[planned.oid]).chain(tables.list_leaves(&tables[planned.oid]));
    let filter = related_tables.find_map(|related| input.filters.current.get(&related.oid))?;
    let cause = format!("{name} loses its filter {}, so all its rows will be sent", filter.text);
    Some(Error::new(ErrorCode::PlanRemovesRule, cause, "to keep the filter, set `where`").with_table(name))
}

/// For a table that returns to the publication, finds the columns that its last column list omitted.
/// `ColumnSelection::list_warnings` does the same for a table that is still published.
fn find_lost_list_columns(input: &PlanInput, stored: &TableDefinition, planned: &TableDefinition) -> Option<Error> {
    if !stored.has_column_list || input.is_published(&input.snapshot.tables[planned.oid]) {
        return None;
    }
    let was_sent = |new: &ColumnDefinition| {
        stored
            .columns
            .iter()
            .any(|old| if stored.oid == planned.oid { old.number == new.number } else { old.name == new.name })
    };
    let names = quote_list(planned.columns.iter().filter(|column| !was_sent(column)).map(|column| &column.name));
    let cause = format!("{names} of {} has been withheld so far, and will be sent", planned.name);
    let warning = Error::new(ErrorCode::PlanRemovesRule, cause, "to keep it withheld, add it to `never`");
    (!names.is_empty()).then(|| warning.with_table(&planned.name))
}
