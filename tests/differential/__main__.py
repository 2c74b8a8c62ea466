"""Compares Debezium and pgsluice for one connector file, on servers that it starts on loopback.

The file's database, brokers and registry are replaced, so nothing connects to the addresses that it names.
"""

import argparse
import json
import re
import sys
from pathlib import Path

import yaml

from harness.apicurio import MockApicurioRegistry
from harness.json_server import serve_requests

from .capture import DEFAULT_SQL_DIRECTORY, Scenario, capture_debezium, capture_pgsluice
from .compare import CaptureComparer
from .connectors import REGISTRY_URL, Settings

# Debezium Server's prefixes, and their equivalents in a connector.
SERVER_PREFIXES = {
    "debezium.source.": "",
    "debezium.transforms": "transforms",
    "debezium.predicates": "predicates",
    "debezium.format.key.": "key.converter.",
    "debezium.format.value.": "value.converter.",
}
SERVER_CONVERTERS = {
    "json": "org.apache.kafka.connect.json.JsonConverter",
    "avro": "io.apicurio.registry.utils.converter.AvroConverter",
}
# These name a server, a credential or a file, or belong to Debezium Server's runtime.
REPLACED_SETTINGS = re.compile(
    r"name|plugin\.name|slot\.name|publication\.(name|autocreate\.mode)|database\.(?!server\.name).*"
    r"|(driver|producer|consumer|admin|offset|schema\.history|signal|notification|openlineage|debezium|quarkus)\..*"
    r"|.*\.(auth|ssl|tls)\..*"
)


def read_connector(path: Path) -> Settings:
    """Reads Connect's JSON, a Strimzi resource, or the properties of a connector or of Debezium Server."""
    text = path.read_text(encoding="utf-8-sig")
    if path.suffix == ".json":
        document = json.loads(text)
        settings = document.get("config", document)
    elif path.suffix in (".yaml", ".yml"):
        settings = next(item["spec"]["config"] for item in yaml.safe_load_all(text) if item["kind"] == "KafkaConnector")
    else:
        lines = re.findall(r"^\s*([^#!\s=:]+)\s*[=:]\s*(.*?)\s*$", re.sub(r"\\\n\s*", "", text), re.MULTILINE)
        settings = dict(convert_server_setting(name, re.sub(r"\\(.)", r"\1", value)) for name, value in lines)
    return {name: value if isinstance(value, str) else json.dumps(value) for name, value in settings.items()}


def convert_server_setting(name: str, value: str) -> tuple[str, str]:
    if name in ("debezium.format.key", "debezium.format.value"):
        return f"{name.rpartition('.')[2]}.converter", SERVER_CONVERTERS[value]
    prefix = next((prefix for prefix in SERVER_PREFIXES if name.startswith(prefix)), "")
    return SERVER_PREFIXES.get(prefix, "") + name.removeprefix(prefix), value


def replace_servers(settings: Settings) -> Settings:
    """Removes the connection settings, and points each Apicurio converter at the mock registry."""
    kept = {name: value for name, value in settings.items() if not REPLACED_SETTINGS.fullmatch(name)}
    for name in kept:
        if name.endswith("registry.url"):
            kept[name] = REGISTRY_URL + ("/apis/registry/v2" if "apicurio" in name else "")
    return kept


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev differential", description=__doc__)
    parser.add_argument("connector", type=Path, help="a .json, .yaml or .properties file")
    for name, description in (("setup", "before the connector starts"), ("changes", "while it streams")):
        default = DEFAULT_SQL_DIRECTORY / f"{name}.sql"
        parser.add_argument(f"--{name}", type=Path, default=default, help=f"the SQL to run {description}")
    arguments = parser.parse_args()

    registry, connectors = MockApicurioRegistry(), {"compared": replace_servers(read_connector(arguments.connector))}
    with serve_requests(registry.route_request) as registry_url:
        scenario = Scenario(arguments.setup.read_text(), arguments.changes.read_text(), connectors, registry_url)
        actual, errors = capture_pgsluice(scenario)
        if errors:
            print(*errors.values(), file=sys.stderr)
            return 1
        expected = capture_debezium(scenario)
    comparer, topics = CaptureComparer(registry), sorted(expected.keys() | actual.keys())
    differences = [difference for topic in topics for difference in comparer.list_differences(topic, expected, actual)]
    record_count = sum(map(len, expected.values()))
    print(*differences, f"{len(differences)} differences in {record_count} records of {len(topics)} topics", sep="\n")
    return int(bool(differences) or not record_count)


if __name__ == "__main__":
    sys.exit(main())
