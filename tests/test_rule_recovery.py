"""A withheld value stays withheld through a config rollback, a backlog, and DDL that a state reset hides."""

import pytest

from harness.foreign import delete_topic
from harness.leaks import find_leaking_topics
from harness.records import replay_topics

RUN_ONCE = "run --until-caught-up"


def run_until_caught_up(pipeline, config, *arguments):
    pipeline.write_config(config)
    pipeline.run_command(*RUN_ONCE.split(), *arguments)


def adopt_and_block(pipeline):
    """Resets the state, and returns the error that blocks the pipeline after the adoption."""
    delete_topic(pipeline, "state")
    pipeline.start_process()
    pipeline.wait_for_state("blocked")
    pipeline.run_command("resync", "--all", "--adopt-slot", pipeline.name)
    stderr = pipeline.wait_until_blocked("rules_unverifiable", exit_code=2)
    assert find_leaking_topics(pipeline) == set()
    pipeline.terminate_process()
    return stderr


@pytest.mark.slow
def test_pattern_rules_release_no_generated_column_and_no_held_table(db, pipeline):
    db.execute_sql("""
        CREATE TABLE login (id int PRIMARY KEY, email text, folded text GENERATED ALWAYS AS (lower(email)) STORED);
        CREATE TABLE note (id int PRIMARY KEY, body text);
        CREATE TABLE vault (id int PRIMARY KEY, body text);
        INSERT INTO login VALUES (1, 'private'); INSERT INTO note VALUES (1, 'private');
        INSERT INTO vault VALUES (1, 'private');
        CREATE PUBLICATION pub FOR ALL TABLES WITH (publish_generated_columns = stored)
    """)
    patterns = "rules = { include_columns = ['.*'], masks = [{ columns = ['.*email'], mask = 'redact' }] }"
    run_until_caught_up(pipeline, f'{patterns}\ntables.login = {{}}\ntables.note.never = ["body"]')
    assert find_leaking_topics(pipeline) == set()

    pipeline.write_config(patterns)
    assert "public.vault has no topic and may have been held" in adopt_and_block(pipeline)


@pytest.mark.parametrize("is_used", [True, False], ids=["used", "superseded"])
def test_an_authorization_expires_when_other_rules_come_into_force(db, pipeline, is_used):
    db.execute_sql("CREATE TABLE login (id int PRIMARY KEY, email text); CREATE PUBLICATION pub FOR TABLE login")
    run_until_caught_up(pipeline, 'tables.login.mask.email = "redact"')
    pipeline.write_config("tables.login = {}")
    pipeline.run_command("apply", "--yes")
    if is_used:
        pipeline.run_command(*RUN_ONCE.split())
    run_until_caught_up(pipeline, 'tables.login.mask.email = "%s"' % ("redact" if is_used else "last:1"))

    db.execute_sql("INSERT INTO login VALUES (1, 'private')")
    pipeline.write_config("tables.login = {}")
    pipeline.assert_command_fails(RUN_ONCE, "rules_lost", "public.login", exit_code=2)
    assert find_leaking_topics(pipeline) == set()


def test_the_backlog_of_a_dropped_column_stays_withheld_after_the_last_rule_ends(db, pipeline):
    db.run_psql("""
        CREATE TABLE patient (id int PRIMARY KEY, ssn text, note text);
        ALTER TABLE patient REPLICA IDENTITY FULL;
        CREATE TABLE renamed (LIKE patient INCLUDING ALL);
        CREATE TABLE replaced (LIKE patient INCLUDING ALL);
        CREATE PUBLICATION pub FOR TABLE patient, renamed, replaced;
    """)
    config = '[tables]\npatient.never = ["ssn"]\n"re*".mask.ssn = "redact"'
    run_until_caught_up(pipeline, config)
    db.run_psql("""
        ALTER TABLE renamed RENAME TO result;
        INSERT INTO patient VALUES (1, 'private', 'a'); INSERT INTO result TABLE patient;
        INSERT INTO replaced TABLE patient;
        ALTER TABLE patient DROP ssn; ALTER TABLE result DROP ssn; DROP TABLE replaced;
        CREATE TABLE replaced (LIKE patient INCLUDING ALL); ALTER PUBLICATION pub ADD TABLE replaced;
    """)
    pipeline.write_config('[tables]\npatient = {}\n"re*" = {}')
    pipeline.assert_command_fails("apply", "confirmation_required", exit_code=2)
    pipeline.run_command("apply", "--yes")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert find_leaking_topics(pipeline) == set()
    rows = replay_topics(pipeline)
    assert rows["public.patient"] == rows["public.result"] == [{"id": 1, "note": "a"}]


