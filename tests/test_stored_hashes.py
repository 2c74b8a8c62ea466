"""Pins the stored hashes that need a server. After an upgrade, a changed stamp would reload every table."""

import json
from contextlib import closing

from confluent_kafka import Consumer

import replay

CALM_LABEL_HASH = 12089146413706780281


def read_definitions(pipeline):
    """Returns the stored definition of each table, keyed by its name without the schema."""
    settings = {"bootstrap.servers": pipeline.topics.brokers, "group.id": pipeline.name, "enable.partition.eof": True}
    with closing(Consumer(settings | {"enable.auto.commit": False, "fetch.wait.max.ms": 10})) as consumer:
        records = [
            json.loads(it.value() or "{}") for it in replay.read_partition(consumer, f"{pipeline.name}.state", 0)
        ]
    definitions = [record["table"]["definition"] for record in records if "table" in record]
    return {definition["name"]["table"]: definition for definition in definitions}


def test_stamps_and_label_hashes_are_stable(db, pipeline):
    db.execute_sql("""
        CREATE TYPE mood AS ENUM ('calm');
        CREATE TABLE visit (id int PRIMARY KEY, mood mood) PARTITION BY RANGE (id);
        CREATE TABLE visit_all PARTITION OF visit DEFAULT;
        CREATE SCHEMA sales; CREATE TABLE sales.item (id int PRIMARY KEY);
        CREATE PUBLICATION pub FOR TABLE visit, TABLES IN SCHEMA sales WITH (publish_via_partition_root)
    """)
    pipeline.run_command("run", "--until-caught-up")
    definitions = read_definitions(pipeline)

    def hash_text(text):
        return db.query_value("SELECT hashtextextended(%s, 0)", text)

    # A stamp hashes OIDs and transaction ids, which differ in each run, so its input text is pinned instead.
    publication = db.query_value("SELECT oid || ':' || xmin FROM pg_publication")
    entry_oid = db.query_value("SELECT oid FROM pg_publication_rel")
    link_xmin = db.query_value("SELECT xmin::text FROM pg_inherits WHERE inhrelid = 'visit_all'::regclass")
    schema_entry_oid = db.query_value("SELECT oid FROM pg_publication_namespace")
    schema_xmin = db.query_value("""
        SELECT xmin::text FROM pg_depend WHERE objid = 'sales.item'::regclass AND refclassid = 'pg_namespace'::regclass
    """)
    xmin_query = "SELECT xmin::text FROM pg_attribute WHERE attrelid = 'visit'::regclass AND attnum = %s"
    id_xmin, mood_xmin = (db.query_value(xmin_query, number) for number in (1, 2))

    visit = definitions["visit"]
    assert visit["membership"] == hash_text(f"{publication}/{entry_oid},,")
    assert visit["leaves"][0]["membership"] == hash_text(f"{publication}/,,{link_xmin}/{entry_oid},,")
    assert definitions["item"]["membership"] == hash_text(f"{publication}/,{schema_entry_oid}:{schema_xmin},")
    assert visit["attributes"] == hash_text(f"1:{id_xmin},2:{mood_xmin}")
    assert [label["hash"] for label in visit["columns"][1]["labels"]] == [CALM_LABEL_HASH]


def test_the_identity_index_name_is_stable(db, pipeline):
    db.execute_sql("CREATE TABLE item (id int PRIMARY KEY, ward int NOT NULL)")
    pipeline.write_config('[tables.item]\nwhere = "ward = 1"\nidentity = "index"')
    pipeline.run_command("apply", "--yes")
    assert (
        db.query_value("SELECT indexrelid::regclass::text FROM pg_index WHERE indisreplident")
        == "item_pgsluice_f7cb1137"
    )
