//! The output of `plan --json`.
//!
//! Every key and value is public interface, so these types are separate from the ones that they describe.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::access::RequiredAccess;
use super::build::PublicationPlan;
use super::effect::PredictedTransition;
use super::steps::PlanStep;
use super::table_plan::{ColumnDisposition, ColumnPlan, TableChange, TablePlan};
use crate::client::report::ErrorReport;

#[derive(Serialize)]
pub struct PlanReport<'a> {
    publication: &'a str,
    exists: bool,
    publish: &'a [&'static str],
    via_partition_root: bool,
    tables: Vec<TablePlanReport<'a>>,
    dropped: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    excluded: Vec<String>,
    outbox: &'a [String],
    steps: StepsReport<'a>,
    drops_rules: bool,
    problems: Vec<ErrorReport>,
    warnings: Vec<ErrorReport>,
    access: AccessReport<'a>,
}

#[derive(Serialize)]
struct TablePlanReport<'a> {
    table: String,
    change: &'static str,
    columns: Vec<ColumnPlanReport<'a>>,
    bridge_because: Option<&'static str>,
    closed: bool,
    filter: Option<&'a str>,
    rows: Option<u64>,
    matching_rows: Option<u64>,
    key: &'a [String],
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    partition_by: &'a [String],
    topic: &'a str,
    constants: &'a BTreeMap<String, String>,
    archive: Option<&'static str>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    inexact: &'a [&'static str],
    restrictions: &'a [String],
    transition: &'static str,
    effect: Option<&'a str>,
}

#[derive(Serialize)]
struct ColumnPlanReport<'a> {
    name: &'a str,
    fate: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    mask: Option<String>,
}

#[derive(Serialize)]
struct StepsReport<'a> {
    indexes: Vec<StepReport<'a>>,
    publication: Vec<StepReport<'a>>,
    identities: Vec<StepReport<'a>>,
}

#[derive(Serialize)]
struct StepReport<'a> {
    sql: &'a str,
    lock: Option<&'a str>,
}

#[derive(Serialize)]
struct AccessReport<'a> {
    apply: &'a [String],
    run: &'a [String],
    missing: &'a BTreeSet<String>,
    not_owned: Vec<OwnershipReport<'a>>,
    kafka: Vec<AclReport<'a>>,
}

#[derive(Serialize)]
struct OwnershipReport<'a> {
    object: &'a str,
    owner: &'a str,
}

#[derive(Serialize)]
struct AclReport<'a> {
    resource: &'static str,
    name: &'a str,
    prefixed: bool,
    operations: &'a [&'static str],
}

impl<'a> From<&'a PublicationPlan> for PlanReport<'a> {
    fn from(plan: &'a PublicationPlan) -> Self {
        let convert_steps = |steps: &'a [PlanStep]| {
            steps.iter().map(|step| StepReport { sql: &step.sql, lock: step.lock.as_deref() }).collect()
        };
        Self {
            publication: &plan.publication_name,
            exists: plan.exists,
            publish: &plan.operations,
            via_partition_root: plan.via_partition_root,
            tables: plan.tables.iter().map(TablePlanReport::from).collect(),
            dropped: plan.dropped_tables.iter().map(ToString::to_string).collect(),
            excluded: plan.excluded_tables.iter().map(ToString::to_string).collect(),
            outbox: &plan.outbox_prefixes,
            steps: StepsReport {
                indexes: convert_steps(&plan.steps.indexes),
                publication: convert_steps(&plan.steps.publication),
                identities: convert_steps(&plan.steps.identities),
            },
            drops_rules: plan.drops_rules,
            problems: plan.diagnostics.errors.iter().map(ErrorReport::from).collect(),
            warnings: plan.diagnostics.warnings.iter().map(ErrorReport::from).collect(),
            access: AccessReport::from(&plan.access),
        }
    }
}

impl<'a> From<&'a TablePlan> for TablePlanReport<'a> {
    fn from(table: &'a TablePlan) -> Self {
        Self {
            table: table.table.to_string(),
            change: match table.change {
                TableChange::Added => "added",
                TableChange::Changed => "changed",
                TableChange::Unchanged => "unchanged",
            },
            columns: table.columns.iter().map(ColumnPlanReport::from).collect(),
            bridge_because: table.pgsluice_withholding_reason,
            closed: table.is_closed_to_new_columns,
            filter: table.filter.as_deref(),
            rows: table.row_count,
            matching_rows: table.matching_row_count,
            key: &table.key,
            partition_by: &table.partition_columns,
            topic: &table.topic,
            constants: &table.constants,
            archive: table.archive,
            inexact: &table.exactness_limits,
            restrictions: &table.restrictions,
            transition: match table.transition {
                PredictedTransition::None => "none",
                PredictedTransition::Load => "load",
                PredictedTransition::Repair => "repair",
                PredictedTransition::Stale => "stale",
                PredictedTransition::Blocked => "blocked",
                PredictedTransition::Unknown => "unknown",
            },
            effect: table.effect.as_deref(),
        }
    }
}

