"""`pgsluice import` as a user runs it, with no server."""

import json
import os
import subprocess
import tomllib

import pytest

from harness.pipeline import BINARY

CONNECTOR = {
    "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
    "database.hostname": "127.0.0.1",
    "database.user": "app",
    "database.password": "private",
    "database.dbname": "shop",
    "topic.prefix": "shop",
    "slot.name": "shop_slot",
    "plugin.name": "pgoutput",
    "column.exclude.list": "public.customers.né",
    "tasks.max": 1,
}


@pytest.fixture
def run_import(tmp_path):
    def run_command(content, *arguments):
        (tmp_path / "connector").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        command = [BINARY, "import", "connector", *arguments]
        options = {"cwd": tmp_path, "env": {"PATH": os.environ["PATH"]}, "stdin": subprocess.DEVNULL}
        result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
        assert "private" not in result.stdout + result.stderr
        return result

    return run_command


def test_import_writes_a_config_once_and_reports_every_property(run_import, tmp_path):
    result = run_import({"name": "shop", "config": CONNECTOR})
    assert result.returncode == 0, result.stderr
    assert all(name in result.stdout for name in CONNECTOR)
    assert "JSON with schemas is assumed" in result.stdout
    assert "pgsluice takeover --slot shop_slot" in result.stdout
    text = (tmp_path / "pgsluice.toml").read_text()
    config = tomllib.loads(text)
    assert config["postgres"]["password"] == "${POSTGRES_PASSWORD}"
    assert config["rules"]["exclude_columns"] == ["public.customers.né"]

    repeated = run_import(CONNECTOR | {"topic.prefix": "other"})
    assert (repeated.returncode, "config_not_created" in repeated.stderr) == (2, True)
    assert (tmp_path / "pgsluice.toml").read_text() == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_gives_the_same_config(run_import, encoding):
    text = json.dumps(CONNECTOR, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert run_import(text.encode(encoding), "--print").stdout == run_import(CONNECTOR, "--print").stdout != ""


def test_flags_override_the_file_without_writing_a_password(run_import):
    flags = ["--postgres", "postgres://reader:private@127.0.0.1:5433/copy", "--brokers", "127.0.0.1:9093"]
    config = tomllib.loads(run_import(CONNECTOR, "--print", *flags).stdout)
    assert config["postgres"] == {
        "url": "user='reader' host='127.0.0.1' port='5433' dbname='copy'",
        "password": "${POSTGRES_PASSWORD}",
    }
    assert config["kafka"]["brokers"] == "127.0.0.1:9093"


def test_a_refused_property_leaves_no_config(run_import, tmp_path):
    result = run_import(CONNECTOR | {"transforms": "hide", "transforms.hide.type": "com.example.HideSalary"})
    assert result.returncode == 2
    assert "error[connector_property_refused]" in result.stderr
    assert "com.example.HideSalary" in result.stderr
    assert not (tmp_path / "pgsluice.toml").exists()
