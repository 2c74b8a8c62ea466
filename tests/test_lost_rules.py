"""The rules in the state survive a missing or damaged config file, and the loss of the state itself."""

import json
import signal

from harness.errors import assert_error, parse_log_events
from harness.foreign import delete_topic
from harness.leaks import find_leaking_topics
from harness.pipeline import Pipeline
from harness.records import HMAC_KEY, compute_hmac, replay_topics

PAYMENT_SECTION = '[tables.payment]\nnever = ["code", "pin"]\nmask.card = "last:4"\n'
OTHER_SECTIONS = '[tables.region]\nwhere = "id < 100"\n[tables.login]\nmask.email = "redact"\n'
CONFIG = PAYMENT_SECTION + OTHER_SECTIONS


def create_protected_tables(db):
    db.run_psql("""
        CREATE TABLE payment (id int PRIMARY KEY, code text, pin text, card text);
        CREATE TABLE region (id int PRIMARY KEY);
        CREATE TABLE login (id int PRIMARY KEY, email text);
        ALTER TABLE payment REPLICA IDENTITY FULL;
        INSERT INTO payment VALUES (1, 'private', 'private', 'private-1234');
        INSERT INTO login VALUES (1, 'private');
        CREATE PUBLICATION pub FOR TABLE payment, region WHERE (id < 100), login;
    """)


def reset_state(pipeline):
    pipeline.terminate_process()
    delete_topic(pipeline, "state")


def start_and_adopt(pipeline, *arguments):
    pipeline.start_process(*arguments)
    pipeline.wait_for_state("blocked")
    pipeline.run_command("resync", "--all", "--adopt-slot", pipeline.name)


def test_a_start_that_has_lost_rules_is_refused_without_drop_rules(db, pipeline):
    create_protected_tables(db)
    db.execute_sql("CREATE TABLE copy AS TABLE login; ALTER TABLE copy ADD PRIMARY KEY (id)")
    db.execute_sql("ALTER PUBLICATION pub ADD TABLE copy")
    pipeline.write_config(CONFIG)
    pipeline.run_command("run", "--until-caught-up")

    def assert_refused(expected_text, *arguments):
        stderr = pipeline.run_command("run", "--until-caught-up", *arguments, exit_code=2).stderr
        assert_error(stderr, "rules_lost", "--drop-rules", expected_text)

    (pipeline.work_directory / "pgsluice.toml").unlink()
    assert_refused("public.copy (the hold")
    assert_refused("public.payment", "--table", "payment")
    damaged_configs = {
        "": 'the mask of "email"',
        PAYMENT_SECTION: "public.region (`where`)",
        OTHER_SECTIONS + '[tables.payment]\nnever = ["code", "pin"]\n': 'public.payment (the mask of "card")',
        CONFIG.replace(', "pin"', ""): 'public.payment (the withholding of "pin")',
        "tables.invoice = {}": "public.payment",
    }
    for config, expected_text in damaged_configs.items():
        pipeline.write_config(config)
        assert_refused(expected_text)

    # Neither another mask nor the section of an unpublished table is a lost rule, until that table returns.
    db.execute_sql("ALTER PUBLICATION pub DROP TABLE login")
    pipeline.write_config(CONFIG.replace("last:4", "redact").replace('mask.email = "redact"', ""))
    pipeline.run_command("run", "--until-caught-up")
    db.execute_sql("ALTER PUBLICATION pub ADD TABLE login; ALTER TABLE login RENAME TO account")
    assert_refused('public.account (the mask of "email")')
    assert find_leaking_topics(pipeline) == set()

    pipeline.write_config("")
    pipeline.run_command("run", "--until-caught-up", "--drop-rules")
    pipeline.run_command("run", "--until-caught-up")
    assert find_leaking_topics(pipeline) == {"public.payment", "public.account", "public.copy"}


