"""The benchmark jobs. A job consists of SQL, in which `{rows}` is a placeholder for its size."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from harness.database import Database


@dataclass(frozen=True)
class Job:
    title: str
    row_count: int
    """The default size."""
    setup: str
    """Runs before any slot exists. All its tables are published, unless it creates the publication `pub`."""
    backlog: str | None = None
    """Runs after each system has its slot. If None, the job is a load of the rows from `setup`."""
    config: str = ""
    """pgsluice's config. A job that has one runs only on pgsluice."""
    commits_per_second: int = 0
    """If not 0, this is a latency job: `STAMPED_ORDER` is committed at this rate while the system runs."""
    messages_per_row: int = 1
    """The expected number of messages per unit of `row_count`, without tombstones."""
    rereads: bool = False
    """If true, Debezium is configured to reread unchanged TOAST values instead of sending a placeholder."""
    tls: bool = False
    round_trip_ms: float = 0
    """From the system to each server."""
    systems: tuple[str, ...] = ("pgsluice", "debezium", "baseline")
    """The default of `--systems`."""
    connectors: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """Each system runs once with each of these connector settings, in which `{prefix}` stands for the topic prefix."""
    times_start: bool = False
    """If true, the job measures the time until a first change is readable, and the idle process."""
    has_cold_broker: bool = False
    """If true, each system gets a broker that has just started."""
    has_many_tables: bool = False

    @property
    def is_live(self) -> bool:
        """Whether the rows are written while the system runs."""
        return bool(self.commits_per_second or self.times_start)

    @property
    def is_streaming(self) -> bool:
        return bool(self.backlog or self.is_live)

    @property
    def is_comparable(self) -> bool:
        """Debezium has no masks or tenants of pgsluice's kind, and its snapshot ignores a row filter."""
        return not self.config and "PUBLICATION" not in self.setup

    @property
    def shares_database(self) -> bool:
        """If false, one system's rows or topics would slow down the next, so each has a database of its own."""
        return not (self.is_live or self.has_many_tables)

    @property
    def baseline_name(self) -> str:
        return "pg_recvlogical" if self.backlog else "COPY"


ORDERS = """
    CREATE TABLE orders (
        id bigint PRIMARY KEY, token uuid, customer int, email text, region text, note text, total numeric(12,2),
        weight float8, paid boolean, due date, placed timestamptz, details jsonb
    );
    CREATE SEQUENCE order_id;
    CREATE PROCEDURE add_orders(total_rows int, batch int) LANGUAGE plpgsql AS $$ BEGIN
        FOR low IN 1..total_rows BY batch LOOP
            INSERT INTO orders
            SELECT g, md5(g::text)::uuid, g % 50000, 'customer' || g % 50000 || '@example.com',
                   (ARRAY['eu', 'us', 'apac'])[1 + g % 3], md5('note' || g), g % 100000 / 100.0, g % 977 / 7.0,
                   g % 2 = 0, date '2024-01-01' + g % 365, timestamptz '2024-01-01Z' + g * interval '1.001 s',
                   jsonb_build_object('channel', 'web', 'items', g % 9)
            FROM generate_series(low, least(low + batch - 1, total_rows)) g;
            COMMIT;
        END LOOP;
    END $$;
"""
ADD_ORDERS = "CALL add_orders({rows}, 100)"
FILLED_ORDERS = ORDERS + "CALL add_orders({rows}, 100000);"
STAMPED_ORDER = """
    INSERT INTO orders VALUES (nextval('order_id'), gen_random_uuid(), 7, 'customer7@example.com', 'eu',
        'stamp' || (extract(epoch FROM clock_timestamp()) * 1e6)::bigint, 12.5, 1.5, true, current_date, now(), '{}')
"""


def fill_orders(db: Database, row_count: int) -> None:
    db.run_psql(FILLED_ORDERS.replace("{rows}", str(row_count)) + "VACUUM ANALYZE; CHECKPOINT")


