"""Runs the DDL of `pgsluice schema` in ClickHouse, Flink and Spark, on tables with edge-case values."""

import json
import signal

import pytest
from confluent_kafka import Producer

from harness import flink, sinks
from harness.clickhouse import ClickHouse
from harness.errors import assert_error
from harness.process import wait_until
from harness.spark import SparkWarehouse
from harness.watermarks import wait_for_watermark

# All tables have the same rows. Each value is the table's time unit in microseconds.
TABLES = {"enveloped": 1, "flat": 1, "in_millis": 1000, "in_text": 1}
CONFIG = """
    [tables.flat]
    format = "flat"
    [tables.in_millis]
    format = "flat"
    timestamps = "millis"
    [tables.in_text]
    timestamps = "text"
"""
# `op` and `source` are also envelope fields. Some keys differ only by a microsecond, or by infinity versus its
# substitute value.
TABLE_TEMPLATE = r"""
    CREATE TABLE {0} (
        at timestamptz, id int, op text, source bool, small int2, big int8, single float4, double float8, raw bytea,
        exact numeric(38,10), cash money, day date, clock time, local timestamp, tag uuid, span interval, doc json,
        numbers int[], moments timestamp[], PRIMARY KEY (at, id));
    INSERT INTO {0} VALUES
        ('2024-02-29 12:00:00.000001Z', 1, 'd', true, -32768, -9223372036854775808, 0.1, 5e-324, '\x00ff',
         '-9999999999999999999999999999.9999999999', '-92233720368547758.08', '0001-01-01', '23:59:59.999999',
         '0001-01-01', gen_random_uuid(), '1 mon -1 us', '{{"a" : 1}}', '{{1,NULL}}', '{{"1969-12-31 23:59:59.999"}}'),
        ('2024-02-29 12:00:00.000002Z', 1, E'é''\\\n😀', false, 0, 1, 'NaN', '-Infinity', '', 'NaN', 0, 'infinity',
         '24:00', '1969-12-31 23:59:59.999999', NULL, '0', 'null', '{{{{1}},{{2}}}}', '{{}}'),
        ('2024-03-31 01:30:00Z', 1, '', NULL, 1, 1, 1, 1, NULL, 0.5, 1, '1969-12-31', '00:00:01.5',
         '9999-12-31 23:59:59.999', NULL, NULL, NULL, '{{}}', '{{}}');
    INSERT INTO {0} (at, id, numbers, moments)
    SELECT at, id, '{{}}', '{{}}'
    FROM unnest('{{infinity,"9999-12-31 23:59:59.999999Z"}}'::timestamptz[]) at, generate_series(1, 3) id;
"""


AVRO, JSON = "", "[messages]\nencoding = 'json'\n"
JSON_WITH_SCHEMAS = f"{JSON}schemas = true\ndecimals = 'number'\n"
WATERMARKS = "watermarks.interval = '1s'\n"


def parametrize_encodings(*slow_configs):
    """Runs a test in Avro, and as a slow one with each of `slow_configs`."""
    configs = [
        pytest.param(config, marks=pytest.mark.slow, id=f"json{index}") for index, config in enumerate(slow_configs)
    ]
    return pytest.mark.parametrize("encoding_config", [pytest.param(AVRO, id="avro"), *configs])


@pytest.fixture
def loaded_pipeline(db, pipeline, brokers, encoding_config):
    """A pipeline whose topics have a load, some changes, and an aborted record that no consumer may see."""
    db.execute_sql("".join(TABLE_TEMPLATE.format(table) for table in TABLES))
    db.execute_sql("""
        CREATE TABLE log (line text);
        ALTER TABLE log REPLICA IDENTITY FULL;
        INSERT INTO log VALUES ('a');
        CREATE PUBLICATION pub FOR ALL TABLES
    """)
    pipeline.write_config(encoding_config + CONFIG)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    producer = Producer({"bootstrap.servers": brokers, "transactional.id": f"{pipeline.name}.aborter"})
    producer.init_transactions()
    producer.begin_transaction()
    loaded = next(pipeline.topics.read_messages("public.log"))
    producer.produce(loaded.topic(), loaded.value()[:5] + loaded.value()[5:].replace(b"\2a", b"\2z", 1))
    producer.flush()
    producer.abort_transaction()
    for table in TABLES:
        db.execute_sql(
            f"UPDATE {table} SET small = 7 WHERE id = 2; DELETE FROM {table} WHERE id = 3 AND at = 'infinity'"
        )
    db.execute_sql("INSERT INTO log VALUES ('b'); DELETE FROM log WHERE line = 'a'")
    pipeline.wait_until_caught_up()
    return pipeline


def get_ddl(pipeline, table, consumer):
    return pipeline.run_command("schema", table, "--for", consumer).stdout


