//! The replication connection, from creating a slot to confirming and closing.

use pgsluice::error::{ErrorKind, Result};
use pgsluice::model::lsn::Lsn;
use pgsluice::model::row::Cell;
use pgsluice::model::snapshot::Snapshot;
use pgsluice::postgres::codec::pgoutput;
use pgsluice::postgres::codec::pgoutput::PgoutputMessage;
use pgsluice::postgres::{ConnectOptions, Frame, FrameReader, StatusWriter, take_frame};

use crate::servers::{ScratchDatabase, ScratchServer, open_connection, wait_until};

async fn start_stream(url: &str, slot: &str, publication: &str) -> Result<(FrameReader, StatusWriter)> {
    ConnectOptions::from_connection_string(url)?
        .connect_replication()
        .await?
        .start_replication(slot, Lsn::default(), publication, false)
        .await
}

async fn create_slot(db: &ScratchDatabase) {
    db.execute_sql(&format!("SELECT pg_create_logical_replication_slot('{}', 'pgoutput')", db.name)).await;
}

#[derive(Default)]
struct StreamedTransaction {
    xid: u32,
    commit_time: i64,
    end_lsn: Lsn,
    lines: Vec<String>,
}

/// Discards the rest of the batch, so only one transaction may be pending.
async fn read_transaction(frames: &mut FrameReader) -> Result<StreamedTransaction> {
    let format_cells = |cells: Vec<Cell>| {
        let texts = cells.into_iter().map(|cell| match cell {
            Cell::Text(text) if text.len() < 100 => String::from_utf8(text.to_vec()).unwrap(),
            other => format!("{other:?}"),
        });
        texts.collect::<Vec<_>>().join(",")
    };
    let mut transaction = StreamedTransaction::default();
    loop {
        let batch = frames.read_batch().await?;
        let mut rest = &batch[..];
        while let Some(frame) = take_frame(&mut rest)? {
            let payload = match frame {
                Frame::Data { payload, .. } => payload,
                Frame::Keepalive { .. } => continue,
                Frame::PublicationMissing | Frame::Fragment(_) => {
                    return Ok(StreamedTransaction { lines: vec![format!("{frame:?}")], ..transaction });
                }
            };
            match pgoutput::parse_message(payload)? {
                PgoutputMessage::Begin { xid, commit_time, .. } => {
                    (transaction.xid, transaction.commit_time) = (xid, commit_time)
                }
                // Before 15 there is an empty transaction for each that changed nothing published.
                PgoutputMessage::Commit { .. } if transaction.lines.is_empty() => {}
                PgoutputMessage::Commit { end_lsn } => return Ok(StreamedTransaction { end_lsn, ..transaction }),
                PgoutputMessage::Relation(relation) => {
                    let columns = relation
                        .columns
                        .iter()
                        .map(|column| format!("{}:{}:{}", column.name, column.type_oid, column.is_in_identity));
                    transaction.lines.push(format!("{} {}", relation.name, columns.collect::<Vec<_>>().join(" ")));
                }
                PgoutputMessage::Change(change) => {
                    let (mut old, mut new) = (Vec::new(), Vec::new());
                    let old_kind = change.parse_tuples(&mut old, &mut new)?;
                    transaction.lines.push(format!(
                        "{:?} {old_kind:?}({}) ({})",
                        change.kind,
                        format_cells(old),
                        format_cells(new)
                    ));
                }
                PgoutputMessage::Truncate(tables) => transaction.lines.push(format!("Truncate {}", tables.len())),
                PgoutputMessage::Origin(..) | PgoutputMessage::LogicalMessage(_) | PgoutputMessage::Type => {}
            }
        }
    }
}