def build_batch_loop(statement: str, size: int = 100) -> str:
    """Runs a statement over the range from `low` to `high`, a transaction for each batch."""
    return f"""DO $$ DECLARE high int; BEGIN FOR low IN 1..{{rows}} BY {size} LOOP
        high := least(low + {size - 1}, {{rows}}); {statement}; COMMIT; END LOOP; END $$"""


def build_insert_loop(table: str, values: str, size: int = 100) -> str:
    return build_batch_loop(f"INSERT INTO {table} SELECT g, {values} FROM generate_series(low, high) g", size)


def build_table_loop(statement: str) -> str:
    """Runs a statement with each number in place of `%1$s`, a transaction for each."""
    return f"DO $$ BEGIN FOR n IN 1..{{rows}} LOOP EXECUTE format($s${statement}$s$, n); COMMIT; END LOOP; END $$;"


def build_tables_script(create: str) -> str:
    """Returns SQL that creates each table with `create`, and inserts ten rows into it."""
    root = "CREATE TABLE root (part int, id int, note text, PRIMARY KEY (part, id)) PARTITION BY LIST (part);"
    fill = "INSERT INTO t%1$s SELECT %1$s, g, md5(g::text) FROM generate_series(1, 10) g"
    return root + build_table_loop(f"{create}; {fill}")


def build_latency_job(rate: int, *peers: str) -> Job:
    systems = (*DELIVERY_MODES, *peers)
    return Job(f"Latency at {rate:,} commits/s", rate * 15, ORDERS, commits_per_second=rate, systems=systems)


DELIVERY_MODES = ("pgsluice", "pgsluice-idempotent")
HEADLINE_SYSTEMS = (*DELIVERY_MODES, "debezium", "debezium-json", "baseline")
HEADLINE_JOBS = {
    "catch-up": Job("Catch-up, 100-row transactions", 1_500_000, ORDERS, ADD_ORDERS, systems=HEADLINE_SYSTEMS),
    "single-row": Job(
        "Catch-up, 1-row transactions", 750_000, ORDERS, "CALL add_orders({rows}, 1)", systems=HEADLINE_SYSTEMS
    ),
    "load": Job("First load", 1_500_000, FILLED_ORDERS, systems=HEADLINE_SYSTEMS),
    "latency-1k": build_latency_job(1000, "debezium", "debezium-eager", "debezium-exactly-once"),
    "latency-10k": build_latency_job(10_000, "debezium", "debezium-eager"),
    "latency-cold": Job(
        "Latency at 1,000 commits/s, on a broker that has just started",
        8000,
        ORDERS,
        commits_per_second=1000,
        systems=("pgsluice", "debezium"),
        has_cold_broker=True,
    ),
}

START_JOB = Job("Start", 1, ORDERS, systems=(*DELIVERY_MODES, "debezium"), times_start=True)
START_JOBS = {"start": START_JOB, "start-20ms": replace(START_JOB, title="Start, 20 ms RTT", round_trip_ms=20)}

