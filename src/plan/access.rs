//! Lists the minimal privileges that `apply` and `run` require, in PostgreSQL and in Kafka.

use std::collections::{BTreeSet, HashSet};

use super::input::PlanInput;
use super::steps::PlanSteps;
use super::table_plan::TablePlan;
use crate::client::publication::grants::{Grant, RolePrivileges, TableRead, format_replication_grant};
use crate::error::{Error, ErrorCode, Result};
use crate::model::delivery_mode::DeliveryMode;
use crate::model::quote::quote_ident;
use crate::policy::list_event_topics;
use crate::postgres::SqlConnection;
use crate::registry::SCHEMAS_TOPIC;

#[derive(Default)]
pub struct RequiredAccess {
    /// GRANT statements for the session's role.
    pub(super) apply_grants: Vec<String>,
    /// GRANT statements for the pipeline's role.
    pub(super) run_grants: Vec<String>,
    /// The statements in `apply_grants` and `run_grants` whose privilege the role does not hold.
    pub(super) missing_grants: BTreeSet<String>,
    /// The objects that `apply` alters and the session's role does not own. No grant is proposed for them, because
    /// membership in the owner's role would allow far more.
    pub(super) unowned_objects: Vec<UnownedObject>,
    pub(super) kafka_acls: Vec<KafkaAcl>,
}

pub(super) struct UnownedObject {
    pub object: String,
    pub owner: String,
}

pub(super) struct KafkaAcl {
    pub resource: &'static str,
    pub name: String,
    pub is_prefix: bool,
    pub operations: Vec<&'static str>,
}

impl RequiredAccess {
    pub(super) async fn read_access(
        sql: &SqlConnection,
        input: &PlanInput<'_>,
        tables: &[TablePlan],
        steps: &PlanSteps,
        role: Option<&str>,
    ) -> Result<Self> {
        let session_privileges = RolePrivileges::read_privileges(sql, None, &input.snapshot.tables).await?;
        let role_privileges = if role.is_some() {
            Some(RolePrivileges::read_privileges(sql, role, &input.snapshot.tables).await?)
        } else {
            None
        };
        let run_grants =
            list_run_grants(sql, input, tables, role_privileges.as_ref().unwrap_or(&session_privileges)).await?;
        let apply_grants = list_apply_grants(input, steps, &session_privileges);
        let missing =
            apply_grants.iter().chain(&run_grants).filter(|grant| !grant.is_held).map(|grant| grant.statement.clone());
        Ok(Self {
            missing_grants: missing.collect(),
            apply_grants: list_distinct_statements(apply_grants),
            run_grants: list_distinct_statements(run_grants),
            unowned_objects: list_unowned_objects(input, steps),
            kafka_acls: list_kafka_acls(input, tables),
        })
    }

    /// Returns the reasons why PostgreSQL would refuse the steps to the session's role.
    pub fn list_apply_errors(&self) -> Vec<Error> {
        let alternative = "have the owner run the output of `pgsluice plan --sql`";
        let missing_grants: Vec<_> =
            self.apply_grants.iter().filter(|grant| self.missing_grants.contains(*grant)).cloned().collect();
        let privilege_error = (!missing_grants.is_empty()).then(|| {
            let mend = format!("{} or {alternative}", missing_grants.join(" "));
            Error::new(ErrorCode::PrivilegeMissing, "the connected role lacks privileges that `apply` requires", mend)
        });
        let ownership_error = self.unowned_objects.first().map(|UnownedObject { object, owner }| {
            let remainder = match self.unowned_objects.len() - 1 {
                0 => String::new(),
                count => format!(", and {count} more that `pgsluice plan` lists"),
            };
            Error::new(
                ErrorCode::ObjectNotOwned,
                format!(
                    "the connected role does not own what `apply` alters: {object} (owner {}){remainder}",
                    quote_ident(owner)
                ),
                format!("run `pgsluice apply` as the owner, or {alternative}"),
            )
        });
        privilege_error.into_iter().chain(ownership_error).collect()
    }
}

fn list_distinct_statements(grants: Vec<Grant>) -> Vec<String> {
    let mut seen_statements = HashSet::new();
    grants
        .into_iter()
        .map(|grant| grant.statement)
        .filter(|statement| seen_statements.insert(statement.clone()))
        .collect()
}

