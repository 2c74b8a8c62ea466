//! The server is the oracle: a table is reported exactly if an UPDATE or DELETE on it  fails.

use pgsluice::client::catalog_reader::read_write_errors;

use crate::servers::{ScratchDatabase, open_connection};

/// Each has its minimum server version. They alter `leaf (v, region, id, a)`.
const IDENTITIES: &[(u32, &str)] = &[
    (13, ""),
    (13, "ADD PRIMARY KEY (id)"),
    (13, "ADD PRIMARY KEY (id, region)"),
    (13, "ADD PRIMARY KEY (id) INCLUDE (region)"),
    (13, "ADD PRIMARY KEY (id) DEFERRABLE"),
    (13, "ADD PRIMARY KEY (id), REPLICA IDENTITY NOTHING"),
    (13, "ADD UNIQUE (id)"),
    (13, "REPLICA IDENTITY FULL"),
    (13, "ADD CONSTRAINT i UNIQUE (id, region); ALTER TABLE leaf REPLICA IDENTITY USING INDEX i"),
    (
        13,
        "ADD PRIMARY KEY (id); CREATE UNIQUE INDEX i ON leaf (id, region);
         ALTER TABLE leaf REPLICA IDENTITY USING INDEX i; DROP INDEX i",
    ),
    (13, "ADD PRIMARY KEY (a)"),
];

/// The definitions of column `a`.
const COLUMNS: &[(u32, &str)] =
    &[(13, "int"), (13, "int GENERATED ALWAYS AS (id + 1) STORED"), (18, "int GENERATED ALWAYS AS (id + 1) VIRTUAL")];

const PUBLICATIONS: &[(u32, &str)] = &[
    (13, ""),
    (13, "FOR TABLE leaf"),
    (13, "FOR TABLE leaf WITH (publish = 'insert, truncate')"),
    (13, "FOR TABLE leaf WITH (publish = 'delete')"),
    (13, "FOR ALL TABLES"),
    (13, "FOR TABLE root"),
    (13, "FOR TABLE root WITH (publish_via_partition_root)"),
    (15, "FOR TABLES IN SCHEMA public"),
    (15, "FOR TABLE leaf WHERE (region = 'eu' AND id > 0)"),
    (15, "FOR TABLE leaf WHERE (true) WITH (publish = 'update')"),
    (15, "FOR TABLE leaf WHERE (region = ':varattno 1'), TABLES IN SCHEMA public"),
    (15, "FOR TABLE leaf (id, v)"),
    (15, "FOR TABLE leaf (id, region, v) WHERE (region = 'eu')"),
    (15, "FOR TABLE root (id, v) WITH (publish_via_partition_root)"),
    (15, "FOR TABLE root WHERE (id > 0) WITH (publish_via_partition_root)"),
    (15, "FOR TABLE root, leaf (v) WHERE (v = 'x') WITH (publish_via_partition_root)"),
    (15, "FOR TABLE root, leaf WHERE (region = 'eu')"),
    (15, "FOR TABLE root WHERE (region = 'eu'), middle WHERE (id > 0) WITH (publish_via_partition_root)"),
    (15, "FOR TABLE middle WHERE (region = 'eu'), TABLES IN SCHEMA public WITH (publish_via_partition_root)"),
    (18, "FOR TABLE leaf (id, a)"),
    (18, "FOR TABLE leaf WITH (publish_generated_columns = stored)"),
];

#[tokio::test]
async fn matches_the_server_for_every_combination() {
    let db = ScratchDatabase::create_database().await;
    let iter_supported = |cases: &'static [(u32, &str)]| {
        cases.iter().filter(|(min_version, _)| db.sql.get_major_version() >= *min_version)
    };
    let (mut success_count, mut failure_count) = (0, 0);
    for ((_, column), (_, identity)) in
        iter_supported(COLUMNS).flat_map(|column| iter_supported(IDENTITIES).map(move |identity| (column, identity)))
    {
        let is_virtual = column.contains("VIRTUAL");
        if is_virtual && identity.contains("(a)") {
            continue;
        }
        // The leaf's columns are in another order than its root's.
        db.execute_sql(&format!(
            "BEGIN;
             CREATE TABLE root (id int NOT NULL, region text NOT NULL, v text, a {column}) PARTITION BY HASH (id);
             CREATE TABLE middle PARTITION OF root FOR VALUES WITH (MODULUS 1, REMAINDER 0) PARTITION BY RANGE (id);
             CREATE TABLE leaf (v text, region text NOT NULL, id int NOT NULL, a {column});
             ALTER TABLE middle ATTACH PARTITION leaf DEFAULT"
        ))
        .await;
        if !identity.is_empty() {
            db.execute_sql(&format!("ALTER TABLE leaf {identity}")).await;
        }
        for (_, publication) in iter_supported(PUBLICATIONS).filter(|(_, text)| !(is_virtual && text.contains(", a)")))
        {
            db.execute_sql(&format!("SAVEPOINT before; CREATE PUBLICATION p {publication}")).await;
            let errors = read_write_errors(&db.sql, "p").await.unwrap().unwrap();
            let write_result = db.sql.batch_execute("UPDATE leaf SET v = v; DELETE FROM leaf").await;
            assert_eq!(
                errors.len(),
                usize::from(write_result.is_err()),
                "{column} | {identity} | {publication}: {write_result:?}"
            );
            assert!(errors.iter().all(|error| error.cause.contains("public.leaf")));
            *(if write_result.is_ok() { &mut success_count } else { &mut failure_count }) += 1;
            db.execute_sql("ROLLBACK TO before").await;
        }
        db.execute_sql("ROLLBACK").await;
    }
    assert!(success_count > 50 && failure_count > 25, "{success_count} passed, {failure_count} failed");
}

#[tokio::test]
async fn finds_inheritance_children_without_waiting_for_a_lock() {
    let db = ScratchDatabase::create_database().await;
    let filter = if db.sql.get_major_version() >= 15 { "WHERE (id > 0)" } else { "" };
    db.execute_sql(&format!(
        "CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE child () INHERITS (parent);
         CREATE PUBLICATION p FOR TABLE parent {filter}; CREATE TABLE later_child () INHERITS (parent)"
    ))
    .await;
    db.execute_sql("BEGIN; LOCK parent").await;
    let errors = read_write_errors(&open_connection(&db.url).await, "p").await.unwrap().unwrap();
    assert!(errors.len() == 1 && errors[0].cause.contains("public.child"), "{errors:?}");
}
