//! The preflight checks, whose mends are executed verbatim, and the creation of a publication.

use pgsluice::client::preflight;
use pgsluice::client::preflight::PreflightOptions;
use pgsluice::client::publication::create;
use pgsluice::error::{Error, ErrorCode, ErrorKind};
use pgsluice::model::row::TableName;
use pgsluice::postgres::ConnectOptions;

use crate::servers::{ScratchDatabase, ScratchServer, open_connection, wait_until};

const OPTIONS: PreflightOptions = PreflightOptions {
    slot_name: "s",
    publication_name: "p",
    allows_unbounded_wal: false,
    is_slot_temporary: false,
    creates_publication: false,
};

#[track_caller]
fn assert_errors(errors: &[Error], expected: &[(ErrorCode, &str)]) {
    let is_each_matched = errors
        .iter()
        .zip(expected)
        .all(|(error, (code, text))| error.code == *code && error.to_string().contains(text));
    assert!(errors.len() == expected.len() && is_each_matched, "{errors:#?}");
}

#[tokio::test]
async fn reports_every_error_at_once() {
    let server = ScratchServer::initialize_cluster().await;
    let settings = "max_replication_slots = 0\nmax_wal_senders = 0\nsynchronous_commit = local";
    server.start_server(&format!("{settings}\nsynchronous_standby_names = 'FIRST 1 (one, PGsluice)'"), "");
    open_connection(&server.build_socket_conninfo("postgres"))
        .await
        .batch_execute("CREATE USER app; CREATE PUBLICATION other")
        .await
        .unwrap();
    assert_errors(
        &preflight::run_preflight(&open_connection(&server.build_socket_conninfo("app")).await, &OPTIONS, async {
            false
        })
        .await
        .unwrap(),
        &[
            (ErrorCode::LogicalDecodingDisabled, "wal_level = logical"),
            (ErrorCode::SynchronousStandbyMatched, "another application_name"),
            (ErrorCode::ReplicationLimitReached, "max_replication_slots = 10"),
            (ErrorCode::ReplicationLimitReached, "max_wal_senders = 10"),
            (ErrorCode::WalRetentionUnbounded, "max_slot_wal_keep_size"),
            (ErrorCode::PrivilegeMissing, "ALTER ROLE \"app\" REPLICATION"),
            (ErrorCode::PublicationMissing, "\"other\""),
        ],
    );
}

#[tokio::test]
async fn each_error_disappears_when_its_cause_is_fixed() {
    let server = ScratchServer::initialize_cluster().await;
    server.start_server("wal_level = logical\nmax_replication_slots = 1", "");
    let admin = open_connection(&server.build_socket_conninfo("postgres")).await;
    let execute_sql = async |statements: &str| admin.batch_execute(statements).await.unwrap();
    execute_sql("CREATE USER app; CREATE ROLE rds_replication; CREATE PUBLICATION p").await;
    let app = open_connection(&server.build_socket_conninfo("app")).await;
    let run_preflight = async |options| preflight::run_preflight(&app, &options, async { false }).await.unwrap();

    let refusal = ConnectOptions::from_connection_string(&server.build_socket_conninfo("app"))
        .unwrap()
        .connect_replication()
        .await
        .err()
        .unwrap();
    assert!(refusal.kind == ErrorKind::Definite && refusal.to_string().contains("REPLICATION"), "{refusal}");
    execute_sql(run_preflight(OPTIONS).await[1].mend.as_ref().unwrap()).await;
    assert_errors(&run_preflight(OPTIONS).await, &[(ErrorCode::WalRetentionUnbounded, "max_slot_wal_keep_size")]);
    assert_errors(&run_preflight(PreflightOptions { is_slot_temporary: true, ..OPTIONS }).await, &[]);
    assert_errors(&run_preflight(PreflightOptions { allows_unbounded_wal: true, ..OPTIONS }).await, &[]);
    execute_sql("SELECT pg_create_physical_replication_slot('s')").await;
    assert_errors(&run_preflight(OPTIONS).await, &[(ErrorCode::SlotNameTaken, "another --name")]);
    execute_sql("SELECT pg_drop_replication_slot('s'), pg_create_logical_replication_slot('s', 'pgoutput')").await;
    assert_errors(&run_preflight(OPTIONS).await, &[]);

    execute_sql("CREATE TABLE public.t (); ALTER PUBLICATION p ADD TABLE public.t").await;
    execute_sql("ALTER SYSTEM SET synchronous_standby_names = '*'").await;
    execute_sql("SELECT pg_reload_conf()").await;
    wait_until(&app, "SELECT current_setting('synchronous_standby_names') = '*'").await;
    assert_errors(
        &run_preflight(OPTIONS).await,
        &[
            (ErrorCode::SynchronousStandbyMatched, "in place of *"),
            (ErrorCode::PublicationBreaksWrites, "no replica identity"),
        ],
    );
}