fn list_apply_grants(input: &PlanInput, steps: &PlanSteps, privileges: &RolePrivileges) -> Vec<Grant> {
    let build_schema_grant =
        |privilege, oid: &u32| privileges.build_schema_grant(privilege, &input.snapshot.tables[*oid].name.schema);
    let database = input.snapshot.publication.is_none().then(|| privileges.build_database_grant("CREATE"));
    let usage = steps.changed_tables.union(&steps.altered_tables).map(|oid| build_schema_grant("USAGE", oid));
    database
        .into_iter()
        .chain(usage)
        .chain(steps.indexed_tables.iter().map(|oid| build_schema_grant("CREATE", oid)))
        .collect()
}

fn list_unowned_objects(input: &PlanInput, steps: &PlanSteps) -> Vec<UnownedObject> {
    let publication =
        input.snapshot.publication.iter().filter(|publication| !publication.is_owned && !steps.publication.is_empty());
    let publication =
        publication.map(|publication| (format!("publication {}", quote_ident(&publication.name)), &publication.owner));
    let tables = steps.altered_tables.iter().map(|&oid| &input.snapshot.tables[oid]).filter(|table| !table.is_owned);
    let objects = publication.chain(tables.map(|table| (format!("table {}", table.name), &table.owner)));
    objects.map(|(object, owner)| UnownedObject { object, owner: owner.clone() }).collect()
}

async fn list_run_grants(
    sql: &SqlConnection,
    input: &PlanInput<'_>,
    tables: &[TablePlan],
    privileges: &RolePrivileges,
) -> Result<Vec<Grant>> {
    let build_table_read = |planned: &TablePlan| {
        let sent = planned.columns.iter().filter(|column| column.disposition.is_sent());
        let (table, sent_columns) =
            (&input.snapshot.tables[planned.oid], Vec::from_iter(sent.map(|sent| sent.name.clone())));
        TableRead {
            table,
            has_withheld_columns: planned.is_closed_to_new_columns || sent_columns.len() < planned.columns.len(),
            sent_columns,
            filter_columns: planned.filter_columns.clone(),
            reread_key: if planned.may_reread { planned.key.clone() } else { Vec::new() },
            uses_partition_bounds: table.is_partitioned,
        }
    };
    let reads: Vec<_> = tables.iter().map(build_table_read).collect();
    let replication = Grant {
        privilege: "REPLICATION".into(),
        statement: format_replication_grant(&privileges.quoted_role, input.session.is_rds),
        is_held: privileges.can_replicate,
    };
    let read_grants = privileges.list_read_grants(sql, &reads).await?.into_iter().flatten();
    Ok([replication, privileges.build_database_grant("CONNECT")].into_iter().chain(read_grants).collect())
}

fn list_kafka_acls(input: &PlanInput, tables: &[TablePlan]) -> Vec<KafkaAcl> {
    let (config, name) = (input.get_config(), &input.pipeline.name);
    let build_topic_acl = |name: &str, is_prefix, allows_delete: bool| {
        let mut operations = vec!["Describe", "DescribeConfigs", "Read", "Write"];
        operations
            .extend(config.topics.create.then_some("Create").into_iter().chain(allows_delete.then_some("Delete")));
        KafkaAcl { resource: "topic", name: name.into(), is_prefix, operations }
    };
    let prefix = format!("{name}.");
    let event_topics = list_event_topics(config);
    let topics = tables.iter().map(|table| &table.topic).chain(&event_topics);
    let other_topics: BTreeSet<_> = (topics.filter(|topic| !topic.starts_with(&prefix)))
        .map(|topic| topic.split_once('{').map_or((&**topic, false), |(start, _)| (start, true)))
        .collect();
    let mut acls = vec![build_topic_acl(&prefix, true, true)];
    acls.extend(other_topics.into_iter().map(|(name, is_prefix)| build_topic_acl(name, is_prefix, true)));
    let mut table_options = config.tables.values().map(|table| config.get_message_options(table));
    let uses_registry = config.messages.uses_registry() || table_options.any(|options| options.uses_registry());
    acls.extend((uses_registry && config.registry.url.is_none()).then(|| build_topic_acl(SCHEMAS_TOPIC, false, false)));
    acls.extend((config.kafka.delivery == DeliveryMode::Transactional).then(|| KafkaAcl {
        resource: "transactional id",
        name: name.clone(),
        is_prefix: false,
        operations: vec!["Describe", "Write"],
    }));
    acls
}
