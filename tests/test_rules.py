"""Invalid rules, rules that change while the pipeline runs, and held tables."""

from confluent_kafka import OFFSET_END, TopicPartition

from harness.leaks import find_leaking_topics
from harness.records import HMAC_KEY, compute_hmac, replay_topics, sort_rows


def test_a_rule_that_protects_nothing_is_refused_at_the_start(db, item_table, pipeline):
    expected_errors = {
        'tables.item.never = ["lable"]': ("rule_column_unmatched", 'did you mean "label"'),
        'tables.itme.never = ["label"]': ("rule_table_unmatched", "public.itme"),
        'tables.item.where = "id > 1"': ("filter_not_enforced", "public.item"),
        'tables.item.mask.label = "hmac"': ("hmac_key_invalid", "PGSLUICE_HMAC_KEY"),
        'tables.item.mask.id = "last:1"': ("table_settings_conflict", '"id" is in the key'),
        'tables.item.constants.label = "x"': ("table_settings_conflict", 'constant "label"'),
        'tables.item.topic = "{name}.{label}"': ("identity_change_required", '"label"'),
        'tables.item = { topic = "{name}.{label}", never = ["label"] }': (
            "table_settings_conflict",
            "withheld or masked",
        ),
    }
    for config, (code, identifier) in expected_errors.items():
        pipeline.write_config(config)
        exit_code = 1 if code == "filter_not_enforced" else 2
        pipeline.assert_command_fails("run --until-caught-up", code, identifier, exit_code=exit_code)
    assert db.list_slots() == []


def test_a_running_pipeline_applies_new_rules_and_a_purge_removes_older_records(db, pipeline):
    db.run_psql("""
        CREATE TABLE person (id int PRIMARY KEY, note text, secret text);
        CREATE TABLE login (email text PRIMARY KEY, visits int);
        INSERT INTO person VALUES (1, 'a', 'private'), (2, 'b', 'private');
        INSERT INTO login VALUES ('private1', 1), ('private2', 2);
        CREATE PUBLICATION pub FOR TABLE person, login;
    """)
    key_path = pipeline.work_directory / "hmac"
    key_path.write_text(HMAC_KEY)
    pipeline.write_config("tables.person = {}\ntables.login = {}")
    pipeline.start_process()
    pipeline.wait_until_caught_up()

    def write_rules(person, login="{}"):
        pipeline.write_config(f'masks.hmac_key_file = "hmac"\ntables.person = {person}\ntables.login = {login}')

    person = '{ never = ["secret"], mask.note = "hmac", where = "id = 1" }'
    write_rules(person)
    pipeline.run_command("apply", "--yes")
    pipeline.wait_until_caught_up()
    assert find_leaking_topics(pipeline) == {"public.person", "public.login"}
    pipeline.run_command("resync", "person", "--purge")
    pipeline.wait_until_caught_up()
    assert find_leaking_topics(pipeline) == {"public.login"}

    write_rules(person, '{ mask.email = "hmac" }')
    for secret in (HMAC_KEY, HMAC_KEY[::-1]):
        key_path.write_text(secret)
        pipeline.wait_until_blocked("incompatible_table_change", "resync public.login --purge")
        pipeline.run_command("resync", "login", "--purge")
        pipeline.wait_until_caught_up()
        logins = sort_rows([{"email": compute_hmac(f"private{n}", secret), "visits": n} for n in (1, 2)])
        assert replay_topics(pipeline) == {
            "public.person": [{"id": 1, "note": compute_hmac("a", secret)}],
            "public.login": logins,
        }
        assert len(list(pipeline.read_events("public.login"))) == 2
    pipeline.run_command("verify")

    # None of these damaged configs may remove the mask.
    config = (pipeline.work_directory / "pgsluice.toml").read_text()
    (pipeline.work_directory / "good.toml").write_text(config)
    for index, damaged_config in enumerate(
        ("", "[tables", config.replace("login", "logni"), config.replace("email", "emial"))
    ):
        pipeline.write_config(damaged_config)
        pipeline.run_command("wait", "--config", "good.toml", "--timeout", "60", exit_code=0 if index < 2 else 2)
        db.execute_sql("INSERT INTO login VALUES (%s, 0)", f"private{index + 3}")
    pipeline.write_config(config)
    pipeline.wait_until_caught_up()
    assert len(replay_topics(pipeline)["public.login"]) == 6
    assert find_leaking_topics(pipeline) == set()


def test_a_new_table_is_held_until_the_config_names_or_matches_it(db, pipeline):
    db.execute_sql("CREATE TABLE known (id int PRIMARY KEY, secret text); CREATE PUBLICATION pub FOR ALL TABLES")
    config = 'tables.known.never = ["secret"]\ntables."open_*" = {}\n'
    pipeline.write_config(config)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.run_psql("""
        CREATE TABLE copy (LIKE known INCLUDING ALL); INSERT INTO copy VALUES (1, 'private');
        CREATE TABLE open_1 (id int PRIMARY KEY); INSERT INTO open_1 VALUES (1);
    """)
    pipeline.wait_until_caught_up()
    assert replay_topics(pipeline) == {"public.open_1": [{"id": 1}]}
    tables = pipeline.get_status()["tables"]
    assert [table["table"] for table in tables if table["state"] == "held"] == ["public.copy"]
    pipeline.process.wait_until(lambda: pipeline.get_metrics()["pgsluice_held_tables"] == 1, "the held-table metric")

    pipeline.write_config(config + 'tables.copy.columns = ["id"]')
    pipeline.wait_until_caught_up()
    assert replay_topics(pipeline)["public.copy"] == [{"id": 1}]
    assert "held" not in pipeline.run_command("status").stdout
    assert find_leaking_topics(pipeline) == set()


def test_a_topic_that_pgsluice_may_not_replace_must_be_emptied_before_its_key_is_masked(db, pipeline):
    db.execute_sql("CREATE TABLE login AS SELECT 'private' AS email; ALTER TABLE login ADD PRIMARY KEY (email)")
    db.execute_sql("CREATE PUBLICATION pub FOR TABLE login")
    pipeline.run_command("run", "--until-caught-up")
    pipeline.env["PGSLUICE_HMAC_KEY"] = HMAC_KEY
    pipeline.write_config('topics.create = false\ntables.login.mask.email = "hmac"')
    pipeline.run_command("resync", "login", "--purge")
    pipeline.start_process()
    topic = f"{pipeline.name}.public.login"
    pipeline.wait_for_log_event("pipeline_blocked", code="topic_not_recreated", cause=topic)
    for deletion in pipeline.topics.admin.delete_records([TopicPartition(topic, 0, OFFSET_END)]).values():
        deletion.result()
    pipeline.wait_until_caught_up()
    assert replay_topics(pipeline) == {"public.login": [{"email": compute_hmac("private")}]}
    assert find_leaking_topics(pipeline) == set()
