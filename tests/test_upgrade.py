"""The current binary continues from the topics and the slot of the first release, and loses or repeats no record.

The first release is killed while all of its unfinished work is stalled, so the stored state does not depend on timing.
"""

import json
import signal
from collections import Counter, defaultdict
from contextlib import closing, contextmanager

from confluent_kafka import Consumer, Producer

import replay
from harness.leaks import assert_no_leak
from harness.pipeline import BINARY
from harness.records import HMAC_KEY, compute_hmac, read_records, select_rows, sort_rows, to_envelope
from harness.released import FIRST_RELEASE_COMMIT, build_release

LOAD_ROW_COUNT, SWEEP_ROW_COUNT, REINSERTED_ROW_COUNT = 3000, 200, 10
MARKER = replay.WITHHELD_MARKER.decode()

SCHEMA = f"""
    CREATE TYPE mood AS ENUM ('calm', 'busy');
    CREATE TYPE dimensions AS (width int, mood mood);
    CREATE DOMAIN price AS numeric(8, 2);
    CREATE TABLE typed (id int PRIMARY KEY, mood mood, size dimensions, price price, tags text[], at timestamptz);
    INSERT INTO typed VALUES (1, 'calm', (1, 'busy'), 1.5, '{{a}}', now());
    ALTER TABLE typed ADD backfilled int DEFAULT 1, ADD dropped int;
    ALTER TABLE typed DROP dropped;

    CREATE TABLE masked (id int PRIMARY KEY, card text, secret text, note text);
    INSERT INTO masked SELECT g, '{MARKER}1234', '{MARKER}', '{MARKER}' FROM generate_series(1, 3) g;
    CREATE TABLE tenanted (id int, tenant text, PRIMARY KEY (tenant, id));
    INSERT INTO tenanted VALUES (1, 'north'), (2, 'south');
    CREATE TABLE document (id int PRIMARY KEY, n int, body text);
    ALTER TABLE document ALTER body SET STORAGE EXTERNAL;
    INSERT INTO document VALUES (1, 0, repeat('x', 10000));

    CREATE TABLE partitioned (id int PRIMARY KEY, n int) PARTITION BY HASH (id);
    CREATE TABLE partitioned_0 PARTITION OF partitioned FOR VALUES WITH (MODULUS 2, REMAINDER 0);
    CREATE TABLE partitioned_1 PARTITION OF partitioned FOR VALUES WITH (MODULUS 2, REMAINDER 1);
    CREATE TABLE loading (LIKE partitioned INCLUDING ALL) PARTITION BY HASH (id);
    CREATE TABLE loading_0 PARTITION OF loading FOR VALUES WITH (MODULUS 2, REMAINDER 0);
    CREATE TABLE loading_1 PARTITION OF loading FOR VALUES WITH (MODULUS 2, REMAINDER 1);
    INSERT INTO loading SELECT generate_series(1, {LOAD_ROW_COUNT}), 0;
    CREATE TABLE sweeping (LIKE partitioned INCLUDING ALL);
    INSERT INTO sweeping SELECT generate_series(1, {SWEEP_ROW_COUNT}), 0;
    CREATE TABLE keyless (id int, n int);
    ALTER TABLE keyless REPLICA IDENTITY FULL;
"""
SMALL_TABLES = (
    "archived",
    "departed",
    "filtered",
    "flat",
    "held",
    "pending",
    "renamed",
    "resynced",
    "stale",
    "unloaded",
)
CONFIG = """
    kafka.properties = { "transaction.timeout.ms" = "10000" }
    outbox.prefixes = ["events"]

    [tables]
    archived.archive = true
    document = {}
    filtered.where = "id > 1"
    flat = { format = "flat", timestamps = "millis", constants.shard = "07" }
    keyless = {}
    masked = { never = ["secret"], mask = { id = "hmac", card = "last:4", note = "redact" } }
    partitioned = {}
    renamed = {}
    resynced = {}
    stale.reload = "manual"
    sweeping.partitions = 2
    tenanted.topic = "{name}.{tenant}.{table}"
    typed = {}
    unloaded.load = false
"""
EXTENDED_CONFIG = f"""{CONFIG}
    loading = {{}}
    pending.where = "id > 1"
"""


def read_json_records(pipeline, suffix):
    """Returns the key and the parsed value of each committed record of the topic `<name>.<suffix>`."""
    settings = {"bootstrap.servers": pipeline.topics.brokers, "group.id": pipeline.name, "enable.partition.eof": True}
    with closing(Consumer(settings | {"enable.auto.commit": False, "fetch.wait.max.ms": 10})) as consumer:
        messages = replay.read_partition(consumer, f"{pipeline.name}.{suffix}", 0)
        return [((message.key() or b"").decode(), json.loads(message.value() or "null")) for message in messages]


def read_state(pipeline):
    """Returns the latest record of each key of the state topic, without the tag of its kind and the table's name."""
    state = {}
    for key, record in read_json_records(pipeline, "state"):
        kind = key.partition(" ")[0]
        state[key.replace(" public.", " ")] = record and (record[kind][1] if kind == "work" else record[kind])
    return state


