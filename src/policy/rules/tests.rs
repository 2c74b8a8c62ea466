use std::sync::Arc;

use super::binding::RuleTarget;
use super::{RuleBinder, TableRules};
use crate::config::Config;
use crate::error::ErrorCode;
use crate::model::binding::SectionBinding;
use crate::model::row::TableName;

/// Rebuilds the binder from its stored bindings before every call, as a restart of the pipeline does.
struct BinderFixture {
    config: Arc<Config>,
    stored: Vec<SectionBinding>,
}

impl BinderFixture {
    fn new(toml: &str) -> Self {
        Self { config: Arc::new(toml::from_str(toml).unwrap()), stored: Vec::new() }
    }

    fn set_config(&mut self, toml: &str) {
        self.config = Self::new(toml).config;
    }

    /// Each table is its OID, its name and its column names, with `-` for a dropped column.
    fn bind_lineage(&mut self, lineage: &[(u32, &str, &str)]) -> (TableRules, RuleBinder) {
        let names: Vec<_> = lineage.iter().map(|(_, name, _)| TableName::new("public", *name)).collect();
        let targets = lineage.iter().zip(&names).map(|(&(oid, _, columns), name)| RuleTarget {
            oid,
            name,
            columns: (1..).zip(columns.split(' ')).filter(|(_, name)| *name != "-").collect(),
        });
        let mut binder = RuleBinder::new(Arc::clone(&self.config), self.stored.iter());
        let rules = binder.bind_lineage(&targets.collect::<Vec<_>>());
        self.stored.extend(rules.bindings.iter().cloned());
        (rules, binder)
    }

    /// The first table's columns that are sent, with `*` after a masked one.
    fn list_sent_columns(&mut self, lineage: &[(u32, &str, &str)]) -> String {
        let (rules, _) = self.bind_lineage(lineage);
        let sent_columns = lineage[0].2.split(' ').filter(|name| *name != "-").filter_map(|name| {
            let policy = rules.get_column_policy(&self.config, name);
            (!policy.is_withheld).then(|| format!("{name}{}", policy.mask.map_or("", |_| "*")))
        });
        sent_columns.collect::<Vec<_>>().join(" ")
    }
}

#[test]
fn never_and_mask_apply_to_a_renamed_column_and_to_its_former_name() {
    let mut fixture = BinderFixture::new("tables.t = { never = ['ssn'], mask = { card = 'redact' } }");
    assert_eq!(fixture.list_sent_columns(&[(1, "t", "id ssn card")]), "id card*");
    assert_eq!(fixture.list_sent_columns(&[(1, "t", "id tax pan")]), "id pan*");
    assert_eq!(fixture.list_sent_columns(&[(1, "t", "id tax pan ssn card note")]), "id pan* card*");
    assert_eq!(fixture.list_sent_columns(&[(1, "renamed", "id tax pan ssn card note")]), "id pan* card*");
}

#[test]
fn a_withheld_column_stays_withheld_after_a_rename_to_an_allowed_name() {
    let mut fixture = BinderFixture::new("tables.t.columns = ['id', 'city']");
    assert_eq!(fixture.list_sent_columns(&[(1, "t", "id city ssn")]), "id city");
    assert_eq!(fixture.list_sent_columns(&[(1, "t", "id town city")]), "id town");
    assert_eq!(fixture.list_sent_columns(&[(1, "t", "id - city")]), "id");
}

#[test]
fn a_new_column_is_sent_once_the_config_names_it() {
    let mut fixture = BinderFixture::new("tables.t.never = ['ssn']");
    fixture.bind_lineage(&[(1, "t", "id ssn")]);
    assert_eq!(fixture.list_sent_columns(&[(1, "t", "id ssn note")]), "id");
    fixture.set_config("tables.t = { never = ['ssn'], columns = ['id', 'note'] }");
    assert_eq!(fixture.list_sent_columns(&[(1, "t", "id ssn note")]), "id note");
    fixture.set_config("tables.t = {}");
    assert_eq!(fixture.list_sent_columns(&[(1, "t", "id ssn note")]), "id ssn note");
}

#[test]
fn rules_apply_to_a_table_that_takes_the_name() {
    let mut fixture = BinderFixture::new("tables.t.never = ['ssn']");
    fixture.bind_lineage(&[(1, "t", "id ssn")]);
    fixture.bind_lineage(&[(1, "t", "id tax")]);
    assert_eq!(fixture.list_sent_columns(&[(2, "t", "extra tax id")]), "id");
    assert_eq!(fixture.list_sent_columns(&[(1, "t_old", "id tax")]), "id");
}

#[test]
fn a_new_table_without_the_masked_column_is_an_error_but_a_dropped_column_is_not() {
    let mut fixture = BinderFixture::new("tables.t.mask.card = 'hmac'");
    fixture.bind_lineage(&[(1, "t", "id card")]);
    assert!(fixture.bind_lineage(&[(2, "t", "id pan")]).0.find_unmatched_column(&fixture.config).is_some());
    assert!(fixture.bind_lineage(&[(1, "t", "id -")]).0.find_unmatched_column(&fixture.config).is_none());
}

#[test]
fn a_new_partition_inherits_the_column_history_of_its_root() {
    let mut fixture = BinderFixture::new("tables.t.never = ['ssn']");
    fixture.bind_lineage(&[(2, "t_1", "id ssn"), (1, "t", "id ssn")]);
    assert_eq!(fixture.list_sent_columns(&[(3, "t_2", "note tax id"), (1, "t", "id tax note")]), "id");
}

#[test]
fn a_pattern_covers_its_tables_and_unmatched_rules_are_reported() {
    let mut fixture = BinderFixture::new("tables.'user_*'.never = ['ssn', 'Emial']\ntables.gone.never = ['x']");
    assert_eq!(fixture.list_sent_columns(&[(1, "user_eu", "id ssn email")]), "id email");
    let (_, binder) = fixture.bind_lineage(&[(2, "user_us", "id")]);
    let [section_error] = binder.list_unmatched_sections().try_into().unwrap();
    assert_eq!((section_error.code, section_error.table), (ErrorCode::RuleTableUnmatched, Some("public.gone".into())));
    let [column_error] = binder.list_unmatched_columns().try_into().unwrap();
    assert_eq!(column_error.code, ErrorCode::RuleColumnUnmatched);
    assert_eq!(column_error.mend.unwrap(), r#"did you mean "email"?"#);
}
