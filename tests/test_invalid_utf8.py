"""PostgreSQL 13 and 14 print a `"char"` above 127 as one raw byte. It is sent as PostgreSQL 15 prints it."""

import hmac

from harness.database import Database
from harness.pipeline import Pipeline
from harness.postgres import Postgres

HMAC_KEY = "0123456789abcdef" * 2
INSERT_ROWS = """
    INSERT INTO sample
    SELECT {id}, c, 0, ARRAY[c, 'a'], ARRAY[[c]], c, (1, c)::pair, ARRAY[(1, c)::pair], 'a b' || c::text, c::text::name,
        ARRAY['a b' || c::text], 'abc' || c::text, c,
        (SELECT string_agg(md5(g::text), '') FROM generate_series(1, 300) g)
    FROM (SELECT (-23)::"char") high_byte (c);
    INSERT INTO tenant VALUES ({id}, (-23)::"char"), ({id}, (-24)::"char")
"""
EXPECTED_ROW = {
    "grade": r"\351",
    "list": [r"\351", "a"],
    "matrix": r'{{"\\351"}}',
    "domain": r"\351",
    "pair": r'(1,"\\351")',
    "pairs": [r'(1,"\\351")'],
    "note": r"a b\351",
    "label": r"\351",
    "notes": [r"a b\351"],
    "card": r"****\351",
    "signed": hmac.new(HMAC_KEY.encode(), rb"\351", "sha256").hexdigest(),
}


def test_load_stream_reread_and_verify_escape_bytes_identically(brokers):
    with Postgres(14) as server, Database(server.url) as db, Pipeline(db, brokers) as pipeline:
        db.execute_sql(f"""
            CREATE DOMAIN letter AS "char";
            CREATE TYPE pair AS (n int, grade "char");
            CREATE TABLE sample (
                id int, grade "char", n int, list "char"[], matrix "char"[][], domain letter, pair pair, pairs pair[],
                note text, label name, notes text[], card text, signed "char", body text, PRIMARY KEY (grade, note, id)
            );
            CREATE TABLE tenant (id int, grade "char", PRIMARY KEY (id, grade));
            {INSERT_ROWS.format(id=1)};
            CREATE PUBLICATION pub FOR TABLE sample, tenant
        """)
        pipeline.env["PGSLUICE_HMAC_KEY"] = HMAC_KEY
        pipeline.write_config("""
            [tables.sample]
            mask = { card = "last:4", signed = "hmac" }
            [tables.tenant]
            topic = "{name}.{grade}.{table}"
        """)
        pipeline.start_process()
        pipeline.wait_until_caught_up()
        db.run_psql(f"{INSERT_ROWS.format(id=2)}; UPDATE sample SET n = 1 WHERE id = 1")
        pipeline.wait_until_caught_up()

        events = list(pipeline.read_events("public.sample"))
        assert [event.value["op"] for event in events] == ["r", "c", "u"]
        for event in events:
            row = event.value["after"]
            assert {name: row[name] for name in EXPECTED_ROW} == EXPECTED_ROW
            assert (event.key["grade"], len(row["body"])) == (r"\351", 9600)
        topics = {partition.topic for partition in pipeline.topics.list_partitions()}
        tenants = {topic.split(".")[1][:4] for topic in topics if topic.endswith(".tenant")}
        assert tenants == {"_351", "_350"}
        pipeline.run_command("verify")
