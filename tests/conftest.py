"""Fixtures for the end-to-end tests. Each test gets its own database and pipeline on shared servers."""

import os
from contextlib import ExitStack

import pytest

from harness import services
from harness.database import Database, get_client_path
from harness.json_server import serve_json
from harness.pipeline import Pipeline
from harness.registry import MockRegistry


def pytest_addoption(parser):
    parser.addoption(
        "--also-replay",
        action="append",
        default=[],
        metavar="VERSION[:MODE]",
        help="also replay the cases on this major version of PostgreSQL, in one mode or in all",
    )
    parser.addoption("--debian-packages", action="store_true", help="build the base images instead of pulling them")
    parser.addoption("--delete-megabytes", type=int, default=300, help="the size of the large DELETE transaction")
    parser.addoption("--seed", type=int, default=1, help="the seed of the randomized tests")
    parser.addoption("--workload-seconds", type=float, default=30, help="the duration of the random workload")


def pytest_configure(config):
    # This runs before the parallel workers start, so they inherit the broker's address, and then in each of them.
    # Each starts its own PostgreSQL. On a shared one, every slot would decode the other workers' WAL, and its creation
    # would wait for their transactions.
    has_workers = bool(config.getoption("numprocesses", None)) and not hasattr(config, "workerinput")
    servers = ExitStack()
    config.add_cleanup(servers.close)
    servers.enter_context(services.start_shared_servers(includes_postgres=not has_workers))
    os.environ["PATH"] = f"{get_client_path('psql').parent}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture(scope="session")
def seed(pytestconfig):
    return pytestconfig.getoption("seed")


@pytest.fixture(scope="session")
def postgres_url():
    return os.environ[services.POSTGRES_VARIABLE]


@pytest.fixture(scope="session")
def brokers():
    return os.environ[services.BROKERS_VARIABLE]


@pytest.fixture
def db(postgres_url):
    with Database(postgres_url) as database:
        yield database


@pytest.fixture
def pipeline(db, brokers):
    """A pipeline for the publication `pub`, not yet started."""
    with Pipeline(db, brokers) as pipeline:
        yield pipeline
        print(pipeline.read_log()[-5000:])  # pytest shows it if the test failed


@pytest.fixture
def registry(pipeline):
    """A mock external registry, which `pipeline` uses."""
    registry = MockRegistry()
    with serve_json(registry.handle_request) as url:
        pipeline.flags["--registry"] = url
        yield registry


@pytest.fixture
def item_table(db):
    """Publishes a table `item` that holds the ids 1 to 100."""
    db.execute_sql("""
        CREATE TABLE item (id int PRIMARY KEY, label text);
        INSERT INTO item SELECT g, 'item ' || g FROM generate_series(1, 100) g;
        CREATE PUBLICATION pub FOR TABLE item
    """)


@pytest.fixture
def role(db, pipeline):
    """The name of the role that `pipeline` connects as. It has no privileges on any table."""
    db.execute_sql(f"CREATE ROLE {db.name} LOGIN REPLICATION")
    pipeline.flags["--postgres"] = f"{db.url}?user={db.name}"
    yield db.name
    db.execute_sql(f"DROP OWNED BY {db.name}; DROP ROLE {db.name}")