UPDATE_ORDERS = build_batch_loop("UPDATE orders SET total = total + 1 WHERE id BETWEEN low AND high")
HASHES = "(SELECT jsonb_agg(md5(g || ' ' || n)) FROM generate_series(1, 2800) n)"
JSON_JOB = Job(
    "100 kB of JSON", 1000, "CREATE TABLE doc (id int PRIMARY KEY, body jsonb)", build_insert_loop("doc", HASHES, 10)
)
TPC_B_TABLES = """
    CREATE TABLE branches (bid int PRIMARY KEY, balance int, filler char(88));
    CREATE TABLE tellers (tid int PRIMARY KEY, bid int, balance int, filler char(84));
    CREATE TABLE accounts (aid int PRIMARY KEY, bid int, balance int, filler char(84));
    CREATE TABLE history (tid int, bid int, aid int, delta int, mtime timestamp, filler char(22));
    ALTER TABLE history REPLICA IDENTITY FULL;
    INSERT INTO branches SELECT g, 0 FROM generate_series(0, 99) g;
    INSERT INTO tellers SELECT g, g / 10, 0 FROM generate_series(0, 999) g;
    INSERT INTO accounts SELECT g, g / 1000, 0, '' FROM generate_series(0, 99999) g
"""
TPC_B = build_batch_loop(
    """UPDATE accounts SET balance = balance + 7 WHERE aid = low::int8 * 7919 % 100000;
       UPDATE tellers SET balance = balance + 7 WHERE tid = low % 1000;
       UPDATE branches SET balance = balance + 7 WHERE bid = low % 100;
       INSERT INTO history VALUES (low % 1000, low % 100, low::int8 * 7919 % 100000, 7, now())""",
    1,
)
MANY_TABLES = build_tables_script("CREATE TABLE t%1$s (LIKE root INCLUDING ALL)")
WIDE_JOBS = {
    "tpc-b": Job("TPC-B transactions", 50_000, TPC_B_TABLES, TPC_B, messages_per_row=4),
    "updates": Job("Updates", 200_000, FILLED_ORDERS, UPDATE_ORDERS),
    "deletes": Job(
        "Deletes", 200_000, FILLED_ORDERS, build_batch_loop("DELETE FROM orders WHERE id BETWEEN low AND high")
    ),
    "identity-full": Job(
        "Updates under identity FULL",
        200_000,
        FILLED_ORDERS + "ALTER TABLE orders REPLICA IDENTITY FULL",
        UPDATE_ORDERS,
    ),
    "columns": Job(
        "200 columns",
        30_000,
        f"CREATE TABLE wide (id int PRIMARY KEY, {', '.join(f'c{n} int, t{n} text' for n in range(100))})",
        build_insert_loop("wide", ", ".join(f"g + {n}, 'v' || g % {n + 2}" for n in range(100))),
    ),
    "json": JSON_JOB,
    "json-split": replace(JSON_JOB, title=f"{JSON_JOB.title}, four partitions", config="topics.partitions = 4"),
    "json-plain": replace(
        JSON_JOB, title=f"{JSON_JOB.title}, no compression", config='kafka.properties = { "compression.type" = "none" }'
    ),
    "arrays": Job(
        "Arrays and numerics",
        200_000,
        "CREATE TABLE series (id int PRIMARY KEY, xs int[], tags text[], prices numeric(12,4)[], sum numeric(38,10))",
        build_insert_loop(
            "series", "array_fill(g, '{20}'), ARRAY['a b', g::text], array_fill(g / 7.0, '{5}'), g * 1e15 / 7"
        ),
    ),
    "reread": Job(
        "Updates that each need a reread",
        20_000,
        """CREATE TABLE page (id int PRIMARY KEY, hits int, body text);
           ALTER TABLE page ALTER body SET STORAGE EXTERNAL;
           INSERT INTO page SELECT g, 0, repeat(md5(g::text), 100) FROM generate_series(1, {rows}) g""",
        build_batch_loop("UPDATE page SET hits = 1 WHERE id BETWEEN low AND high"),
        rereads=True,
    ),
    "one-transaction": Job("One transaction", 1_000_000, ORDERS, "CALL add_orders({rows}, {rows})"),
    "masks": Job(
        "Three masks",
        200_000,
        ORDERS,
        ADD_ORDERS,
        'masks.hmac_key = "only for a benchmark"\n'
        'tables.orders.mask = { email = "hmac", note = "redact", token = "last:4" }',
    ),
    "tenants": Job(
        "300 tenant topics",
        200_000,
        """CREATE TABLE note (id int, tenant int, body text, PRIMARY KEY (id, tenant));
           INSERT INTO note SELECT -g, g, '' FROM generate_series(0, 299) g""",
        build_insert_loop("note", "g % 300, md5(g::text)"),
        'tables.note.topic = "{name}.{tenant}.{table}"',
    ),
    "selective": Job(
        "First load of one row in a hundred",
        10_000,
        ORDERS + "CALL add_orders({rows} * 100, 100000); CREATE PUBLICATION pub FOR TABLE orders WHERE (id % 100 = 0)",
    ),
}

