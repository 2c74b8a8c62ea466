"""`kafka.delivery = "idempotent"`: the commands, changes of mode, the state's epochs and a paused former leader."""

import json
import signal
import threading
from contextlib import ExitStack

import pytest
from confluent_kafka import KafkaException, Producer
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    ResourceType,
)

from harness.consistency import assert_topics_match_tables
from harness.database import Database
from harness.pipeline import Pipeline
from harness.postgres import Postgres
from harness.process import wait_until
from harness.proxy import PRODUCE, KafkaProxy, Proxy
from harness.records import replay_ids
from harness.secured import SecuredKafka, TlsIdentity

IDEMPOTENT = 'kafka.delivery = "idempotent"\n'
TRANSACTIONAL = 'kafka.delivery = "transactional"\n'
TERMINATE_WALSENDER = "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE slot_name = %s"


def get_port(address):
    return int(address.rsplit(":", 1)[1].split("/")[0])


class HoldingProxy(KafkaProxy):
    """Advertises itself as the broker. While `is_open` is clear, it holds Produce requests instead of dropping them."""

    def __init__(self, brokers):
        super().__init__(get_port(brokers), {})
        self.is_open, self.held_requests = threading.Event(), []
        self.is_open.set()

    def _receive_request(self, connection):
        request = super()._receive_request(connection)
        if request and int.from_bytes(request[4:6]) == PRODUCE and not self.is_open.is_set():
            self.held_requests.append(request)
            self.is_open.wait()
        return request

    def _receive_response(self, connection):
        broker, proxy = (b"127.0.0.1" + port.to_bytes(4) for port in (self.target_port, get_port(self.address)))
        return super()._receive_response(connection).replace(broker, proxy)


class BrokerWithoutTransactions(SecuredKafka):
    """It keeps Kafka's default replication factor for the transaction log, which one broker cannot create."""

    def __init__(self, identity):
        super().__init__(identity, identity, "app", "unused")
        with self.brokers[0].config_path.open("a") as config:
            config.write("transaction.state.log.replication.factor=3\n")

    def _accepts_transactions(self):
        try:
            return bool(self._admin.list_topics(timeout=1).brokers)
        except KafkaException:
            return False


def start_pipeline(pipeline, config=IDEMPOTENT):
    pipeline.write_config(config)
    pipeline.start_process()
    pipeline.wait_until_caught_up()


def append_record(pipeline, topic_suffix, key, value, partition=0):
    producer = Producer({"bootstrap.servers": pipeline.topics.brokers, "linger.ms": 0})
    producer.produce(f"{pipeline.name}.{topic_suffix}", value, key, partition)
    assert producer.flush(30) == 0


def read_state(pipeline):
    """Returns what compaction would leave of the state topic."""
    latest = {message.key().decode(): message.value() for message in pipeline.topics.read_messages("state")}
    return {key: value for key, value in latest.items() if value is not None}


def list_epochs(pipeline):
    return sorted({int(key.split()[1]) for key in read_state(pipeline) if key.startswith("epoch ")})


def count_offsets(pipeline):
    return pipeline.topics.sum_end_offsets(pipeline.topics.list_partitions())


def test_loads_repairs_and_commands_need_no_transaction(db, pipeline, item_table):
    db.execute_sql("""
        CREATE TABLE visit (page int); ALTER TABLE visit REPLICA IDENTITY FULL;
        INSERT INTO visit SELECT generate_series(1, 20);
        ALTER PUBLICATION pub ADD TABLE visit
    """)
    start_pipeline(pipeline)
    db.execute_sql("DELETE FROM item WHERE id > 90; INSERT INTO visit VALUES (1)")
    db.execute_sql("ALTER TABLE item ADD rank int DEFAULT 7; ALTER TABLE item ALTER label TYPE int USING id")
    pipeline.wait_until_caught_up()
    assert pipeline.find_log_events("repair_finished", table="public.item")
    pipeline.run_command("resync", "public.visit")
    db.execute_sql("TRUNCATE item; INSERT INTO item VALUES (5, 5, 5)")
    pipeline.wait_until_caught_up()

    assert_topics_match_tables(pipeline)
    pipeline.run_command("verify")
    pipeline.run_command("status", "--check")
    assert count_offsets(pipeline) == len(list(pipeline.topics.read_messages())), "an offset has a commit marker"
    assert not pipeline.find_log_events("foreign_records_detected")
    acls = json.loads(pipeline.run_command("plan", "--json").stdout)["access"]["kafka"]
    assert {acl["resource"] for acl in acls} == {"topic"}
    assert pipeline.terminate_process() == 0
    pipeline.run_command("teardown", "--yes")
    assert not db.list_slots()


