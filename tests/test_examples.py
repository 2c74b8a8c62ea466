"""Runs each example in `examples/publications` as its README says, and checks the README's claims."""

from contextlib import ExitStack

import pytest

from harness.database import Database
from harness.install import ROOT
from harness.leaks import find_leaking_topics
from harness.pipeline import Pipeline
from harness.records import HMAC_KEY, compute_hmac, replay_topics, select_rows, sort_rows

EXAMPLES_DIRECTORY = ROOT / "examples/publications"


@pytest.fixture
def run_example(db, brokers):
    """A function that runs an example, and returns a pipeline for each config. Only the first database gets changes."""
    with ExitStack() as stack:

        def run_example(example, configs=("pgsluice",), has_separate_databases=False):
            directory, pipelines = EXAMPLES_DIRECTORY / example, []
            for config in configs:
                database = stack.enter_context(Database(db.server_url)) if pipelines and has_separate_databases else db
                if has_separate_databases or not pipelines:
                    database.run_psql((directory / "setup.sql").read_text())
                pipeline = stack.enter_context(Pipeline(database, brokers, f"{database.name}_{config}"))
                del pipeline.flags["--publication"]
                pipeline.env["PGSLUICE_HMAC_KEY"] = HMAC_KEY
                pipeline.write_config((directory / f"{config}.toml").read_text())
                pipeline.run_command("apply", "--yes")
                pipeline.start_process()
                pipeline.wait_until_caught_up()
                pipelines.append(pipeline)
            db.run_psql((directory / "changes.sql").read_text())
            for pipeline in pipelines:
                pipeline.wait_until_caught_up()
                assert find_leaking_topics(pipeline) == set()
            return pipelines

        yield run_example


def assert_topic_equals(pipeline, table, query):
    assert replay_topics(pipeline) == {f"public.{table}": select_rows(pipeline, query)}


def list_operations(pipeline, table, **key):
    """Returns the `op` of each record with `key`, or None for a tombstone."""
    return [event.value and event.value["op"] for event in pipeline.read_events(table) if event.key == key]


def test_healthcare_example_withholds_patient_columns(db, run_example):
    (clinic,) = run_example("healthcare")
    assert_topic_equals(clinic, "appointments", "SELECT id, department, status FROM appointments")
    assert list_operations(clinic, "public.appointments", id=21) == ["c"]
    assert db.query_value("SELECT attnames::text[] FROM pg_publication_tables") == ["id", "department", "status"]


def test_payments_example_masks_the_card_number(run_example):
    (payments,) = run_example("payments")
    query = "SELECT id, cents, status, '****' || right(card_number, 4) AS card_number FROM payments"
    assert_topic_equals(payments, "payments", query)


def test_consent_example_deletes_a_user_who_withdraws(run_example):
    (marketing,) = run_example("consent")
    assert_topic_equals(marketing, "users", "SELECT id, email FROM users WHERE id IN (3, 7)")
    histories = {user: list_operations(marketing, "public.users", id=user) for user in (1, 2, 3, 4)}
    assert histories == {1: ["r", "d", None], 2: [], 3: ["c"], 4: ["r", "d", None]}
    marketing.run_command("resync", "users", "--purge")
    marketing.wait_until_caught_up()
    assert sorted(event.key["id"] for event in marketing.read_events("public.users")) == [3, 7]


def test_regions_example_splits_a_table_between_pipelines(run_example):
    eu, us = run_example("regions", ("eu", "us"))
    assert_topic_equals(eu, "orders", "SELECT * FROM orders WHERE region = 'eu'")
    assert_topic_equals(us, "orders", "SELECT * FROM orders WHERE region = 'us'")
    assert list_operations(eu, "public.orders", id=1) == ["r", "d", None]
    assert list_operations(us, "public.orders", id=1) == ["c"]


@pytest.mark.slow
def test_saas_example_has_a_topic_for_each_tenant(db, run_example):
    (saas,) = run_example("saas")
    query = "SELECT * FROM documents WHERE tenant_id = "
    assert replay_topics(saas) == {
        f"{tenant}.documents": select_rows(saas, f"{query}{tenant}") for tenant in range(1, 301)
    }
    assert list_operations(saas, "1.documents", id=1) == ["r", "d", None]
    assert list_operations(saas, "2.documents", id=1) == ["c"]
    assert len(db.list_slots()) == 1


def test_retail_example_sends_rows_that_cross_the_filter(run_example):
    (shop,) = run_example("retail")
    assert_topic_equals(shop, "stock", "SELECT * FROM stock WHERE active AND quantity > 0")
    events = [event.value for event in shop.read_events("public.stock") if event.value]
    assert all(event["after"]["active"] and event["after"]["quantity"] for event in events if event["after"])
    assert all(sum(event["op"] == op for event in events) > 100 for op in "cud")


def test_development_example_keeps_masked_keys_joinable(run_example):
    (feed,) = run_example("development")
    topics = replay_topics(feed)
    customers = {customer["id"]: customer for customer in topics["public.customers"]}
    joined = [{"id": order["id"], "plan": customers[order["customer_id"]]["plan"]} for order in topics["public.orders"]]
    assert sort_rows(joined) == select_rows(
        feed, "SELECT o.id, plan FROM orders o JOIN customers c ON c.id = customer_id"
    )
    assert customers.keys() == {compute_hmac(number) for number in range(1, 12)}


def test_shards_example_keeps_equal_ids_distinct(run_example):
    shards = run_example("shards", ("01", "02"), has_separate_databases=True)
    table = {
        (event.key["shard"], event.key["id"]): event.value
        for shard in shards
        for event in shard.read_events("public.orders")
    }
    rows = sort_rows([value["after"] for value in table.values() if value])
    first, second = (select_rows(shard, f"SELECT *, '0{n}' AS shard FROM orders") for n, shard in enumerate(shards, 1))
    assert rows == sort_rows(first + second)
    assert (len(first), len(second)) == (9, 10)


def test_audit_example_keeps_deleted_rows(db, run_example):
    (audit,) = run_example("audit")
    assert_topic_equals(audit, "audit_log", "SELECT n AS entry, 'action ' || n AS action FROM generate_series(1, 12) n")
    assert db.query_value("SELECT count(*) FROM audit_log") == 1
    audit.run_command("verify")