@pytest.mark.parametrize("has_slot", [True, False], ids=["slot-kept", "slot-lost"])
def test_a_state_reset_does_not_send_a_column_that_took_another_name(db, pipeline, has_slot):
    db.run_psql("""
        CREATE TABLE patient (id int PRIMARY KEY, ssn text, note text);
        CREATE TABLE listed (LIKE patient INCLUDING ALL);
        INSERT INTO patient VALUES (1, 'private', 'a'); INSERT INTO listed TABLE patient;
        CREATE PUBLICATION pub FOR TABLE patient, listed;
    """)
    config = '[tables]\npatient.never = ["ssn"]\nlisted.columns = ["id", "note"]'
    run_until_caught_up(pipeline, config)
    db.run_psql("""
        ALTER TABLE patient ADD diagnosis text DEFAULT 'private';
        ALTER TABLE patient DROP note; ALTER TABLE patient RENAME diagnosis TO note;
        ALTER TABLE listed DROP note; ALTER TABLE listed RENAME ssn TO note;
    """)
    if not has_slot:
        db.execute_sql("SELECT pg_drop_replication_slot(%s)", pipeline.name)
    stderr = adopt_and_block(pipeline)
    assert 'column "note" of public.listed' in stderr
    if has_slot:
        pipeline.write_config(config.replace(', "note"', ""))
        pipeline.start_process()
        pipeline.wait_until_caught_up()
        assert replay_topics(pipeline) == {"public.patient": [{"id": 1}], "public.listed": [{"id": 1}]}


def test_a_state_reset_without_rules_stops_at_anything_that_may_have_been_withheld(db, pipeline):
    db.run_psql("""
        CREATE TABLE patient (id int PRIMARY KEY); INSERT INTO patient VALUES (1);
        ALTER TABLE patient ADD ssn text DEFAULT 'private';
        CREATE TABLE login (id int PRIMARY KEY, email text); INSERT INTO login VALUES (1);
        CREATE TABLE copy (LIKE patient INCLUDING ALL); INSERT INTO copy TABLE patient;
        CREATE PUBLICATION pub FOR TABLE patient, login, copy;
    """)
    run_until_caught_up(pipeline, '[tables]\npatient.never = ["ssn"]\nlogin.mask.email = "redact"')
    db.execute_sql("UPDATE login SET email = 'private'")
    pipeline.write_config("")
    stderr = adopt_and_block(pipeline)
    for expected in ('column "ssn" of public.patient', 'column "email" of public.login', "table public.copy"):
        assert expected in stderr
    run_until_caught_up(pipeline, "", "--drop-rules")
    assert find_leaking_topics(pipeline) == {"public.patient", "public.login", "public.copy"}


def test_a_state_reset_stops_at_tables_that_may_have_had_other_rules_under_another_name(db, pipeline):
    db.run_psql("""
        CREATE TABLE login (id int PRIMARY KEY, email text); INSERT INTO login VALUES (1, 'private');
        CREATE TABLE contact (LIKE login INCLUDING ALL); INSERT INTO contact VALUES (1, 'public');
        CREATE TABLE member (LIKE login INCLUDING ALL); INSERT INTO member TABLE login;
        CREATE PUBLICATION pub FOR TABLE login, contact, member;
    """)
    config = '[tables]\nlogin.mask.email = "redact"\nmember.mask.email = "redact"\ncontact = {}\n"old_*" = {}'
    run_until_caught_up(pipeline, config)
    db.run_psql("""
        ALTER TABLE login RENAME TO x; ALTER TABLE contact RENAME TO login; ALTER TABLE x RENAME TO contact;
        ALTER TABLE member RENAME TO old_member; CREATE TABLE member (LIKE login INCLUDING ALL);
        ALTER PUBLICATION pub ADD TABLE member;
    """)
    stderr = adopt_and_block(pipeline)
    assert "table public.contact" in stderr
    assert "table public.old_member" in stderr