def test_the_mode_changes_after_a_crash_in_both_directions(db, pipeline):
    db.execute_sql("""
        CREATE TABLE visit (page int); ALTER TABLE visit REPLICA IDENTITY FULL; CREATE PUBLICATION pub FOR TABLE visit
    """)
    start_pipeline(pipeline, TRANSACTIONAL)
    assert list_epochs(pipeline) == []
    row_count = 0
    for config in (IDEMPOTENT, IDEMPOTENT, TRANSACTIONAL, TRANSACTIONAL):
        end_offset = count_offsets(pipeline)
        db.execute_sql("INSERT INTO visit SELECT generate_series(%s::int + 1, %s::int + 8000)", row_count, row_count)
        row_count += 8000
        wait_until(lambda: count_offsets(pipeline) > end_offset + 1, "a record", poll_interval=0.001)  # noqa: B023
        pipeline.kill_process()
        start_pipeline(pipeline, config)
        assert len(list_epochs(pipeline)) == 1
    assert [event.value["after"]["page"] for event in pipeline.read_events("public.visit")] == list(
        range(1, row_count + 1)
    )
    assert not pipeline.find_log_events("foreign_records_detected")


def test_a_lower_epoch_is_ignored_and_a_higher_one_fences(db, pipeline, item_table):
    start_pipeline(pipeline)
    [epoch] = list_epochs(pipeline)
    stale_checkpoint = json.loads(read_state(pipeline)[f"epoch {epoch} commit"])
    stale_checkpoint["checkpoint"]["publication"] = "stale"

    append_record(pipeline, "state", f"epoch {epoch + 1} claim", '{"epoch":{}}')
    pipeline.wait_for_state("streaming")
    pipeline.wait_until_caught_up()
    assert pipeline.find_log_events(code="leadership_lost", cause=str(epoch + 1))
    assert pipeline.terminate_process() == 0

    append_record(pipeline, "state", f"epoch {epoch} b table public.item", "null")
    for key in (f"epoch {epoch} commit", "checkpoint"):
        append_record(pipeline, "state", key, json.dumps(stale_checkpoint))
    db.execute_sql("DELETE FROM item WHERE id = 1")
    start_pipeline(pipeline)
    assert [event.value and event.value["op"] for event in pipeline.read_events("public.item")].count("r") == 100
    assert_topics_match_tables(pipeline)
    assert epoch not in list_epochs(pipeline)


@pytest.mark.slow
def test_the_state_survives_the_brokers_compaction(db, pipeline, item_table):
    start_pipeline(pipeline)
    settings = {"segment.ms": "100", "min.cleanable.dirty.ratio": "0.01", "min.compaction.lag.ms": "0"}
    entries = [ConfigEntry(*setting, incremental_operation=AlterConfigOpType.SET) for setting in settings.items()]
    resource = ConfigResource(ResourceType.TOPIC, f"{pipeline.name}.state", incremental_configs=entries)
    pipeline.topics.admin.incremental_alter_configs([resource])[resource].result()
    [stale_epoch] = list_epochs(pipeline)
    stale_records = read_state(pipeline)
    pipeline.kill_process()
    start_pipeline(pipeline)
    for column in ("first", "second", "third"):
        db.execute_sql(f"ALTER TABLE item ADD {column} int; UPDATE item SET {column} = 1 WHERE id = 1")
        pipeline.wait_until_caught_up()
    assert pipeline.terminate_process() == 0
    for key, value in stale_records.items():
        append_record(pipeline, "state", key, value)

    def is_compacted():
        append_record(pipeline, "state", "open", None)  # A segment rolls only at a write.
        keys = [message.key() for message in pipeline.topics.read_messages("state") if message.key() != b"open"]
        return len(keys) == len(set(keys))

    wait_until(is_compacted, "the state topic to be compacted", poll_interval=1)
    offset_count = count_offsets(pipeline)
    start_pipeline(pipeline)
    assert count_offsets(pipeline) == offset_count
    assert stale_epoch not in list_epochs(pipeline)
    pipeline.run_command("verify")