def test_a_running_pipeline_drops_a_rule_only_through_apply(db, pipeline):
    create_protected_tables(db)
    pipeline.write_config(CONFIG)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    without_mask = CONFIG.replace('mask.email = "redact"\n', "")
    pipeline.write_config(without_mask)
    db.execute_sql("CREATE TABLE unrelated (); INSERT INTO login VALUES (2, 'private')")
    pipeline.wait_until_blocked("rules_lost", exit_code=2)
    assert find_leaking_topics(pipeline) == set()

    [event] = parse_log_events(pipeline.run_command("apply", "--yes").stderr)
    assert (event["event"], event["table"], event["rules"]) == ("rules_dropped", "public.login", 'the mask of "email"')
    pipeline.wait_until_caught_up()
    assert find_leaking_topics(pipeline) == {"public.login"}

    # That `apply` covers no other config.
    pipeline.write_config(CONFIG)
    pipeline.wait_until_caught_up()
    pipeline.write_config(without_mask + "[tables.unrelated]\n")
    pipeline.wait_until_blocked("rules_lost", "public.login", exit_code=2)


def test_a_standby_without_the_config_does_not_send_what_its_leader_withheld(db, pipeline, brokers):
    db.execute_sql("CREATE TABLE login (id int PRIMARY KEY, email text); CREATE PUBLICATION pub FOR TABLE login")
    pipeline.write_config("tables.login = {}")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    standby = Pipeline(db, brokers)
    try:
        standby.start_process()
        standby.wait_for_state("standby")
        # The leader reconnects for its new config, and must not lose the lock meanwhile.
        standby.process.send_signal(signal.SIGSTOP)
        pipeline.write_config('tables.login.mask.email = "redact"')
        pipeline.wait_until_caught_up()
        pipeline.kill_process()
        standby.process.send_signal(signal.SIGCONT)
        db.execute_sql("INSERT INTO login VALUES (1, 'private')")
        pipeline.wait_until_blocked("rules_lost", exit_code=2)
        assert find_leaking_topics(pipeline) == set()
    finally:
        standby.release_resources()


