"""For each config key that concerns a table, `plan` predicts what `run` does after the key changes."""

import json
import subprocess
from collections import Counter
from dataclasses import dataclass, field

from harness.errors import ERROR_CODE, assert_no_panic, parse_log_events
from harness.install import ROOT
from harness.records import read_records

KEYED = """
    CREATE TABLE {table} (id int PRIMARY KEY, region text NOT NULL, note text, n int, at timestamptz);
    INSERT INTO {table} VALUES (1, 'eu', 'a', 1, now()), (2, 'us', 'b', 2, now())
"""
KEYLESS = """
    CREATE TABLE {table} (note text); ALTER TABLE {table} REPLICA IDENTITY FULL; INSERT INTO {table} VALUES ('a')
"""
PARTITIONED = """
    CREATE TABLE {table} (id int PRIMARY KEY) PARTITION BY LIST (id);
    CREATE TABLE {table}_1 PARTITION OF {table} FOR VALUES IN (1);
    CREATE TABLE {table}_2 PARTITION OF {table} DEFAULT;
    INSERT INTO {table} VALUES (1), (2)
"""
EVERY_MODE = """
    CREATE EXTENSION IF NOT EXISTS hstore;
    CREATE TABLE {table} (
        id int PRIMARY KEY, note text, n numeric(5, 2), at timestamp, span interval, blob bytea, pairs hstore,
        cash money, query tsquery, zoned timestamptz
    );
    INSERT INTO {table} VALUES (1, 'a', 1.5, '2024-02-29', '1 day', '\\x01', 'a=>1', 1.5, 'a & b', '2024-02-29')
"""
FULL_IDENTITY = KEYED + "; ALTER TABLE {table} REPLICA IDENTITY FULL"
ROUTER_COLUMNS = "key_column = 'id', payload_column = 'note', route_column = 'region'"
DROP_PARTITION = "DROP TABLE {table}_1"
REDACT = "{ note = 'redact' }"
BASE_SETTINGS = {"publication.name": "'pub'", "masks.hmac_key": "'the first key of 16 bytes'"}
OTHER_HMAC_KEY = {"masks.hmac_key": "'another key of 16 bytes'"}

# These select or tune the pipeline and its servers, or concern only logical decoding messages.
KEYS_WITHOUT_TABLE_EFFECT = {
    *["outbox.include_prefixes", "outbox.exclude_prefixes", "transactions.enabled", "transactions.topic"],
    *["heartbeats.interval_ms", "heartbeats.topic", "heartbeats.query"],
    "watermarks",
    # It has only the defaults of keys of a table's section, and this one acts on a start and not on a change.
    *["events", "load_at_start"],
    *["name", "listen", "outbox.prefixes", "load.workers", "load.max_rows_per_second"],
    *["load.spill_directory", "load.spill_after_megabytes", "load.max_spill_megabytes"],
    *[f"postgres.{key}" for key in ["url", "password", "password_file", "unbounded_wal", "allow_untested_version"]],
    *[f"{section}.auth" for section in ["postgres", "kafka", "registry"]],
    *[f"kafka.{key}" for key in ["brokers", "delivery", "properties", "property_files"]],
    *[f"registry.{key}" for key in ["url", "username", "password", "password_file", "token", "token_file"]],
    *[f"registry.{key}" for key in ["ca_file", "auto_register", "id_kind", "group"]],
}


@dataclass
class Case:
    """One table. A settings dictionary maps a key to its TOML value; a key without a dot is in the table's section."""

    expected: str
    change: dict[str, str]
    initial: dict[str, str] | None = field(default_factory=dict)
    """None if the table has no section before the change."""
    ddl: str = KEYED
    migration: str = ""
    """Runs after the first load and before `plan`."""
    published_as: str = "{table}"