@parametrize_encodings(JSON, JSON_WITH_SCHEMAS)
def test_clickhouse_stores_every_value_also_after_migrations(db, loaded_pipeline):
    with ClickHouse() as warehouse:
        for table in (*TABLES, "log"):
            warehouse.apply_ddl(get_ddl(loaded_pipeline, table, "clickhouse"))
        assert [warehouse.consume_until_equal(db, table, unit) for table, unit in TABLES.items()] == [8] * 4

        def read_log_table():
            warehouse.consume_block("log")
            return warehouse.run_query("SELECT __op, line FROM log ORDER BY __position").split()

        wait_until(lambda: "d" in read_log_table(), "the log's last record")
        assert read_log_table() == ["r", "a", "c", "b", "d", "a"]

        db.execute_sql("ALTER TABLE enveloped RENAME id TO ref; ALTER TABLE enveloped ALTER ref TYPE int8")
        db.execute_sql("ALTER TABLE enveloped ALTER small TYPE int8, DROP doc; UPDATE enveloped SET small = 1e12")
        loaded_pipeline.wait_until_caught_up()
        warehouse.apply_ddl(get_ddl(loaded_pipeline, "enveloped", "clickhouse"))
        warehouse.run_query("ALTER TABLE enveloped ADD COLUMN ref Int64 MATERIALIZED id")
        warehouse.run_query("SET asterisk_include_materialized_columns = 1")
        assert warehouse.consume_until_equal(db, "enveloped") == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    "encoding_config",
    [WATERMARKS + config for config in (AVRO, JSON, JSON_WITH_SCHEMAS)],
    ids=["avro", "json0", "json1"],
)
def test_clickhouse_has_every_value_at_the_watermark(db, loaded_pipeline):
    with ClickHouse() as warehouse:
        for table in (*TABLES, "log"):
            warehouse.apply_ddl(get_ddl(loaded_pipeline, table, "clickhouse"))
        warehouse.consume_to_watermark(loaded_pipeline.name, wait_for_watermark(loaded_pipeline).position)
        for table, unit in TABLES.items():
            rows = warehouse.query_published_rows(db, table, f"{table}_at_watermark")
            assert sinks.describe_difference(db, table, rows, unit) == ""
        log = warehouse.run_query("SELECT __op, line FROM log_at_watermark ORDER BY __position")
        assert log.split() == ["r", "a", "c", "b", "d", "a"]


@pytest.mark.java
@parametrize_encodings(f"{JSON}decimals = 'number'\n", JSON_WITH_SCHEMAS)
@pytest.mark.slow
def test_flink_reads_every_value(db, loaded_pipeline):
    # Each query is a job that takes seconds to start. These two tables cover both formats and both units.
    names = ("enveloped", "in_millis")
    script = "".join(get_ddl(loaded_pipeline, table, "flink") for table in (*names, "log"))
    queries = "".join(f"SELECT * FROM {table};\n" for table in names)
    *tables, log = flink.run_script(f"{script}{queries}SELECT `__op`, line FROM log_changes;")
    for table, rows in zip(names, tables, strict=True):
        assert sinks.describe_difference(db, table, rows, TABLES[table]) == ""
    assert [tuple(row.values()) for row in log] == [("r", "a"), ("c", "b"), ("d", "a")]


# Two names differ only by case, one is a metadata column's, and one has Spark's quotes, escapes and variables.
ODD_COLUMN = "a'`\\;\n${env:HOME}"
ODD_TABLE = f"""
    CREATE TABLE odd (id int PRIMARY KEY, "ID" int, __op int, "{ODD_COLUMN}" text);
    ALTER TABLE odd ALTER "{ODD_COLUMN}" SET STORAGE EXTERNAL;
    INSERT INTO odd VALUES (1, 2, 3, repeat('x', 5000));
"""