def test_after_a_state_reset_only_columns_that_the_topic_carried_are_sent(db, pipeline):
    db.run_psql(r"""
        CREATE TABLE patient (id int PRIMARY KEY, ssn text, card text, note text, checksum text, nickname text);
        CREATE TABLE listed (id int PRIMARY KEY, ssn text, card text);
        CREATE TABLE swapped (id int PRIMARY KEY, card text, note text);
        CREATE TABLE document (id int, tenant text, ssn text, PRIMARY KEY (id, tenant));
        CREATE TABLE late_swap (id int PRIMARY KEY, ssn text, note text);
        INSERT INTO late_swap VALUES (1, 'private', 'note');
        CREATE TABLE empty (id int PRIMARY KEY, ssn text);
        CREATE TABLE unrouted (LIKE document INCLUDING ALL);
        CREATE TABLE member (id int PRIMARY KEY, email text, ssn text);
        INSERT INTO patient VALUES (1, 'private', 'private-1234', 'a', repeat('0', 64));
        INSERT INTO listed VALUES (1, 'private', 'private-1234');
        INSERT INTO swapped VALUES (1, 'private-1234', 'note');
        INSERT INTO document VALUES (1, 'a', 'private');
        INSERT INTO member VALUES (1, 'private', 'private');
        CREATE PUBLICATION pub FOR TABLE patient, listed (id, card), swapped, late_swap, document, empty, member,
            unrouted;
    """)
    pipeline.env["PGSLUICE_HMAC_KEY"] = HMAC_KEY
    config = """
        [tables]
        patient = { never = ["ssn"], mask.card = "last:4" }
        listed = { never = ["ssn"], mask.card = "last:4" }
        swapped = { mask.card = "hmac", format = "flat" }
        document = { never = ["ssn"], topic = "{name}.{tenant}.{table}" }
        unrouted = { never = ["ssn"], topic = "{name}.{tenant}.{table}" }
        late_swap.never = ["ssn"]
        empty.never = ["ssn"]
        member = { never = ["ssn"], mask.email = "redact" }
        "old_*" = {}
    """
    pipeline.write_config(config)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql("""
        ALTER TABLE patient ADD diagnosis text DEFAULT 'private';
        ALTER TABLE document ADD diagnosis text DEFAULT 'private';
        ALTER TABLE unrouted ADD diagnosis text DEFAULT 'private';
        ALTER TABLE empty ADD diagnosis text DEFAULT 'private';
        ALTER TABLE listed RENAME card TO card_old; ALTER TABLE listed ADD card text;
        ALTER TABLE swapped RENAME card TO x; ALTER TABLE swapped RENAME note TO card;
        ALTER TABLE swapped RENAME x TO note;
        ALTER TABLE member RENAME TO old_member; CREATE TABLE member (LIKE old_member INCLUDING ALL);
        ALTER PUBLICATION pub ADD TABLE member;
    """)
    pipeline.wait_until_caught_up()
    reset_state(pipeline)
    db.execute_sql("ALTER TABLE patient RENAME card TO card_old; ALTER TABLE patient ADD card text")
    for old_name, new_name in (("ssn", "x"), ("note", "ssn"), ("x", "note")):
        db.execute_sql(f"ALTER TABLE late_swap RENAME {old_name} TO {new_name}")
    # The flag confirms the renamed table, and must release no column.
    start_and_adopt(pipeline, "--drop-rules")
    pipeline.wait_until_caught_up()

    pipeline.kill_process()
    db.execute_sql("INSERT INTO empty (id) VALUES (1); INSERT INTO document VALUES (2, 'b')")
    db.execute_sql("INSERT INTO unrouted VALUES (1, 'a')")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert find_leaking_topics(pipeline) == set()
    assert pipeline.find_log_events("columns_unconfirmed", table="public.patient", cause='["card_old", "diagnosis"]')
    patient = {"id": 1, "note": "a", "checksum": "0" * 64, "nickname": None, "card": None}
    expected = {
        "public.patient": [patient],
        "public.listed": [{"id": 1}],
        "public.swapped": [{"id": 1, "card": compute_hmac("note")}],
        "a.document": [{"id": 1, "tenant": "a"}],
        "b.document": [{"id": 2, "tenant": "b"}],
        "a.unrouted": [{"id": 1, "tenant": "a"}],
        "public.late_swap": [{"id": 1}],
        "public.empty": [{"id": 1}],
        "public.old_member": [{"id": 1}],
    }
    topics = replay_topics(pipeline)
    assert {topic: topics[topic] for topic in expected} == expected

    pipeline.write_config(
        config.replace('patient = { never = ["ssn"],', 'patient = { never = ["ssn"], mask.card_old = "last:4",')
    )
    pipeline.wait_until_caught_up()
    assert replay_topics(pipeline)["public.patient"] == [patient | {"card_old": "****1234"}]
    assert find_leaking_topics(pipeline) == set()


def test_a_state_reset_without_the_config_withholds_only_what_was_protected(db, pipeline):
    db.run_psql("""
        CREATE TABLE patient (id int PRIMARY KEY, note text, ssn text);
        CREATE TABLE login (id int PRIMARY KEY, email text, token text);
        CREATE TABLE file (checksum text PRIMARY KEY);
        INSERT INTO patient VALUES (1, 'a', 'private'); INSERT INTO login VALUES (1, 'private', repeat('a', 64));
        INSERT INTO file VALUES (repeat('0', 64));
        CREATE TABLE copy AS TABLE patient; ALTER TABLE copy ADD PRIMARY KEY (id);
        CREATE PUBLICATION pub FOR TABLE patient, login, file, copy;
    """)
    pipeline.env["PGSLUICE_HMAC_KEY"] = HMAC_KEY
    pipeline.write_config(
        '[tables]\npatient.never = ["ssn"]\nlogin.mask = { email = "hmac", token = "hmac" }\nfile = {}'
    )
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    reset_state(pipeline)
    (pipeline.work_directory / "pgsluice.toml").unlink()
    db.execute_sql("ALTER TABLE file ADD size int DEFAULT 7")
    start_and_adopt(pipeline)
    stderr = pipeline.wait_until_blocked("rules_unverifiable", "public.copy", '"size" of public.file', exit_code=2)
    assert "public.patient" not in stderr
    db.execute_sql("ALTER PUBLICATION pub DROP TABLE copy")
    pipeline.terminate_process()
    pipeline.start_process("--drop-rules")
    pipeline.wait_until_caught_up()
    db.execute_sql("UPDATE patient SET note = 'b'")
    pipeline.wait_until_caught_up()
    assert replay_topics(pipeline) == {
        "public.patient": [{"id": 1, "note": "b"}],
        "public.login": [{"id": 1}],
        "public.file": [{"checksum": "0" * 64, "size": 7}],
    }
    assert find_leaking_topics(pipeline) == set()