#[tokio::test]
async fn changes_are_streamed_and_confirmed_only_explicitly() {
    let db = ScratchDatabase::create_database().await;
    db.execute_sql(r#"CREATE TABLE t (id int PRIMARY KEY, v text); CREATE PUBLICATION "It's, ""odd""\" FOR TABLE t"#)
        .await;
    create_slot(&db).await;
    let read_snapshot = async || -> Snapshot {
        db.sql.query_one("SELECT pg_current_snapshot()::text", &[]).await.unwrap().get::<_, &str>(0).parse().unwrap()
    };
    let before = read_snapshot().await;
    db.execute_sql(
        "INSERT INTO t VALUES (1, 'é'), (2, repeat('x', 3000000)); UPDATE t SET id = 3 WHERE id = 2;
         UPDATE t SET v = NULL WHERE id = 1; DELETE FROM t WHERE id = 1; TRUNCATE t",
    )
    .await;

    let publication = r#"It's, "odd"\"#;
    for should_confirm in [false, true] {
        let (mut frames, mut status_writer) = start_stream(&db.url, &db.name, publication).await.unwrap();
        frames.set_receive_buffer(1 << 20);
        let mut transaction = read_transaction(&mut frames).await.unwrap();
        assert_eq!(transaction.lines.remove(0), "public.t id:23:true v:25:false");
        transaction.lines.retain(|line| !line.starts_with("public.t"));
        let changes = [
            "Insert None() (1,é)",
            "Insert None() (2,Text(3000000 bytes))",
            "Update Key(2,Null) (3,Unchanged)",
            "Update None() (1,Null)",
            "Delete Key(1,Null) ()",
            "Truncate 1",
        ];
        assert_eq!(transaction.lines, changes);
        assert!(!before.is_visible(transaction.xid) && read_snapshot().await.is_visible(transaction.xid));
        assert!(
            std::time::UNIX_EPOCH.elapsed().unwrap().as_secs().abs_diff(transaction.commit_time as u64 / 1_000_000)
                < 3600
        );
        assert_eq!(start_stream(&db.url, &db.name, publication).await.err().unwrap().kind, ErrorKind::Transient);

        status_writer
            .send_status(if should_confirm { transaction.end_lsn } else { Lsn::default() }, false)
            .await
            .unwrap();
        status_writer.close_stream().await;
        let query = "SELECT confirmed_flush_lsn::text FROM pg_replication_slots WHERE slot_name = $1 AND NOT active";
        let confirmed: Lsn = db.sql.query_one(query, &[&db.name]).await.unwrap().get::<_, &str>(0).parse().unwrap();
        assert_eq!(confirmed == transaction.end_lsn, should_confirm);
    }
}

#[tokio::test]
async fn closing_in_a_large_transaction_keeps_the_last_status() {
    let db = ScratchDatabase::create_database().await;
    db.execute_sql("CREATE TABLE t (v text); CREATE PUBLICATION p FOR TABLE t").await;
    create_slot(&db).await;
    db.execute_sql("INSERT INTO t VALUES ('first')").await;
    db.execute_sql("INSERT INTO t SELECT repeat('x', 100000) FROM generate_series(1, 3000)").await;
    let (mut frames, mut status_writer) = start_stream(&db.url, &db.name, "p").await.unwrap();
    let first = read_transaction(&mut frames).await.unwrap().end_lsn;
    frames.read_batch().await.unwrap();
    drop(frames);
    status_writer.send_status(first, false).await.unwrap();
    status_writer.close_stream().await;
    let query = format!("SELECT confirmed_flush_lsn = '{first}' FROM pg_replication_slots WHERE slot_name = $1");
    assert!(db.sql.query_one(&query, &[&db.name]).await.unwrap().get::<_, bool>(0));
}

#[tokio::test]
async fn a_missing_publication_is_always_reported() {
    let db = ScratchDatabase::create_database().await;
    db.execute_sql(&format!("CREATE TABLE t (v text); ALTER DATABASE {} SET client_min_messages = error", db.name))
        .await;
    create_slot(&db).await;
    db.execute_sql("INSERT INTO t VALUES ('lost')").await;
    let (mut frames, _status_writer) = start_stream(&db.url, &db.name, "absent").await.unwrap();
    match read_transaction(&mut frames).await {
        Ok(transaction) => assert_eq!(transaction.lines, ["PublicationMissing"]),
        Err(error) => assert!(error.kind == ErrorKind::Definite && error.cause.contains("absent"), "{error}"),
    }
}

#[tokio::test]
async fn cancelled_slot_creation_leaves_no_slot_and_a_lost_slot_has_a_mend() {
    let server = ScratchServer::initialize_cluster().await;
    server.start_server("wal_level = logical\nmax_slot_wal_keep_size = 1MB", "");
    let url = server.build_socket_conninfo("postgres");
    let (sql, writer) = (open_connection(&url).await, open_connection(&url).await);
    let create = "CREATE_REPLICATION_SLOT s LOGICAL pgoutput";
    let waiting_query = "SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'transactionid'";
    writer.batch_execute("BEGIN; SELECT pg_current_xact_id()").await.unwrap();

    let mut replication = ConnectOptions::from_connection_string(&url).unwrap().connect_replication().await.unwrap();
    let canceller = replication.get_canceller();
    let (created, ()) = tokio::join!(replication.run_query(create), async {
        wait_until(&sql, waiting_query).await;
        canceller.cancel_query().await;
    });
    assert_eq!(created.unwrap_err().get_sqlstate(), Some("57014"));
    tokio::select! {
        _ = replication.run_query(create) => panic!("it should wait for the writer"),
        () = wait_until(&sql, waiting_query) => drop(replication),
    }
    wait_until(&sql, "SELECT count(*) = 0 FROM pg_replication_slots").await;
    drop(writer);

    let assert_resync_required = async || {
        let error = start_stream(&url, "s", "p").await.err().unwrap();
        assert!(error.kind == ErrorKind::Definite && error.to_string().contains("resync --all"), "{error}");
    };
    assert_resync_required().await;
    ConnectOptions::from_connection_string(&url)
        .unwrap()
        .connect_replication()
        .await
        .unwrap()
        .run_query(create)
        .await
        .unwrap();
    for _ in 0..3 {
        sql.batch_execute("SELECT pg_logical_emit_message(true, '', ''), pg_switch_wal(); CHECKPOINT").await.unwrap();
    }
    assert_resync_required().await;
}