@pytest.mark.java
@pytest.mark.slow
@pytest.mark.parametrize("encoding_config", [WATERMARKS], ids=["avro"])
def test_spark_stores_every_value_also_through_truncates_and_missing_values(db, loaded_pipeline):
    pipeline, names = loaded_pipeline, ("enveloped", "in_millis")
    db.execute_sql(f"{ODD_TABLE} ALTER TABLE enveloped ALTER small TYPE int8, ADD added text")
    db.execute_sql("UPDATE enveloped SET small = 1e12, added = 'new', numbers = NULL WHERE id = 2")
    wait_for_watermark(pipeline)
    warehouse = SparkWarehouse(pipeline)
    for table in (*names, "log", "odd"):
        warehouse.write_sql(table)
    warehouse.merge_once()

    db.execute_sql("TRUNCATE log; INSERT INTO log VALUES ('c'), ('c'), ('d'); TRUNCATE in_millis")
    db.execute_sql("INSERT INTO in_millis SELECT * FROM flat; DELETE FROM enveloped WHERE id = 3")
    wait_for_watermark(pipeline)
    pipeline.process.send_signal(signal.SIGSTOP)
    db.execute_sql("UPDATE log SET line = 'e' WHERE line = 'd'")
    db.execute_sql("""INSERT INTO odd VALUES (2, 2, 3, repeat('y', 5000)); UPDATE odd SET "ID" = 4""")
    with db.open_connection() as blocker, blocker.transaction():
        blocker.execute("LOCK odd")
        pipeline.process.send_signal(signal.SIGCONT)
        wait_for_watermark(pipeline, lambda watermark: watermark.incomplete_topics)
        output = warehouse.merge_once()
    assert "is incomplete" in output
    assert "Created" not in output

    with warehouse.open_session() as run_query:
        for table in names:
            rows = run_query(f"SELECT * EXCEPT (raw), concat('\\\\x', hex(raw)) AS raw FROM {table}")
            assert sinks.describe_difference(db, table, rows, TABLES[table]) == ""
        log = run_query("SELECT line FROM log WHERE __op <> 'd' EXCEPT ALL SELECT line FROM log WHERE __op = 'd'")
        assert sinks.describe_difference(db, "log", log) == ""
        rows = run_query("SELECT * EXCEPT (__op, __position, __ts_ms, __cause, __unfit, __reread, __key) FROM odd")
        assert sorted(list(row.values()) for row in rows) == [
            [1, 4, 3, "x" * 5000, [ODD_COLUMN]],
            [2, 4, 3, "y" * 5000, [ODD_COLUMN]],
        ]

    db.execute_sql("ALTER TABLE odd RENAME __op TO renamed")
    wait_for_watermark(pipeline)
    assert "the fields ['__op'] of odd have changed" in warehouse.merge_once(exit_code=1)


def test_spark_sql_has_exact_types_and_no_name_as_code(db, pipeline):
    table = '"A;\n${x}"'
    db.execute_sql(ODD_TABLE + TABLE_TEMPLATE.format(table))
    db.execute_sql("""
        CREATE TABLE wide (id numeric(39) PRIMARY KEY);
        CREATE TABLE as_json (id int PRIMARY KEY);
        CREATE TABLE by_group (id int PRIMARY KEY, group_id int NOT NULL);
        ALTER TABLE by_group REPLICA IDENTITY FULL;
        CREATE PUBLICATION pub FOR ALL TABLES
    """)
    config = "tables.as_json.encoding = 'json'\ntables.by_group.key = ['group_id']\n"
    pipeline.write_config(WATERMARKS + config)
    pipeline.run_command("run", "--until-caught-up")

    typed_sql, odd_sql = (get_ddl(pipeline, name, "spark") for name in (table, "odd"))
    for sql in (typed_sql, odd_sql):
        assert sql.count(";\n") == 4
        assert "${" not in sql
    for declaration in (
        "`at` TIMESTAMP_LTZ",
        "`local` TIMESTAMP_NTZ",
        "`exact` DECIMAL(38, 10)",
        "`cash` DECIMAL(19, 2)",
    ):
        assert f"\n  {declaration},\n" in typed_sql
    assert "\n  `id` INT,\n  `ID_2` INT,\n  `__op_2` INT,\n" in odd_sql
    assert f"CAST(X'{ODD_COLUMN.encode().hex()}' AS STRING)" in odd_sql

    pipeline.assert_command_fails("schema wide --for spark", "sink_precision_exceeded", 'text = ["id"]')
    pipeline.assert_command_fails("schema as_json --for spark", "argument_invalid", "only Avro", exit_code=2)
    pipeline.assert_command_fails("schema by_group --for spark", "argument_invalid", "unique key", exit_code=2)
    assert json.loads(pipeline.run_command("schema", "--watermarks").stdout)["name"] == "Watermark"
    pipeline.write_config(config)
    pipeline.assert_command_fails("schema odd --for spark", "argument_invalid", "[watermarks]", exit_code=2)


def test_ddl_contains_no_credential_and_never_rounds_a_decimal(db, pipeline, registry):
    db.execute_sql("""
        CREATE SCHEMA "a`b";
        CREATE TABLE "a`b"."c\nd" (id int PRIMARY KEY, "net `pay`" numeric(50,2));
        CREATE PUBLICATION pub FOR ALL TABLES
    """)
    url = pipeline.flags["--registry"]
    pipeline.flags["--registry"] = url.replace("//", "//reader:private@")
    pipeline.run_command("run", "--until-caught-up")
    table = '"a`b"."c\nd"'

    stderr = pipeline.run_command("schema", table, "--for", "flink", exit_code=1).stderr
    assert_error(stderr, "sink_precision_exceeded", 'text = ["net `pay`"]')
    ddl = get_ddl(pipeline, table, "clickhouse")
    assert f"'{url}'" in ddl
    with ClickHouse() as warehouse:
        warehouse.apply_ddl(ddl)
        assert "net__pay_\tNullable(Decimal(50, 2))" in warehouse.run_query("DESCRIBE a_b_c_d")
    pipeline.assert_command_fails("schema nothing", "table_not_found", "add it to the publication", exit_code=2)
