"""Debezium and pgsluice write the same records for the same SQL and the same connector settings."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from differential.capture import DEFAULT_SQL_DIRECTORY, Scenario, capture_debezium, capture_pgsluice
from differential.compare import CaptureComparer
from differential.connectors import CONNECTORS
from harness.apicurio import MockApicurioRegistry
from harness.json_server import serve_requests

# Further combinations of the modes and transforms that the other connectors cover.
SLOW_CONNECTOR_NAMES = {
    *["avro_confluent", "avro_long_prefix", "avro_names", "envelope", "unicode_names", "string_keys", "predicate"],
    *["masks", "messages", "outbox_default", "outbox_binary", "unwrap_drop", "unwrap_tombstone", "unwrap_rewrite"],
    *["unwrap_rewrite_with_tombstone", "unwrap_delete_to_tombstone"],
}


def assert_deliberate_differences(expected, actual):
    """Debezium sends a default for a NULL, and a placeholder for an unchanged TOAST value."""
    debezium_rows, pgsluice_rows = (
        [json.loads(record.value)["after"] for record in capture["deliberate.deliberate.notes"]]
        for capture in (expected, actual)
    )
    body, placeholder = "x" * 3000, "__debezium_unavailable_value"
    assert debezium_rows == [{"id": 1, "body": body, "status": "new"}, {"id": 1, "body": placeholder, "status": "read"}]
    assert pgsluice_rows == [{"id": 1, "body": body, "status": None}, {"id": 1, "body": body, "status": "read"}]


def assert_equal_records(connectors, sql_directory, extensions=()):
    """Asserts that the topics are equal, other than those of the connector `deliberate`. Returns both captures."""
    registry = MockApicurioRegistry()
    setup_sql, changes_sql = ((sql_directory / f"{name}.sql").read_text() for name in ("setup", "changes"))
    with serve_requests(registry.route_request) as registry_url, ThreadPoolExecutor() as executor:
        scenario = Scenario(setup_sql, changes_sql, connectors, registry_url, extensions)
        debezium_run = executor.submit(capture_debezium, scenario)
        (actual, errors), expected = capture_pgsluice(scenario), debezium_run.result()

    assert errors == {}
    assert {part for topic in expected for part in topic.split(".")} >= connectors.keys()
    comparer = CaptureComparer(registry)
    topics = sorted(topic for topic in expected.keys() | actual.keys() if not topic.startswith("deliberate."))
    differences = [difference for topic in topics for difference in comparer.list_differences(topic, expected, actual)]
    assert not differences, "\n".join(differences)
    return expected, actual


def test_types_modes_and_transforms():
    """One test, because all connectors share a worker, and parallel pytest workers would each start their own."""
    connectors = {name: settings for name, settings in CONNECTORS.items() if name not in SLOW_CONNECTOR_NAMES}
    assert_deliberate_differences(*assert_equal_records(connectors, DEFAULT_SQL_DIRECTORY))


@pytest.mark.slow
def test_further_combinations():
    assert_equal_records({name: CONNECTORS[name] for name in SLOW_CONNECTOR_NAMES}, DEFAULT_SQL_DIRECTORY)


@pytest.mark.slow
def test_postgis_and_pgvector():
    connectors = {name: CONNECTORS[name] for name in ("default_modes", "connect_modes", "avro_headers")}
    assert_equal_records(connectors, DEFAULT_SQL_DIRECTORY / "extensions", ("pgvector", "postgis"))