TABLE_CASES = {
    "columns": Case("repair", {"columns": "['id', 'note']"}),
    "never": Case("repair", {"never": "['note']"}),
    "never_removed": Case("repair", {"never": "[]"}, {"never": "['note']"}),
    "never_in_pgsluice": Case("repair", {"never": "['note']"}, {"withhold_in": "'pgsluice'"}),
    "withhold_in": Case("repair", {"withhold_in": "'pgsluice'"}, {"never": "['note']"}),
    "withhold_in_without_rules": Case("none", {"withhold_in": "'pgsluice'"}),
    "mask": Case("repair", {"mask": REDACT}),
    "row_filter": Case("repair", {"where": "'id > 1'"}),
    "row_filter_respelled": Case("none", {"where": "'(id>0)'"}, {"where": "'id > 0'"}),
    "row_filter_archived": Case("repair", {"where": "'id > 1'"}, {"archive": "true"}),
    "identity_unused": Case("none", {"identity": "'full'"}),
    "identity_index": Case("repair", {"identity": "'index'", "where": "\"region = 'eu'\""}),
    "topic_while_empty": Case("load", {"topic": "'{name}.moved'", "load": "true"}, {"load": "false"}),
    "format_while_empty": Case("none", {"format": "'flat'"}, {"load": "false"}),
    "constants_keyless": Case("repair", {"constants": "{ shard = 'a' }"}, ddl=KEYLESS),
    "new_table": Case("load", {"load": "true"}, None),
    "new_table_without_load": Case("none", {"load": "false"}, None),
    "load": Case("none", {"load": "false"}),
    "mask_without_load": Case("repair", {"load": "false", "mask": REDACT}),
    "new_table_unloaded": Case("none", {"load_new_tables": "false"}, None),
    "event_settings": Case(
        "none", {"skip": "['delete']", "skip_unchanged": "true", "tombstones": "false", "sweep": "false"}
    ),
    "truncate_event": Case("none", {"truncate": "'event'"}, ddl=KEYLESS),
    "same_key": Case("none", {"key": "['id']"}),
    "partition_by_while_empty": Case("load", {"partition_by": "['id']", "load": "true"}, {"load": "false"}),
    "partition_moves": Case("none", {"allow_partition_moves": "true"}, {"partition_by": "['id']"}),
    "reload": Case("none", {"reload": "'manual'"}),
    "mask_with_manual_reload": Case("stale", {"mask": REDACT}, {"reload": "'manual'"}),
    "mask_keyless_archived": Case("stale", {"mask": REDACT}, {"archive": "true"}, KEYLESS),
    "archive": Case("none", {"archive": "true"}),
    "archive_true": Case("none", {"archive": "true"}, ddl=PARTITIONED, migration=DROP_PARTITION),
    "archive_false": Case("repair", {"archive": "false"}, ddl=PARTITIONED, migration=DROP_PARTITION),
    "archive_unset": Case("stale", {}, ddl=PARTITIONED, migration=DROP_PARTITION),
    "text": Case("repair", {"text": "['n']"}),
    "text_of_text_column": Case("none", {"text": "['note']"}),
    "timestamps": Case("repair", {"timestamps": "'millis'"}),
    "timestamps_without_times": Case("none", {"timestamps": "'millis'"}, ddl=KEYLESS),
    "topic_settings": Case("none", {"partitions": "3", "replication_factor": "1", "config": "{ 'segment.ms' = 9999 }"}),
}
PIPELINE_CASES = {
    "timestamps": Case("repair", {"messages.timestamps": "'text'"}),
    "hmac_key": Case("repair", OTHER_HMAC_KEY, {"mask": "{ note = 'hmac' }"}),
    "hmac_key_file": Case("repair", {"masks.hmac_key_file": "'hmac.key'"}, {"mask": "{ n = 'hmac' }"}),
    "publication_name": Case("repair", {"publication.name": "'other'"}),
    "via_root": Case("load", {"publication.via_partition_root": "false"}, ddl=PARTITIONED, published_as="{table}_1"),
    "publish": Case("repair", {"publication.publish": "['insert', 'update']"}),
    "pattern_rules": Case(
        "repair",
        {
            "rules.include_schemas": "['public']",
            "rules.exclude_schemas": "['other']",
            "rules.include_tables": "['.*']",
            "rules.exclude_tables": "['.*_backup']",
            "rules.include_columns": "['.*']",
            "rules.exclude_columns": "['.*pattern_rules.n']",
            "rules.masks": "[{ columns = ['.*pattern_rules.note'], mask = 'stars:3' }]",
            "rules.exempt_keys": "true",
        },
    ),
    "topic_defaults": Case(
        "none",
        {
            "topics.partitions": "3",
            "topics.replication_factor": "1",
            "topics.config": "{ 'segment.ms' = 9999 }",
            "topics.create": "false",
            "topics.max_per_table": "1",
            "topics.max_compacted_partitions": "1000000",
            "topics.max_uncompacted_partitions": "1000000",
        },
    ),
    # The changes accumulate, and after this one `apply` alters no publication.
    "publication_tables": Case("none", {"publication.tables": "'existing'"}),
}
FAILING_CASES = {
    "topic": Case("blocked", {"topic": "'{name}.moved'"}),
    "topic_collision": Case("blocked", {"topic": "'{name}.public.topic'"}, None),
    "topic_too_long": Case("blocked", {"topic": f"'{{name}}.{'x' * 249}'"}, None),
    "constants": Case("blocked", {"constants": "{ shard = 'a' }"}),
    "chosen_key": Case("blocked", {"key": "['region']"}, ddl=FULL_IDENTITY),
    "partition_by": Case("blocked", {"partition_by": "['id']"}),
    "partition_moves": Case("refused", {"partition_by": "['region']"}, ddl=FULL_IDENTITY),
    "key_columns": Case("blocked", {"topics.key_columns": "['.*key_columns.region']"}, ddl=FULL_IDENTITY),
    "prefix": Case("blocked", {"topics.prefix": "'other'"}),
    "delimiter": Case("blocked", {"topics.delimiter": "'-'"}),
    "routes": Case("blocked", {"topics.routes": "[{ match = '(.*)routes', topic = '$1routed' }]"}),
    "routers": Case("blocked", {"outbox.routers": f"[{{ tables = ['.*routers'], {ROUTER_COLUMNS} }}]"}),
    "key_as_text": Case("blocked", {"text": "['id']"}),
    "key_withheld": Case("blocked", {"never": "['id']", "identity": "'full'"}),
    "hmac_key": Case("blocked", OTHER_HMAC_KEY, {"mask": "{ id = 'hmac' }"}),
    "format": Case("blocked", {"format": "'flat'"}),
    "all_formats": Case("blocked", {"messages.format": "'flat'"}),
    "max_tables": Case("blocked", {"topics.max_tables": "1"}),
    "key_redacted": Case("refused", {"mask": "{ id = 'redact' }"}),
    "identity_kept": Case("refused", {"where": "\"region = 'eu'\"", "identity": "'keep'"}),
}