impl<'a> From<&'a ColumnPlan> for ColumnPlanReport<'a> {
    fn from(column: &'a ColumnPlan) -> Self {
        let (fate, mask) = match column.disposition {
            ColumnDisposition::Sent => ("leaves", None),
            ColumnDisposition::Masked(mask) => ("masked", Some(mask.to_string())),
            ColumnDisposition::KeyOnly => ("key_only", None),
            ColumnDisposition::WithheldByServer => ("withheld_by_server", None),
            ColumnDisposition::WithheldByPgsluice => ("withheld_by_bridge", None),
        };
        Self { name: &column.name, fate, mask }
    }
}

impl<'a> From<&'a RequiredAccess> for AccessReport<'a> {
    fn from(access: &'a RequiredAccess) -> Self {
        let not_owned = access
            .unowned_objects
            .iter()
            .map(|unowned| OwnershipReport { object: &unowned.object, owner: &unowned.owner });
        let acls = access.kafka_acls.iter().map(|acl| AclReport {
            resource: acl.resource,
            name: &acl.name,
            prefixed: acl.is_prefix,
            operations: &acl.operations,
        });
        Self {
            apply: &access.apply_grants,
            run: &access.run_grants,
            missing: &access.missing_grants,
            not_owned: not_owned.collect(),
            kafka: acls.collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::{Error, ErrorCode};
    use crate::model::mask::Mask;
    use crate::model::row::TableName;
    use crate::plan::access::{KafkaAcl, UnownedObject};
    use crate::plan::diagnostics::PlanDiagnostics;
    use crate::plan::steps::PlanSteps;

    fn build_minimal_table(change: TableChange, transition: PredictedTransition) -> TablePlan {
        TablePlan {
            oid: 16384,
            table: TableName::new("public", "item"),
            change,
            columns: Vec::new(),
            pgsluice_withholding_reason: None,
            is_closed_to_new_columns: false,
            filter: None,
            filter_columns: Vec::new(),
            may_reread: false,
            row_count: None,
            matching_row_count: None,
            key: Vec::new(),
            partition_columns: Vec::new(),
            topic: "shop.public.item".into(),
            constants: BTreeMap::new(),
            archive: None,
            exactness_limits: Vec::new(),
            restrictions: Vec::new(),
            transition,
            effect: None,
        }
    }

    fn build_full_table() -> TablePlan {
        let columns = [
            ("id", ColumnDisposition::Sent),
            ("card", ColumnDisposition::Masked(Mask::Last(4))),
            ("ssn", ColumnDisposition::WithheldByServer),
            ("region", ColumnDisposition::WithheldByPgsluice),
        ];
        TablePlan {
            columns: columns.map(|(name, disposition)| ColumnPlan { name: name.into(), disposition }).into(),
            pgsluice_withholding_reason: Some("reason"),
            is_closed_to_new_columns: true,
            filter: Some("id > 0".into()),
            row_count: Some(100),
            matching_row_count: Some(50),
            key: vec!["id".into()],
            constants: [("shard".into(), "a".into())].into(),
            archive: Some("archive choice"),
            exactness_limits: Vec::new(),
            restrictions: vec!["restriction".into()],
            effect: Some("effect".into()),
            ..build_minimal_table(TableChange::Changed, PredictedTransition::Repair)
        }
    }

    #[test]
    fn every_key_and_value_matches_the_golden_file() {
        let build_step =
            |sql: &str, lock: Option<&str>| vec![PlanStep { sql: sql.into(), lock: lock.map(String::from) }];
        let plan = PublicationPlan {
            publication_name: "pub".into(),
            exists: true,
            operations: vec!["insert", "update"],
            via_partition_root: false,
            tables: vec![
                build_full_table(),
                build_minimal_table(TableChange::Added, PredictedTransition::Load),
                build_minimal_table(TableChange::Changed, PredictedTransition::Stale),
                build_minimal_table(TableChange::Changed, PredictedTransition::Blocked),
                build_minimal_table(TableChange::Unchanged, PredictedTransition::None),
                build_minimal_table(TableChange::Unchanged, PredictedTransition::Unknown),
            ],
            dropped_tables: vec![TableName::new("public", "Old")],
            excluded_tables: Vec::new(),
            outbox_prefixes: vec!["orders".into()],
            steps: PlanSteps {
                indexes: build_step("CREATE UNIQUE INDEX", Some("lock")),
                publication: build_step("ALTER PUBLICATION", None),
                identities: build_step("ALTER TABLE", None),
                ..PlanSteps::default()
            },
            drops_rules: true,
            diagnostics: PlanDiagnostics {
                errors: vec![Error::new(ErrorCode::FilterInvalid, "cause", "mend").with_table("public.item")],
                warnings: vec![Error::new(ErrorCode::PlanRemovesRule, "cause", "mend")],
                ..PlanDiagnostics::default()
            },
            access: RequiredAccess {
                apply_grants: vec!["GRANT CREATE".into()],
                run_grants: vec!["GRANT SELECT".into()],
                missing_grants: ["GRANT SELECT".into()].into(),
                unowned_objects: vec![UnownedObject { object: "table public.item".into(), owner: "app".into() }],
                kafka_acls: vec![KafkaAcl {
                    resource: "topic",
                    name: "shop.".into(),
                    is_prefix: true,
                    operations: vec!["Read"],
                }],
            },
        };
        let actual = serde_json::to_string_pretty(&PlanReport::from(&plan)).unwrap();
        assert_eq!(actual, include_str!("../../tests/fixtures/golden/plan.json").trim_end());
    }
}