def test_lost_rules_are_refused_when_only_new_tables_are_published(db, pipeline):
    db.execute_sql("CREATE TABLE event_1 (id int PRIMARY KEY, card text); CREATE PUBLICATION pub FOR ALL TABLES")
    pipeline.write_config('tables."event_*".mask.card = "redact"')
    pipeline.run_command("run", "--until-caught-up")
    db.execute_sql("CREATE TABLE event_2 (LIKE event_1 INCLUDING ALL); DROP TABLE event_1")
    db.execute_sql("INSERT INTO event_2 VALUES (1, 'private')")
    for config in ("", '[tables."event_*"]'):
        pipeline.write_config(config)
        pipeline.assert_command_fails("run --until-caught-up", "rules_lost", "public.event_2 (the ", exit_code=2)
    assert find_leaking_topics(pipeline) == set()
    pipeline.run_command("run", "--until-caught-up", "--drop-rules")
    assert find_leaking_topics(pipeline) == {"public.event_2"}


def test_a_table_that_replaces_another_in_its_topic_sends_all_its_columns(db, pipeline):
    db.execute_sql("""
        CREATE TABLE item (id int PRIMARY KEY, label text); INSERT INTO item VALUES (1, 'old');
        CREATE TABLE product (id int PRIMARY KEY, title text); INSERT INTO product VALUES (1, 'new');
        CREATE PUBLICATION pub FOR TABLE item
    """)
    pipeline.write_config('tables.item.topic = "{name}.items"')
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    pipeline.write_config('tables.product.topic = "{name}.items"')
    pipeline.run_command("apply", "--yes")
    pipeline.wait_until_blocked("topic_name_conflict", "pgsluice resync public.product --purge", exit_code=2)
    pipeline.run_command("resync", "public.product", "--purge")
    pipeline.wait_until_caught_up()
    assert replay_topics(pipeline) == {"items": [{"id": 1, "title": "new"}]}


def test_a_state_reset_under_column_grants_keeps_the_columns_and_names_an_unconfirmed_key(db, pipeline, role):
    db.execute_sql("""
        CREATE TABLE payment (
            id int PRIMARY KEY, ssn text, card text, checksum text, derived text GENERATED ALWAYS AS (card) STORED);
        INSERT INTO payment VALUES (1, 'private', 'private-1234', repeat('a', 64));
        CREATE TABLE note (id int PRIMARY KEY); INSERT INTO note VALUES (1);
        CREATE PUBLICATION pub FOR TABLE payment, note WITH (publish_generated_columns = stored)
    """)
    config = 'tables.payment = { never = ["ssn"], mask.card = "last:4" }\n[tables.note]\n'
    pipeline.write_config(config)
    pipeline.env["PGSLUICE_HMAC_KEY"] = HMAC_KEY
    db.run_psql(pipeline.run_command("plan", "--sql").stdout)
    grants = "".join(json.loads(pipeline.run_command("plan", "--json").stdout)["access"]["run"])
    assert "derived" not in grants
    # The slot retains the catalog rows that the grants replace.
    db.execute_sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput', true)", f"{db.name}_other")
    db.execute_sql(grants)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    pipeline.run_command("plan", "--check")
    reset_state(pipeline)

    db.execute_sql("ALTER TABLE note RENAME id TO note_id")
    stderr = pipeline.run_command("run", "--until-caught-up", exit_code=2).stderr
    assert_error(stderr, "column_unconfirmed", "public.note", '"note_id"')
    assert "public.payment" not in stderr
    pipeline.write_config(config + 'columns = ["note_id"]')
    start_and_adopt(pipeline)
    pipeline.wait_until_caught_up()
    assert replay_topics(pipeline)["public.payment"] == [{"id": 1, "card": "****1234", "checksum": "a" * 64}]