#[tokio::test]
async fn load_grants_suffice_and_cover_only_published_columns() {
    let server = ScratchServer::initialize_cluster().await;
    server.start_server("wal_level = logical", "");
    let admin = open_connection(&server.build_socket_conninfo("postgres")).await;
    let has_column_lists = admin.get_major_version() >= 15;
    let (listed_clauses, root_clauses) =
        if has_column_lists { ("(id) WHERE (region = 'eu')", "(id)") } else { ("", "") };
    let setup = format!(
        r#"CREATE USER app; CREATE SCHEMA "Back Office"; SET search_path = "Back Office";
           CREATE TABLE listed (id int, gone int, region text, secret text); ALTER TABLE listed DROP gone;
           CREATE TABLE root (id int) PARTITION BY LIST (id); CREATE TABLE leaf PARTITION OF root DEFAULT;
           CREATE TABLE row_secured (id int); ALTER TABLE row_secured ENABLE ROW LEVEL SECURITY;
           CREATE PUBLICATION p FOR TABLE listed {listed_clauses}, root {root_clauses}, row_secured WITH (publish_via_partition_root)"#
    );
    admin.batch_execute(&setup).await.unwrap();
    let app = open_connection(&server.build_socket_conninfo("app")).await;
    let errors = preflight::find_unreadable_tables(&app, "p", |_, _| false).await.unwrap();
    assert_eq!(errors.iter().map(|(name, _)| &name.table).collect::<Vec<_>>(), ["listed", "root", "row_secured"]);

    for (_, error) in errors {
        admin.batch_execute(&error.mend.unwrap()).await.unwrap();
    }
    assert_eq!(preflight::find_unreadable_tables(&app, "p", |_, _| false).await.unwrap(), []);
    let load_queries = r#"SET search_path = "Back Office";
                  SELECT ctid, id, region FROM listed; SELECT ctid, tableoid, id FROM root; TABLE row_secured"#;
    app.batch_execute(load_queries).await.unwrap();
    assert_eq!(app.batch_execute("SELECT secret FROM listed").await.is_err(), has_column_lists);

    admin.batch_execute("ALTER ROLE app NOBYPASSRLS").await.unwrap();
    let row_security_error = Error::from(app.batch_execute("TABLE row_secured").await.unwrap_err());
    assert!(row_security_error.to_string().contains("BYPASSRLS"), "{row_security_error}");
    let errors = create::create_publication(&app, "q", &[TableName::new("Back Office", "root")]).await.unwrap();
    assert_errors(
        &errors,
        &[(ErrorCode::PrivilegeMissing, "GRANT CREATE ON DATABASE"), (ErrorCode::ObjectNotOwned, "does not own")],
    );
}

#[tokio::test]
async fn creates_a_publication_only_if_no_write_would_fail() {
    let db = ScratchDatabase::create_database().await;
    db.execute_sql(
        r#"CREATE TABLE "Or""der" (id int PRIMARY KEY); CREATE TABLE child () INHERITS ("Or""der");
           CREATE TABLE root (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE leaf PARTITION OF root DEFAULT;
           CREATE TABLE keyless_root (id int) PARTITION BY LIST (id); CREATE VIEW a_view AS SELECT"#,
    )
    .await;
    let sql = open_connection(&db.url).await;
    let create_publication = async |tables: &[&str]| {
        let tables: Vec<_> = tables.iter().map(|table| TableName::new("public", *table)).collect();
        create::create_publication(&sql, "My Pub", &tables).await
    };
    let list_published_tables = async || -> Vec<String> {
        let query = "SELECT ARRAY(SELECT tablename::text FROM pg_publication_tables ORDER BY 1)";
        db.sql.query_one(query, &[]).await.unwrap().get(0)
    };

    assert_errors(
        &create_publication(&["a_view", "absent"]).await.unwrap(),
        &[
            (ErrorCode::TableNotPublishable, "cannot be published"),
            (ErrorCode::TableNotPublishable, "no table public.absent"),
        ],
    );
    assert_errors(
        &create_publication(&["root", "child"]).await.unwrap(),
        &[(ErrorCode::PublicationBreaksWrites, "fail on public.child")],
    );
    assert_errors(
        &create_publication(&["keyless_root"]).await.unwrap(),
        &[(ErrorCode::TableNotPublishable, "each new partition")],
    );
    db.execute_sql("BEGIN; LOCK root").await;
    assert_eq!(create_publication(&["root"]).await.unwrap_err().kind, ErrorKind::Transient);
    db.execute_sql("COMMIT").await;
    assert!(list_published_tables().await.is_empty());

    for _ in 0..2 {
        assert_errors(&create_publication(&["Or\"der", "root", "root"]).await.unwrap(), &[]);
    }
    assert_errors(
        &create_publication(&["root", "child"]).await.unwrap(),
        &[(ErrorCode::PublicationDiffers, r#"lacks public.child and also has public."Or""der""#)],
    );
    assert_eq!(list_published_tables().await, ["Or\"der", "root"]);
}
