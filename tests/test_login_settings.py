"""A login's default role and settings neither block nor stop a command."""

import pytest

from harness.consistency import assert_topics_match_tables

SETTINGS = {
    "default_transaction_read_only": "on",
    "default_transaction_isolation": "serializable",
    "default_transaction_deferrable": "on",
    "statement_timeout": "1",
    "lock_timeout": "1",
    "idle_in_transaction_session_timeout": "1",
    "exit_on_error": "on",
    "enable_tidscan": "off",
    "enable_indexscan": "off",
}


@pytest.mark.parametrize("inheritance", ["INHERIT", "NOINHERIT"])
def test_commands_work_under_a_default_role_and_default_settings(db, pipeline, role, inheritance):
    """Only the default role has privileges on the table, and only the login role may manage a slot."""
    group = f"{role}_group"
    db.execute_sql(f"""
        CREATE ROLE {group};
        ALTER ROLE {role} {inheritance};
        GRANT {group} TO {role};
        GRANT CREATE ON DATABASE {db.name} TO {group};
        CREATE TABLE item (id int PRIMARY KEY, n int, body text);
        INSERT INTO item SELECT 1, 0, string_agg(md5(g::text), '') FROM generate_series(1, 300) g;
        ALTER TABLE item OWNER TO {group}
    """)
    try:
        for name, value in {"role": group, **SETTINGS}.items():
            db.execute_sql(f"ALTER ROLE {role} SET {name} = '{value}'")
        pipeline.write_config("[tables.item]")
        pipeline.run_command("apply", "--yes")
        pipeline.start_process()
        pipeline.wait_until_caught_up()
        db.execute_sql("UPDATE item SET n = 1")
        pipeline.wait_until_caught_up()
        assert_topics_match_tables(pipeline)
        pipeline.run_command("verify")
        pipeline.run_command("status", "--check")
        pipeline.terminate_process()
        pipeline.run_command("teardown", "--yes")
        assert db.list_slots() == []
    finally:
        db.execute_sql(f"DROP OWNED BY {group}; DROP ROLE {group}")