def wait_for_stored_state(pipeline, condition, description):
    pipeline.process.wait_until(lambda: condition(read_state(pipeline)), description, poll_interval=0.5)


def count_tombstones(pipeline, table):
    return sum(message.value() is None for message in pipeline.topics.read_messages(f"public.{table}"))


@contextmanager
def hold_kafka_transaction(pipeline, table, partition):
    """Until the transaction is aborted at the end of the block, no sweep can read `partition` to its end."""
    settings = {"bootstrap.servers": pipeline.topics.brokers, "transactional.id": f"{pipeline.name}-test"}
    producer = Producer(settings | {"transaction.timeout.ms": 600_000})
    producer.init_transactions()
    producer.begin_transaction()
    producer.produce(f"{pipeline.name}.public.{table}", key=b"aborted", partition=partition)
    producer.flush()
    try:
        yield
    finally:
        producer.abort_transaction()


def write_completed_state(pipeline):
    """Leaves streaming, inactive, held and stale tables."""
    db = pipeline.database
    db.execute_sql(SCHEMA)
    for table in SMALL_TABLES:
        db.execute_sql(f"CREATE TABLE {table} (LIKE partitioned INCLUDING ALL)")
    for table in (*SMALL_TABLES, "keyless", "partitioned"):
        db.execute_sql(f"INSERT INTO {table} SELECT generate_series(1, 3), 0")
    db.execute_sql("CREATE PUBLICATION pub FOR TABLE departed WITH (publish_via_partition_root = true)")
    pipeline.run_command("run", "--until-caught-up")

    db.execute_sql("""
        ALTER PUBLICATION pub SET TABLE archived, document, filtered (id) WHERE (id > 1), flat, held, keyless, masked,
            partitioned, renamed, resynced, stale, sweeping, tenanted, typed, unloaded
    """)
    pipeline.write_config(CONFIG)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.run_psql("""
        TRUNCATE archived;
        ALTER TABLE renamed RENAME id TO code;
        ALTER TABLE stale ALTER n TYPE int USING n + 1;
        INSERT INTO unloaded VALUES (4, 0);
    """)
    pipeline.wait_until_caught_up()
    assert pipeline.terminate_process() == 0


def write_interrupted_state(pipeline):
    """Leaves a pending load, and a load, a sweep and a source transaction that are each partly committed."""
    db = pipeline.database
    # After its first chunk, which is one page, the load pauses for minutes.
    pipeline.write_config(f"{EXTENDED_CONFIG}\n[load]\nworkers = 1\nmax_rows_per_second = 1")
    with (
        db.open_connection() as writer,
        db.open_connection() as locker,
        hold_kafka_transaction(pipeline, "sweeping", partition=1),
    ):
        writer.execute("BEGIN; INSERT INTO pending VALUES (4, 0)")
        db.execute_sql("ALTER PUBLICATION pub ADD TABLE loading, pending WHERE (id > 1)")
        db.execute_sql(f"TRUNCATE sweeping; INSERT INTO sweeping SELECT generate_series(1, {REINSERTED_ROW_COUNT}), 1")
        pipeline.start_process()
        pipeline.process.wait_until(
            lambda: count_tombstones(pipeline, "sweeping"), "the sweep of partition 0", poll_interval=0.5
        )
        wait_for_stored_state(pipeline, lambda state: state.get("work loading", {}).get("used"), "the first chunk")

        # The reread of `body` waits for the lock, so the changes before the UPDATE are committed on their own.
        pipeline.process.send_signal(signal.SIGSTOP)
        db.execute_sql("""
            INSERT INTO keyless VALUES (4, 0);
            SELECT pg_logical_emit_message(true, 'events', 'before the split');
            UPDATE document SET n = 1;
            INSERT INTO keyless VALUES (5, 0);
            SELECT pg_logical_emit_message(true, 'events', 'after the split')
        """)
        locker.execute("BEGIN; LOCK document")
        pipeline.process.send_signal(signal.SIGCONT)
        wait_for_stored_state(pipeline, lambda state: state["checkpoint"]["partial"], "a partial transaction")
        pipeline.kill_process()
        writer.execute("COMMIT")


def write_blocked_state(pipeline):
    """Leaves a `blocked` record, and a resync request that has not been applied."""
    pipeline.env["PGSLUICE_HMAC_KEY"] = f"not {HMAC_KEY}"
    pipeline.start_process()
    wait_for_stored_state(pipeline, lambda state: "blocked" in state, "the blocked record")
    pipeline.kill_process()
    pipeline.env["PGSLUICE_HMAC_KEY"] = HMAC_KEY
    pipeline.run_command("resync", "public.resynced", "--purge")


