"""`takeover` from real Debezium's records, restored as of a crash that each test chooses."""

import json
import random
from collections import Counter
from urllib.parse import urlsplit

import pytest
from confluent_kafka.admin import ConfigResource

from harness.database import Database
from harness.postgres import Postgres
from harness.process import wait_until
from harness.proxy import Proxy
from harness.takeover import (
    PLAIN_JSON_SETTINGS,
    build_settings,
    describe_message,
    describe_partitions,
    import_connector,
    read_partitions,
    record_connectors,
)

pytestmark = pytest.mark.slow

SCHEMA = """
    CREATE TABLE item (id int PRIMARY KEY, quantity int);
    CREATE TABLE stock (id int PRIMARY KEY, quantity int);
    CREATE TABLE document (id int PRIMARY KEY, title text, attachment text);
    ALTER TABLE document ALTER attachment SET STORAGE EXTERNAL;
    CREATE TABLE visit (page int);
    ALTER TABLE visit REPLICA IDENTITY FULL;
    CREATE TABLE unused (id int PRIMARY KEY);
    CREATE TABLE outbox (
        id uuid PRIMARY KEY DEFAULT gen_random_uuid(), aggregatetype text, aggregateid text, payload text
    );
    INSERT INTO item SELECT g, 0 FROM generate_series(1, 20) g;
    INSERT INTO stock SELECT g, 0 FROM generate_series(1, 20) g;
    INSERT INTO document SELECT g, 'draft', repeat('x', 5000) FROM generate_series(1, 3) g;
    CREATE PUBLICATION pub FOR ALL TABLES
"""
WORKLOAD = r"""
    UPDATE item SET quantity = 1 WHERE id <= 6;
    BEGIN;
    DELETE FROM item WHERE id <= 6;
    UPDATE stock SET quantity = 2 WHERE id <= 9;
    INSERT INTO outbox (aggregatetype, aggregateid, payload) SELECT 'order', g % 4, '{}' FROM generate_series(1, 12) g;
    UPDATE item SET id = id + 100 WHERE id BETWEEN 7 AND 12;
    DELETE FROM outbox;
    COMMIT;
    \copy item (id) FROM PROGRAM 'seq 201 230'
    \copy visit FROM PROGRAM 'seq 1 20'
    UPDATE document SET title = 'final' WHERE id = 2;
    INSERT INTO visit VALUES (1), (1);
    INSERT INTO outbox (aggregatetype, aggregateid, payload) VALUES ('order', '1', '{}'), ('invoice', '1', '{}');
    UPDATE item SET quantity = 3 WHERE id > 220;
"""
UNWRAP_SETTINGS = {
    "table.include.list": "public.item",
    "transforms": "unwrap",
    "transforms.unwrap.type": "io.debezium.transforms.ExtractNewRecordState",
    "transforms.unwrap.delete.tombstone.handling.mode": "delete-to-tombstone",
}
VARIANTS = {
    "envelope": {"table.exclude.list": "public.outbox", "provide.transaction.metadata": "true"},
    "shared": {
        "table.include.list": "public.item,public.stock",
        "transforms": "route",
        "transforms.route.type": "org.apache.kafka.connect.transforms.RegexRouter",
        "transforms.route.regex": ".*",
        "transforms.route.replacement": "{prefix}.all",
    },
    "flat_with_lsn": UNWRAP_SETTINGS | {"transforms.unwrap.add.fields": "op,source.lsn"},
    "flat": UNWRAP_SETTINGS,
    "flat_stock": UNWRAP_SETTINGS | {"table.include.list": "public.stock"},
    "outbox": {
        "table.include.list": "public.outbox",
        "transforms": "outbox",
        "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
        "transforms.outbox.route.topic.replacement": "{prefix}.event.${routedByValue}",
    },
}
REPEAT_WARNING = "Repeats cannot be excluded"


@pytest.fixture(scope="module")
def recording(postgres_url, brokers):
    with Database(postgres_url) as database:
        database.execute_sql(SCHEMA)
        variants = {variant: PLAIN_JSON_SETTINGS | overrides for variant, overrides in VARIANTS.items()}
        yield record_connectors(database, brokers, variants, WORKLOAD)


@pytest.fixture(scope="module")
def truncate_recording(brokers):
    """On the oldest version of PostgreSQL."""
    workload = """
        UPDATE item SET quantity = 1 WHERE id <= 6; INSERT INTO visit VALUES (1), (2);
        TRUNCATE item, visit;
        INSERT INTO item SELECT g, 2 FROM generate_series(15, 25) g; INSERT INTO visit VALUES (3), (4);
    """
    skipped = PLAIN_JSON_SETTINGS | {"table.include.list": "public.item,public.visit"}
    with Postgres(13) as server, Database(server.url) as database:
        database.execute_sql(SCHEMA)
        variants = {"skipped": skipped, "sent": skipped | {"skipped.operations": "none"}}
        yield record_connectors(database, brokers, variants, workload)


