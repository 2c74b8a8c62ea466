//! Lists the application's DDL statements that a table's column list and row filter make fail.

use super::input::PlanInput;
use crate::model::publication::PublishedColumns;
use crate::model::quote::quote_list;

pub(super) fn list_restrictions(input: &PlanInput, columns: &PublishedColumns) -> Vec<String> {
    let describe_dependency = |names: &str| {
        format!(
            "PostgreSQL refuses ALTER COLUMN TYPE and DROP COLUMN of {names}; \
             DROP COLUMN ... CASCADE removes the table from the publication"
        )
    };
    let (has_filter, needs_identity) = (!columns.filter_columns.is_empty(), input.planned_options.needs_identity());
    let filter_columns = quote_list(&columns.filter_columns);
    let mut restrictions = Vec::new();
    if has_filter {
        restrictions.push(describe_dependency(&format!("{filter_columns}, which the row filter uses")));
    }
    if has_filter && needs_identity {
        restrictions.push(format!("a replica identity without {filter_columns} makes UPDATE and DELETE fail"));
    }
    let Some(column_list) = &columns.column_list else { return restrictions };
    restrictions.push(describe_dependency(&format!("the columns in the column list ({})", quote_list(column_list))));
    restrictions.extend(needs_identity.then(|| {
        "REPLICA IDENTITY FULL, or an identity with a column outside the list, is accepted, \
         and then every UPDATE and DELETE fails"
            .into()
    }));
    restrictions.extend(input.is_managed.then(|| {
        r#"withhold_in = "pgsluice" omits the column list, and pgsluice discards the withheld values"#.into()
    }));
    restrictions
}
