"""What `plan`, `apply` and the other commands report about rules, held and stale tables, and a missing slot."""

from harness.errors import parse_log_events


def test_plan_reports_an_unnamed_column_a_reload_and_a_dropped_rule(db, pipeline):
    db.execute_sql("CREATE TABLE login (id int PRIMARY KEY, email text, ssn text)")
    config = '[tables.login]\nnever = ["ssn"]\n'
    pipeline.write_config(config)
    pipeline.run_command("apply", "--yes")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql("ALTER TABLE login ADD passport text")
    pipeline.wait_until_caught_up()
    assert '"passport" of public.login stays withheld' in pipeline.run_command("plan", "--check").stdout

    config = config.replace('"ssn"', '"ssn", "passport"')
    pipeline.terminate_process()
    pipeline.write_config(config + 'mask.email = "redact"')
    stdout = pipeline.run_command("apply", "--yes").stdout
    assert "will reload 1 table." in stdout
    assert "plan_column_unnamed" not in stdout
    pipeline.run_command("run", "--until-caught-up")

    pipeline.write_config(config)
    pipeline.run_command("plan", "--check", exit_code=3)


def test_commands_name_a_held_table_a_stale_table_and_a_missing_slot(db, pipeline):
    db.execute_sql("""
        CREATE TABLE login (id int PRIMARY KEY, email text, v int); CREATE TABLE copy (id int PRIMARY KEY);
        CREATE PUBLICATION pub FOR TABLE login, copy
    """)
    pipeline.write_config('tables.login = { mask.email = "redact", reload = "manual" }')
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    for command in ("tail", "resync", "schema"):
        pipeline.assert_command_fails(f"{command} copy", "table_not_found", "public.copy is held", exit_code=2)
    pipeline.assert_command_fails("schema logn", "table_not_found", "nearest name is public.login", exit_code=2)

    db.execute_sql("ALTER TABLE login DROP v")
    [event] = parse_log_events(pipeline.run_command("wait").stderr)
    assert (event["code"], event["table"]) == ("table_stale", "public.login")
    pipeline.wait_for_log_event("table_stale", table="public.login", code="table_stale")

    pipeline.terminate_process()
    db.execute_sql("SELECT pg_drop_replication_slot(%s)", pipeline.name)
    pipeline.start_process()
    pipeline.wait_until_blocked("slot_missing")
    assert "resync_insufficient" in pipeline.run_command("resync", "login").stderr


def test_init_refuses_an_existing_file_before_it_connects(pipeline):
    pipeline.write_config("")
    pipeline.flags["--postgres"] += "_absent"
    pipeline.assert_command_fails("init", "config_not_created", exit_code=2)