def keep_all(_, snapshot, streamed):
    return snapshot + streamed


def keep_half(_, snapshot, streamed):
    return snapshot + streamed[: len(streamed) // 2]


def run_takeover(pipeline, *flags, exit_code=0):
    output = pipeline.run_command("takeover", "--slot", f"{pipeline.name}_debezium", *flags, exit_code=exit_code).stdout
    print(output)  # pytest shows it if the test failed
    return output


def allow_sweeps(pipeline, *removed_lines):
    text = (pipeline.work_directory / "pgsluice.toml").read_text()
    for line in ("sweep = false\n", *removed_lines):
        assert line in text
        text = text.replace(line, "")
    pipeline.write_config(text)


def list_own_slots(pipeline):
    return [slot for slot in pipeline.database.list_slots() if not slot.startswith("recorded_")]


def assert_continues_exactly(recording, variant, pipeline):
    """Runs the pipeline, and asserts that the topics then are as if Debezium had never stopped."""
    assert list_own_slots(pipeline) == [pipeline.name]
    pipeline.run_command("run", "--until-caught-up")
    expected = describe_partitions(recording.connectors[variant].partitions)
    assert describe_partitions(read_partitions(pipeline.topics)) == expected


def assert_refused(pipeline, code, *identifiers):
    topics = set(pipeline.topics.admin.list_topics(timeout=30).topics)
    pipeline.assert_command_fails(f"takeover --yes --slot {pipeline.name}_debezium", code, *identifiers)
    assert list_own_slots(pipeline) == [f"{pipeline.name}_debezium"]
    assert not any(pipeline.name in name for name in set(pipeline.topics.admin.list_topics(timeout=30).topics) - topics)


def check_random_crash(recording, variant, rng):
    def keep_prefix(_, snapshot, streamed):
        return snapshot + streamed[: rng.randint(0, len(streamed))]

    with recording.restore_connector(variant, keep_prefix) as pipeline:
        assert REPEAT_WARNING not in run_takeover(pipeline, "--yes")
        assert_continues_exactly(recording, variant, pipeline)


@pytest.mark.parametrize("variant", ["envelope", "shared", "flat_with_lsn", "outbox"])
def test_each_partition_continues_where_debezium_stopped(recording, variant, seed):
    rng = random.Random(seed)
    for _ in range(3):
        check_random_crash(recording, variant, rng)


def test_a_takeover_needs_no_transaction(recording):
    with recording.restore_connector("envelope", keep_half) as pipeline:
        config = (pipeline.work_directory / "pgsluice.toml").read_text()
        if "[kafka]\n" not in config:
            config += "\n[kafka]\n"
        pipeline.write_config(config.replace("[kafka]\n", '[kafka]\ndelivery = "idempotent"\n'))
        run_takeover(pipeline, "--yes")
        assert all(message.key().startswith(b"epoch ") for message in pipeline.topics.read_messages("state"))
        assert_continues_exactly(recording, "envelope", pipeline)


@pytest.mark.parametrize("variant", ["skipped", "sent"])
def test_a_backlog_with_a_truncate_has_every_change_once(truncate_recording, variant, seed):
    check_random_crash(truncate_recording, variant, random.Random(seed))
    with truncate_recording.restore_connector(variant, keep_all) as pipeline:
        run_takeover(pipeline, "--yes")
        assert_continues_exactly(truncate_recording, variant, pipeline)


@pytest.mark.parametrize("select_messages", [keep_half, keep_all])
def test_with_sweeps_a_truncate_in_the_backlog_deletes_debeziums_rows(truncate_recording, select_messages):
    with truncate_recording.restore_connector("skipped", select_messages) as pipeline:
        allow_sweeps(pipeline, 'skip = ["truncate"]\n')
        run_takeover(pipeline, "--yes")
        pipeline.start_process()
        assert pipeline.run_command("verify").stdout.endswith("13 rows in 2 tables: no difference.\n")


def test_a_delete_gets_its_missing_tombstone(recording):
    def keep_first_delete(_, snapshot, streamed):
        tombstones = [index for index, message in enumerate(streamed) if message.value() is None]
        return snapshot + streamed[: min(tombstones, default=0)]

    with recording.restore_connector("envelope", keep_first_delete) as pipeline:
        run_takeover(pipeline, "--yes")
        assert_continues_exactly(recording, "envelope", pipeline)


def test_rows_without_a_position_are_matched_by_content_or_repeated_after_a_warning(recording):
    with recording.restore_connector("flat", keep_all) as pipeline:
        assert REPEAT_WARNING not in run_takeover(pipeline, "--yes")
        assert_continues_exactly(recording, "flat", pipeline)

    # The first change is an update, which the application could have made twice.
    with recording.restore_connector("flat", lambda _, snapshot, streamed: snapshot + streamed[:1]) as pipeline:
        assert run_takeover(pipeline, "--yes").startswith(REPEAT_WARNING)
        pipeline.run_command("run", "--until-caught-up")
        for key, messages in read_partitions(pipeline.topics).items():
            expected = recording.connectors["flat"].partitions[key]
            assert Counter(map(describe_message, messages)) >= Counter(map(describe_message, expected))


def test_an_interrupted_replay_is_not_repeated_and_is_repaired(recording):
    def add_replay(key, snapshot, streamed):
        return snapshot + streamed + (streamed[:1] if key[0] == "public.item" else [])

    with recording.restore_connector("envelope", add_replay) as pipeline:
        before = describe_partitions(read_partitions(pipeline.topics))
        assert "verify --repair" in run_takeover(pipeline, "--yes")
        pipeline.run_command("run", "--until-caught-up")
        assert describe_partitions(read_partitions(pipeline.topics)) == before


def test_the_dry_run_reports_wrong_rows_and_repair_corrects_them(recording):
    def lose_records(key, snapshot, streamed):
        """Loses the snapshot of item 15, and the delete of item 3. Debezium has yet to send the last update."""
        if key[0] != "public.item":
            return snapshot + streamed
        snapshot = [message for message in snapshot if message.key() != b'{"id":15}']
        streamed = [message for message in streamed if message.key() != b'{"id":3}']
        return snapshot + [message for message in streamed if b'"quantity":3' not in (message.value() or b"")]

    with recording.restore_connector("envelope", lose_records) as pipeline:
        before = describe_partitions(read_partitions(pipeline.topics))
        report = " ".join(run_takeover(pipeline, "--dry-run", exit_code=3).split())
        assert "DIFFERS public.document, 3 rows 1 altered: id=2 " in report
        assert "1 missing: id=15 1 surplus: id=3 " in report
        assert "ok public.stock" in report
        assert "ok public.visit" in report
        assert describe_partitions(read_partitions(pipeline.topics)) == before
        assert list_own_slots(pipeline) == [f"{pipeline.name}_debezium"]

        run_takeover(pipeline, "--yes")
        pipeline.start_process()
        pipeline.wait_until_caught_up()
        counts = {key: len(messages) for key, messages in read_partitions(pipeline.topics).items()}
        assert "only with `events.sweep = true`" in pipeline.run_command("verify", "--repair", exit_code=3).stdout
        added = [
            (topic, message.key(), json.loads(message.value())["op"])
            for (topic, partition), messages in read_partitions(pipeline.topics).items()
            for message in messages[counts.get((topic, partition), 0) :]
        ]
        # The imported config does not allow a delete that Debezium would not have sent.
        assert sorted(added) == [("public.document", b'{"id":2}', "r"), ("public.item", b'{"id":15}', "r")]

        allow_sweeps(pipeline)
        pipeline.run_command("verify", "--repair")
        item_messages = pipeline.topics.read_messages("public.item")
        assert [message.value() for message in item_messages if message.key() == b'{"id":3}'][-1] is None


def test_rows_that_were_never_in_a_snapshot_are_counted_apart(recording):
    with recording.restore_connector("flat_with_lsn", lambda _, snapshot, streamed: streamed) as pipeline:
        assert "8 missing, which is allowed: Debezium never" in run_takeover(pipeline, "--dry-run")


def test_a_repair_sends_no_outbox_row(recording):
    with recording.restore_connector("outbox", keep_all) as pipeline:
        run_takeover(pipeline, "--dry-run")
        run_takeover(pipeline, "--yes")
        pipeline.start_process()
        pipeline.run_command("verify", "--repair")
        expected = describe_partitions(recording.connectors["outbox"].partitions)
        assert describe_partitions(read_partitions(pipeline.topics)) == expected


def test_topics_keep_their_settings_and_belong_to_the_pipeline(recording):
    with recording.restore_connector("envelope", keep_half) as pipeline:
        resource = ConfigResource("topic", f"{pipeline.name}.public.item")

        def read_settings():
            entries = pipeline.topics.admin.describe_configs([resource])[resource].result()
            return {name: entry.value for name, entry in entries.items()}

        settings = read_settings()
        assert settings["cleanup.policy"] == "delete"
        assert int(settings["retention.ms"]) > 0
        run_takeover(pipeline, "--yes")
        assert "already" in run_takeover(pipeline, "--yes")
        assert_continues_exactly(recording, "envelope", pipeline)
        assert read_settings() == settings
        assert f"{pipeline.name}.public.item" in pipeline.run_command("teardown", "--topics", "--yes").stdout


def test_refusals_change_nothing(recording):
    def drop_last_snapshot_record(_, snapshot, streamed):
        return [message for message in snapshot if b'"snapshot":"last"' not in message.value()]

    with recording.restore_connector("envelope", drop_last_snapshot_record) as pipeline:
        assert_refused(pipeline, "takeover_snapshot_unfinished")

    with recording.restore_connector("envelope", keep_half) as pipeline:
        settings = build_settings(recording.database, pipeline.name, recording.connectors["envelope"].overrides)
        for overrides, identifier in [
            ({"key.converter.schemas.enable": "true"}, "key"),
            ({"key.converter": "org.apache.kafka.connect.storage.StringConverter"}, "key"),
            ({"message.key.columns": "public.item:id,quantity"}, "public.item"),
            ({"value.converter.schemas.enable": "true"}, "value"),
            (UNWRAP_SETTINGS | {"table.exclude.list": ""}, "format"),
            ({"topic.prefix": f"{pipeline.name}_other"}, f"{pipeline.name}_other"),
        ]:
            import_connector(pipeline, {name: value for name, value in (settings | overrides).items() if value})
            assert_refused(pipeline, "takeover_topic_incompatible", identifier)
        import_connector(pipeline, settings)
        pipeline.assert_command_fails("takeover --yes --slot absent", "takeover_slot_unusable", "absent")
        pipeline.assert_command_fails(f"takeover --slot {pipeline.name}_debezium", "confirmation_required", exit_code=2)


def test_an_unfinished_snapshot_of_unmarked_rows_is_refused(recording):
    with recording.restore_connector("flat_stock", lambda _, snapshot, streamed: snapshot[:1]) as pipeline:
        assert_refused(pipeline, "takeover_snapshot_unfinished", "public.stock")


def test_another_partitioner_is_refused(recording):
    partitions = recording.connectors["flat"].partitions

    def rotate_partitions(key, *_):
        return partitions[key[0], (key[1] + 1) % 3]

    with recording.restore_connector("flat", rotate_partitions) as pipeline:
        assert_refused(pipeline, "takeover_topic_incompatible", "partition")


def test_a_newer_publication_is_refused(recording):
    recording.database.execute_sql("CREATE PUBLICATION newer FOR ALL TABLES")
    with recording.restore_connector("envelope", keep_half) as pipeline:
        pipeline.flags["--publication"] = "newer"
        assert_refused(pipeline, "takeover_publication_too_new", "newer")


class InterruptingProxy(Proxy):
    """Closes every connection at the first request that contains `text`, once the server has answered it or before."""

    def __init__(self, target_port, text, is_executed):
        super().__init__(target_port)
        self.text, self.is_executed, self.interrupted_connection = text, is_executed, None

    def _receive_request(self, connection):
        request = super()._receive_request(connection)
        if self.text in request:
            self.interrupted_connection = connection
            return request if self.is_executed else b""
        return request

    def _receive_response(self, connection):
        response = super()._receive_response(connection)
        return b"" if connection is self.interrupted_connection else response


@pytest.mark.parametrize("is_executed", [False, True])
@pytest.mark.parametrize("statement", [b"START_REPLICATION", b"false, 'pgoutput')", b"pg_drop_replication_slot"])
def test_an_interrupted_takeover_can_be_repeated(recording, statement, is_executed):
    database = recording.database
    with recording.restore_connector("envelope", keep_half) as pipeline:
        with InterruptingProxy(urlsplit(database.url).port, statement, is_executed) as proxy:
            pipeline.flags["--postgres"] = f"postgres://postgres@{proxy.address}/{database.name}?sslmode=disable"
            run_takeover(pipeline, "--yes", exit_code=1)
        pipeline.flags["--postgres"] = database.url
        wait_until(lambda: all(slot.startswith(pipeline.name) for slot in list_own_slots(pipeline)), "the copy's end")
        if statement != b"START_REPLICATION":
            pipeline.start_process()
            pipeline.wait_for_state("blocked", code="takeover_unfinished")
            pipeline.terminate_process()
        run_takeover(pipeline, "--yes")
        assert_continues_exactly(recording, "envelope", pipeline)