@pytest.mark.slow
def test_a_state_larger_than_the_producers_queue_changes_mode_whole(pipeline, item_table):
    """It has as many records and bytes as that of 10,000 tables."""
    start_pipeline(pipeline, TRANSACTIONAL)
    assert pipeline.terminate_process() == 0
    producer = Producer({"bootstrap.servers": pipeline.topics.brokers, "compression.type": "lz4"})
    expected = {f"sent {index}": json.dumps({"sent": [f"{index:01000}", []]}).encode() for index in range(20_000)}
    for key, value in expected.items():
        producer.produce(f"{pipeline.name}.state", value, key, 0)
    assert producer.flush(30) == 0
    for config in (IDEMPOTENT, IDEMPOTENT, TRANSACTIONAL):
        pipeline.write_config(config)
        pipeline.run_command("run", "--until-caught-up")
    messages = list(pipeline.topics.read_messages("state"))
    [epoch] = list_epochs(pipeline)
    marker_index = [message.key() for message in messages].index(f"epoch {epoch} plain".encode())
    rewritten = {message.key().decode(): message.value() for message in messages[marker_index:]}
    assert {key: value for key, value in rewritten.items() if key.startswith("sent ")} == expected


def test_a_leader_without_the_lock_stops_although_its_connection_is_open(db, pipeline, item_table):
    with Proxy(get_port(db.url.rsplit("/", 1)[0])) as proxy:
        pipeline.flags["--postgres"] = f"postgres://postgres@{proxy.address}/{db.name}"
        start_pipeline(pipeline)
        port = db.query_value(
            "SELECT client_port FROM pg_stat_replication JOIN pg_replication_slots ON pid = active_pid "
            "WHERE slot_name = %s",
            pipeline.name,
        )
        next(connection for connection in proxy.list_connections() if connection.port == port).drop_traffic()
        db.execute_sql(TERMINATE_WALSENDER, pipeline.name)
        pipeline.wait_for_log_event(code="leadership_lost", cause="no longer holds the leader lock")
        pipeline.wait_until_caught_up()


@pytest.mark.slow
def test_held_rows_time_out_and_are_sent_once(db, pipeline, item_table, brokers):
    with HoldingProxy(brokers) as proxy:
        pipeline.flags["--brokers"] = proxy.address
        start_pipeline(pipeline, f'{IDEMPOTENT}kafka.properties."message.timeout.ms" = 2000')
        confirmed_query = "SELECT confirmed_flush_lsn >= %s::pg_lsn FROM pg_replication_slots WHERE slot_name = %s"
        for connection in proxy.list_connections():
            connection.drops_responses = True
        lsn = db.query_value(
            "UPDATE item SET label = 'new' WHERE id = 1 RETURNING (pg_current_wal_insert_lsn() + 1)::text"
        )
        pipeline.wait_for_log_event(code="kafka_unavailable", cause="message.timeout.ms")
        assert not db.query_value(confirmed_query, lsn, pipeline.name)
        pipeline.wait_until_caught_up()
        assert [event.value["op"] for event in pipeline.read_events("public.item")].count("u") == 1


@pytest.mark.parametrize(
    ("trigger", "config"),
    [
        ("wait", IDEMPOTENT),
        pytest.param("gap", IDEMPOTENT, marks=pytest.mark.slow),
        pytest.param("timer", f'{IDEMPOTENT}kafka.properties."message.timeout.ms" = 5000', marks=pytest.mark.slow),
        pytest.param("restart", IDEMPOTENT, marks=pytest.mark.slow),
        pytest.param("gap", TRANSACTIONAL, marks=pytest.mark.slow),
    ],
    ids=["wait", "gap", "timer", "restart", "transactional_successor"],
)
def test_the_late_records_of_a_paused_leader_are_repaired(db, pipeline, item_table, brokers, trigger, config):
    with ExitStack() as stack:
        proxy = stack.enter_context(HoldingProxy(brokers))
        stack.callback(proxy.is_open.set)
        former = Pipeline(db, proxy.address)
        stack.callback(former.release_resources)
        start_pipeline(former, f"{IDEMPOTENT}topics.partitions = 1")
        pipeline.write_config(f"{config}\ntopics.partitions = 1")
        pipeline.start_process()
        pipeline.wait_for_state("standby")

        # The first change also stores the state that the rows of the second depend on.
        db.execute_sql("UPDATE item SET label = 'first' WHERE id = 1")
        former.wait_until_caught_up()
        proxy.is_open.clear()
        db.execute_sql("DELETE FROM item WHERE id = 2; UPDATE item SET label = 'stale'")
        wait_until(lambda: any(b"public.item" in request for request in proxy.held_requests), "the rows to be held")
        former.process.send_signal(signal.SIGSTOP)
        db.execute_sql(TERMINATE_WALSENDER, pipeline.name)
        db.execute_sql(
            "UPDATE item SET label = 'fresh'; DELETE FROM item WHERE id % 10 = 1; INSERT INTO item VALUES (2)"
        )
        pipeline.wait_until_caught_up()
        assert_topics_match_tables(pipeline)

        if trigger == "restart":
            pipeline.kill_process()
        end_offset = count_offsets(pipeline)
        proxy.is_open.set()
        wait_until(lambda: count_offsets(pipeline) > end_offset, "the held rows to arrive")
        if trigger == "wait":
            former.process.send_signal(signal.SIGCONT)
            former.wait_for_state("standby")
            pipeline.wait_until_caught_up()
        elif trigger == "gap":
            db.execute_sql("INSERT INTO item VALUES (101)")
        elif trigger == "restart":
            pipeline.start_process()
        pipeline.wait_for_log_event("foreign_records_detected", table="public.item")
        pipeline.wait_until_caught_up()
        pipeline.run_command("verify")

        expected = dict(db.execute_sql("SELECT id, label FROM item"))
        events = [event for event in pipeline.read_events("public.item") if event.value]
        assert replay_ids(pipeline, "public.item") == set(expected)
        for ordered in (events, sorted(events, key=lambda event: event.value["source"]["position"])):
            rows = {event.key["id"]: event.value["after"] for event in ordered}
            assert {key: row["label"] for key, row in rows.items() if row} == expected