# For each `[messages]` key, the effect of changing it to this value in a section that has `DEBEZIUM_ROWS`.
DEBEZIUM_ROWS = {"dialect": "'debezium'", "format": "'flat'"}
MESSAGE_CHANGES = {
    "none": {"add_headers": "['op']", "context_headers": "false"},
    "repair": {
        "add_fields": "['op']",
        "drop_fields": "['note']",
        "keep_fields": "['id']",
        "debezium_version": "'2.1'",
        "decimals": "'string'",
        "time_precision": "'connect'",
        "intervals": "'string'",
        "binary": "'hex'",
        "hstore": "'map'",
        "money_scale": "3",
        "unknown_types": "true",
    },
    "blocked": {
        "encoding": "'json'",
        "key_encoding": "'json'",
        "schemas": "true",
        "key_schemas": "true",
        "dialect": "'pgsluice'",
        "deletes": "'none'",
        "rename_fields": "{ note = 'remark' }",
        "rename_key_fields": "{ id = 'number' }",
        "value_field": "'note'",
        "key_field": "'id'",
        "server_name": "'other'",
        "schema_prefix": "'other'",
        "schema_names": "'avro'",
        "field_names": "'avro'",
        "avro_converter": "'apicurio2'",
        "avro_framing": "'long_prefix'",
    },
}
MESSAGE_CASES = {
    f"with_{key}": Case(
        effect, {key: value}, DEBEZIUM_ROWS | ({"encoding": "'json'"} if "schemas" in key else {}), EVERY_MODE
    )
    for effect, changes in MESSAGE_CHANGES.items()
    for key, value in changes.items()
}