MANY_TABLES_JOBS = {
    "tables-load": Job("First load of many tables", 1000, MANY_TABLES, messages_per_row=10, has_many_tables=True),
    "tables-stream": Job(
        "Catch-up over many tables",
        1000,
        MANY_TABLES,
        build_table_loop("UPDATE t%1$s SET note = md5(note)") * 10,
        messages_per_row=100,
        has_many_tables=True,
    ),
}


def build_network_jobs(suffix: str, title_suffix: str, tls: bool = False, round_trip_ms: float = 0) -> dict[str, Job]:
    """Returns smaller variants of the headline jobs, with TLS or a network delay."""
    variants = {
        "catch-up": (200_000, Job.systems),
        "load": (200_000, Job.systems),
        "latency-1k": (10_000, (*DELIVERY_MODES, "debezium-eager", "debezium-exactly-once")),
        "latency-10k": (100_000, HEADLINE_JOBS["latency-10k"].systems),
    }
    return {
        f"{name}-{suffix}": replace(
            HEADLINE_JOBS[name],
            title=f"{HEADLINE_JOBS[name].title}, {title_suffix}",
            row_count=row_count,
            systems=systems,
            tls=tls,
            round_trip_ms=round_trip_ms,
        )
        for name, (row_count, systems) in variants.items()
    }


NETWORK_JOBS = (
    build_network_jobs("tls", "TLS", tls=True)
    | build_network_jobs("1ms", "1 ms RTT", round_trip_ms=1)
    | build_network_jobs("20ms", "20 ms RTT", round_trip_ms=20)
)

# They have their own titles, so that they are saved apart from the headline's run.
ENCODING_JOBS = {
    f"{name}-json": replace(
        HEADLINE_JOBS[name],
        title=f"{HEADLINE_JOBS[name].title}, in JSON",
        systems=("pgsluice-debezium", "pgsluice-json", "debezium-json"),
    )
    for name in ("catch-up", "load")
}

# Each runs without an option and with it. They are long, because the cost is a few percent.
WATERMARK_SYSTEMS = ("pgsluice", "pgsluice-watermarks")
PARTITION_BY_SYSTEMS = ("pgsluice", "pgsluice-partition-by")
OPTION_JOBS = {
    "watermarks": Job("Catch-up with watermarks", 3_000_000, ORDERS, ADD_ORDERS, systems=WATERMARK_SYSTEMS),
    "watermarks-tables": Job(
        "Catch-up of many tables with watermarks",
        1000,
        f"{MANY_TABLES} CREATE SEQUENCE row_id START 11",
        build_table_loop(
            "INSERT INTO t%1$s SELECT %1$s, nextval('row_id'), md5(g::text) FROM generate_series(1, 100) g"
        )
        * 20,
        messages_per_row=2000,
        systems=WATERMARK_SYSTEMS,
        has_many_tables=True,
    ),
    "partition-by": Job(
        "Catch-up into four partitions with `partition_by`",
        3_000_000,
        f"{ORDERS} ALTER TABLE orders DROP CONSTRAINT orders_pkey, ADD PRIMARY KEY (id, customer)",
        ADD_ORDERS,
        "topics.partitions = 4",
        systems=PARTITION_BY_SYSTEMS,
    ),
    "partition-by-updates": Job(
        "Updates with `partition_by` outside the key",
        1_000_000,
        f"{FILLED_ORDERS} ALTER TABLE orders REPLICA IDENTITY FULL",
        UPDATE_ORDERS,
        "topics.partitions = 4",
        systems=PARTITION_BY_SYSTEMS,
    ),
}
