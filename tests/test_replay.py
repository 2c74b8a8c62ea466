"""Runs every case in `cases/` through `replay.py`."""

import argparse
import functools
import os
import re
from contextlib import ExitStack
from pathlib import Path

import psycopg
import pytest

import replay
from harness import services
from harness.pipeline import BINARY
from harness.postgres import Postgres

CASES = sorted(Path(__file__).with_name("cases").glob("*.sql"))
JSON_RUNS = {
    "array-multidim": "load",
    "char-high-byte": "live",
    "keyless-duplicates": "backlog",
    "numeric-typmod": "live",
    "timestamp-infinity": "crash",
    "toast-unchanged": "backlog",
}


@functools.cache
def get_shared_version():
    with psycopg.connect(f"{os.environ[services.POSTGRES_VARIABLE]}/postgres") as admin:
        return admin.info.server_version // 10000


def get_min_version(case):
    match = re.search(r"^-- min: (\d+)", case.read_text(), re.MULTILINE)
    return int(match[1]) if match else 0


def pytest_generate_tests(metafunc):
    if "version" not in metafunc.fixturenames:
        return
    modes = {get_shared_version(): replay.MODES}
    for option in metafunc.config.getoption("also_replay"):
        version, _, mode = option.partition(":")
        modes.setdefault(int(version), [mode] if mode else replay.MODES)
    runs = []
    for case in CASES:
        versions = [version for version in modes if version >= get_min_version(case)]
        # `./dev test` runs each mode of a case once, on the oldest server. The other runs are marked slow.
        for mode in replay.MODES:
            for index, version in enumerate(sorted(version for version in versions if mode in modes[version])):
                marks = [pytest.mark.slow] if index else []
                runs.append(pytest.param(version, case, mode, id=f"{case.stem}-{mode}-pg{version}", marks=marks))
    metafunc.parametrize(("version", "case", "mode"), runs)


@pytest.fixture(scope="module")
def get_server_url(postgres_url):
    """A function that returns the URL of a server with a given major version, and starts it on first use."""
    with ExitStack() as servers:

        @functools.cache
        def get_url(version):
            return postgres_url if version == get_shared_version() else servers.enter_context(Postgres(version)).url

        yield get_url


def replay_case(url, brokers, case, mode, encoding, delivery="transactional"):
    options = argparse.Namespace(
        pgsluice=BINARY, postgres=url, brokers=brokers, timeout=120, encoding=encoding, delivery=delivery
    )
    with psycopg.connect(f"{url}/postgres", autocommit=True) as admin:
        replay.run_case(options, admin, case.read_text(), mode)


def test_replay_matches_the_published_rows(get_server_url, brokers, version, case, mode):
    replay_case(get_server_url(version), brokers, case, mode, "avro")


@pytest.mark.parametrize(("case_name", "json_mode"), JSON_RUNS.items())
def test_replay_of_json_matches_the_published_rows(postgres_url, brokers, case_name, json_mode):
    (case,) = (case for case in CASES if case.stem == case_name)
    replay_case(postgres_url, brokers, case, json_mode, "json")


@pytest.mark.slow
@pytest.mark.parametrize("idempotent_case", CASES, ids=lambda case: case.stem)
def test_replay_after_an_idempotent_crash_matches_the_published_rows(get_server_url, brokers, idempotent_case):
    url = get_server_url(max(get_shared_version(), get_min_version(idempotent_case)))
    replay_case(url, brokers, idempotent_case, "crash", "avro", "idempotent")