@pytest.mark.slow
def test_a_foreign_record_before_a_stop_is_repaired_after_it(pipeline, item_table):
    start_pipeline(pipeline)
    record = next(pipeline.topics.read_messages("public.item"))
    append_record(pipeline, "public.item", record.key(), None, record.partition())
    assert pipeline.terminate_process() == 0
    start_pipeline(pipeline)
    assert pipeline.find_log_events("foreign_records_detected", topic=f"{pipeline.name}.public.item")
    assert replay_ids(pipeline, "public.item") == set(range(1, 101))


@pytest.mark.slow
def test_a_cluster_without_transactions_and_a_user_without_their_acl(db, item_table, tmp_path):
    """The checks share one test because the broker is slow to start."""
    identity = TlsIdentity(tmp_path, "app")
    with BrokerWithoutTransactions(identity) as kafka, Pipeline(db, kafka.address) as pipeline:
        pipeline.write_config(TRANSACTIONAL)
        pipeline.assert_command_fails("run --until-caught-up", "kafka_config_unsupported", 'delivery = "idempotent"')
        pipeline.write_config(IDEMPOTENT)
        kafka.grant_acls(json.loads(pipeline.run_command("plan", "--json").stdout)["access"]["kafka"])

        pipeline.flags["--brokers"] = kafka.mtls_address
        properties = f"""
            [kafka.properties]
            "security.protocol" = "SSL"
            "ssl.ca.location" = "{identity.certificate}"
            "ssl.certificate.location" = "{identity.certificate}"
            "ssl.key.location" = "{identity.key}"
        """
        pipeline.write_config(TRANSACTIONAL + properties)
        pipeline.assert_command_fails("run --until-caught-up", "kafka_permission_denied", 'delivery = "idempotent"')
        start_pipeline(pipeline, IDEMPOTENT + properties)
        db.execute_sql("DELETE FROM item WHERE id > 50")
        pipeline.kill_process()
        start_pipeline(pipeline, IDEMPOTENT + properties)
        assert_topics_match_tables(pipeline)
        pipeline.run_command("verify")
        assert pipeline.terminate_process() == 0
        pipeline.run_command("teardown", "--yes")


@pytest.mark.slow
def test_cutover_keeps_the_mode(brokers):
    with (
        Postgres(18) as old_server,
        Postgres(18) as new_server,
        Database(old_server.url) as old,
        Database(new_server.url, old.name) as new,
        Pipeline(old, brokers) as pipeline,
    ):
        for db in (old, new):
            db.execute_sql("""
                CREATE TABLE item (id int PRIMARY KEY); INSERT INTO item VALUES (1);
                CREATE PUBLICATION pub FOR TABLE item
            """)
        start_pipeline(pipeline)
        pipeline.run_command("cutover", "--to", new.url)
        pipeline.terminate_process()
        new.execute_sql("INSERT INTO item VALUES (2)")
        pipeline.database, pipeline.flags["--postgres"] = new, new.url
        start_pipeline(pipeline)
        assert [event.value["op"] for event in pipeline.read_events("public.item")] in (["r", "c"], ["c", "r"])
        assert all(key.startswith("epoch ") or key == "blocked" for key in read_state(pipeline))
        assert_topics_match_tables(pipeline)