def assert_state_is_complete(pipeline):
    state = read_state(pipeline)
    assert {key.partition(" ")[0] for key in state} == {"checkpoint", "table", "work", "held", "blocked", "open"}
    checkpoint = state["checkpoint"]
    assert checkpoint["format"] == 1
    assert checkpoint["registry"]["embedded"]
    assert list(checkpoint["partial"]["changes"].values()) == [1]
    assert checkpoint["partial"]["messages"] == 1
    assert state["open"] is None
    assert len(state["held"]) == 1

    phases = {key.removeprefix("work "): work["phase"] for key, work in state.items() if key.startswith("work ")}
    unfinished = {table: phase["name"] for table, phase in phases.items() if phase["name"] != "streaming"}
    assert unfinished == {"loading": "loading", "pending": "pending", "sweeping": "sweeping"}
    assert 0 < phases["loading"]["cursor"]["rows"] < LOAD_ROW_COUNT / 2
    assert phases["loading"]["cursor"]["open"][0]["filenode"]
    assert phases["sweeping"]["truncated_at"]
    assert 0 < count_tombstones(pipeline, "sweeping") < SWEEP_ROW_COUNT - REINSERTED_ROW_COUNT
    assert state["work pending"]["filtered_from"]
    assert state["work stale"]["stale"]
    assert state["table departed"]["departed"]
    assert state["table renamed"]["former"]
    assert state["table renamed"]["key"]["parts"][0]["names"] == ["id", "code"]
    assert {topic["tenant"] for topic in state["table tenanted"]["topics"]} == {"north", "south"}

    requests = [request["request"] for _, request in read_json_records(pipeline, "control")]
    assert "wait" in requests[: checkpoint["applied"]]
    assert requests[checkpoint["applied"] :] == ["resync"]


def read_new_events(pipeline, first_position):
    """Returns the values with a `source.position` from `first_position` on, by topic suffix."""
    decoder, events = replay.AvroDecoder(pipeline.registry_url), defaultdict(list)
    for message in read_records(pipeline, "read_committed", include_internal=False):
        if message.value():
            value = decoder.decode_message(message.value())[0]
            position = value["source"]["position"] if "source" in value else value["__position"]
            if position >= first_position:
                events[message.topic().removeprefix(f"{pipeline.name}.").removeprefix("public.")].append(value)
    return events


def replay_table(pipeline, table):
    """Returns the row of each key whose last record has one."""
    rows = {repr(event.key): event.value and event.value["after"] for event in pipeline.read_events(f"public.{table}")}
    return sort_rows([row for row in rows.values() if row])


def test_upgrade_resumes_every_kind_of_state(db, pipeline):
    pipeline.binary = build_release(FIRST_RELEASE_COMMIT)
    pipeline.env["PGSLUICE_HMAC_KEY"] = HMAC_KEY
    write_completed_state(pipeline)
    write_interrupted_state(pipeline)
    write_blocked_state(pipeline)
    assert_state_is_complete(pipeline)
    old_state = read_state(pipeline)
    old_tombstone_count = count_tombstones(pipeline, "sweeping")
    for table in ("departed", "flat", "held", "partitioned", "renamed", "stale"):
        db.execute_sql(f"INSERT INTO {table} VALUES (4, 0)")
    db.execute_sql("UPDATE masked SET note = NULL WHERE id = 1; UPDATE typed SET mood = 'busy'")
    db.execute_sql("INSERT INTO tenanted VALUES (3, 'north')")

    pipeline.binary = BINARY
    pipeline.write_config(EXTENDED_CONFIG)
    pipeline.start_process()
    pipeline.wait_until_caught_up()

    events = read_new_events(pipeline, old_state["checkpoint"]["position"])
    assert [event["content"] for event in events.pop("outbox")] == [b"after the split"]
    assert {topic: Counter(to_envelope(event)["op"] for event in values) for topic, values in events.items()} == {
        "document": {"u": 1},
        "flat": {"c": 1},
        "keyless": {"c": 1},
        "loading": {"r": LOAD_ROW_COUNT - old_state["work loading"]["phase"]["cursor"]["rows"]},
        "masked": {"u": 1},
        "north.tenanted": {"c": 1},
        "partitioned": {"c": 1},
        "pending": {"r": 3},
        "renamed": {"c": 1},
        "resynced": {"r": 3},
        "stale": {"c": 1},
        "sweeping": {"d": SWEEP_ROW_COUNT - REINSERTED_ROW_COUNT - old_tombstone_count},
        "typed": {"u": 1},
    }
    for table in ("document", "loading", "partitioned", "resynced", "sweeping"):
        assert replay_table(pipeline, table) == select_rows(pipeline, f"TABLE {table}"), table
    assert [event.value["after"]["id"] for event in pipeline.read_events("public.keyless")] == [1, 2, 3, 4, 5]
    assert replay_table(pipeline, "pending") == select_rows(pipeline, "SELECT * FROM pending WHERE id > 1")
    assert replay_table(pipeline, "masked") == sort_rows(
        [{"id": compute_hmac(key), "card": "****1234", "note": None if key == 1 else "[redacted]"} for key in (1, 2, 3)]
    )
    assert len(list(pipeline.topics.read_messages("public.resynced"))) == 3, "--purge left older records"
    assert_no_leak(pipeline)

    state = read_state(pipeline)
    assert state["held"] == old_state["held"]
    assert state["work stale"]["stale"] == old_state["work stale"]["stale"]
    assert state["table departed"]["departed"]