def write_case_config(pipeline, cases, changed_tables):
    """Writes each case's `initial` settings, overridden by its `change` if its table is in `changed_tables`."""
    pipeline_settings, sections = dict(BASE_SETTINGS), []
    for table, case in cases.items():
        if table in changed_tables or case.initial is not None:
            settings = (case.initial or {}) | (case.change if table in changed_tables else {})
            pipeline_settings |= {key: value for key, value in settings.items() if "." in key}
            sections.append(f"[tables.{table}]")
            sections += [f"{key} = {value}" for key, value in settings.items() if "." not in key]
    pipeline.write_config("\n".join([*(f"{key} = {value}" for key, value in pipeline_settings.items()), *sections]))


def load_tables(db, pipeline, cases):
    del pipeline.flags["--publication"]
    (pipeline.work_directory / "hmac.key").write_text("a third key of 16 bytes")
    db.execute_sql(";".join(case.ddl.format(table=table) for table, case in cases.items()))
    write_case_config(pipeline, cases, [])
    pipeline.run_command("apply", "--yes")
    pipeline.run_command("run", "--until-caught-up")


def run_unchecked(pipeline, *arguments):
    """Returns the exit code, stdout and stderr."""
    with pipeline.spawn_command(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        stdout, stderr = process.communicate(timeout=120)
    assert_no_panic(stderr.decode())
    return process.returncode, stdout.decode(), stderr.decode()


def count_records(pipeline):
    """Returns the number of committed records, and of tombstones, in each topic."""
    messages = list(read_records(pipeline, "read_committed", include_internal=False))
    return Counter(m.topic() for m in messages), Counter(m.topic() for m in messages if m.value() is None)


def assert_predictions(pipeline, cases, changed_tables):
    """Applies the config on disk, and compares every table's predicted and actual transition."""
    plan = json.loads(pipeline.run_command("plan", "--json").stdout)
    old_counts, old_tombstone_counts = count_records(pipeline)
    pipeline.run_command("apply", "--yes")
    log_events = parse_log_events(run_unchecked(pipeline, "run", "--until-caught-up")[2])
    # A repair that finds no difference sends no record.
    repaired_tables = {logged["table"] for logged in log_events if logged["event"] == "repair_finished"}
    new_counts, new_tombstone_counts = count_records(pipeline)
    status = pipeline.get_status()
    assert status["blocked"] is None

    actual = {}
    for table in status["tables"]:
        topic = table["topic"]
        if table["state"] == "stale":
            actual[table["table"]] = "stale"
        elif table["table"] in repaired_tables:
            actual[table["table"]] = "repair"
        elif new_counts[topic] > old_counts[topic]:
            actual[table["table"]] = "repair" if old_counts[topic] else "load"
        elif table["state"] != "left":
            actual[table["table"]] = "none"
    assert {table["table"]: table["transition"] for table in plan["tables"]} == actual
    expected = {
        f"public.{cases[table].published_as.format(table=table)}": cases[table].expected for table in changed_tables
    }
    assert {table: actual[table] for table in expected} == expected
    assert {table["table"]: table["topic"] for table in plan["tables"]}.items() <= {
        table["table"]: table["topic"] for table in status["tables"]
    }.items()
    for table in plan["tables"]:
        if new_tombstone_counts[table["topic"]] > old_tombstone_counts[table["topic"]]:
            assert "deleted from the topic" in table["effect"], table


def test_table_keys(db, pipeline):
    load_tables(db, pipeline, TABLE_CASES)
    db.execute_sql(";".join(case.migration.format(table=table) for table, case in TABLE_CASES.items()))
    write_case_config(pipeline, TABLE_CASES, TABLE_CASES)
    assert_predictions(pipeline, TABLE_CASES, TABLE_CASES)


def test_pipeline_keys(db, pipeline):
    load_tables(db, pipeline, PIPELINE_CASES)
    changed_tables = []
    for table in PIPELINE_CASES:
        changed_tables.append(table)
        write_case_config(pipeline, PIPELINE_CASES, changed_tables)
        assert_predictions(pipeline, PIPELINE_CASES, [table])


def test_message_keys(db, pipeline):
    load_tables(db, pipeline, MESSAGE_CASES)
    accepted_tables = [table for table, case in MESSAGE_CASES.items() if case.expected != "blocked"]
    write_case_config(pipeline, MESSAGE_CASES, accepted_tables)
    assert_predictions(pipeline, MESSAGE_CASES, accepted_tables)

    write_case_config(pipeline, MESSAGE_CASES, MESSAGE_CASES)
    plan = json.loads(run_unchecked(pipeline, "plan", "--json")[1])
    blocked_tables = {table["table"] for table in plan["tables"] if table["transition"] == "blocked"}
    assert blocked_tables == {f"public.{table}" for table in MESSAGE_CASES.keys() - accepted_tables}
    pipeline.assert_command_fails("run --until-caught-up", "incompatible_table_change")


def test_blocking_and_refused_changes(db, pipeline):
    """A blocked run stores no definition, so each case starts from the state of the first load."""
    load_tables(db, pipeline, FAILING_CASES)
    for table, case in FAILING_CASES.items():
        write_case_config(pipeline, FAILING_CASES, [table])
        plan = json.loads(run_unchecked(pipeline, "plan", "--json")[1])
        is_refused = run_unchecked(pipeline, "apply", "--yes")[0] != 0
        assert is_refused == bool(plan["problems"]) == (case.expected == "refused"), table
        exit_code, _, stderr = run_unchecked(pipeline, "run", "--until-caught-up")
        error_codes = set(ERROR_CODE.findall(stderr))
        assert exit_code in (1, 2), table
        assert error_codes, stderr
        if not is_refused:
            assert error_codes <= {warning["code"] for warning in plan["warnings"]}, table
            transitions = {planned["table"]: planned["transition"] for planned in plan["tables"]}
            assert (transitions[f"public.{table}"] == "blocked") == (error_codes != {"too_many_tables"}), table


def test_every_config_key_has_a_case_or_no_table_effect():
    schema = json.loads((ROOT / "schemas/config.json").read_text())

    def list_keys(reference):
        return set(schema["$defs"][reference["$ref"].split("/")[-1]]["properties"])

    keys = list_keys(schema["properties"].pop("tables")["additionalProperties"])
    for name, definition in schema["properties"].items():
        keys |= {f"{name}.{key}" for key in list_keys(definition)} if "$ref" in definition else {name}
    cases = [*TABLE_CASES.values(), *PIPELINE_CASES.values(), *FAILING_CASES.values(), *MESSAGE_CASES.values()]
    # One declaration gives a `[messages]` key and its override in a table's section, so they share a case.
    message_keys = {f"messages.{key}" for case in MESSAGE_CASES.values() for key in case.change}
    assert keys == {key for case in cases for key in case.change} | message_keys | KEYS_WITHOUT_TABLE_EFFECT
