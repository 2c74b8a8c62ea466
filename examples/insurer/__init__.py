"""The generated insurer that the warehouse, lakehouse and fraud examples share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from examples.example_pipeline import start_pipeline
from harness.pipeline import Pipeline

EXAMPLE_DIRECTORY = Path(__file__).parent
TABLES = ("policies", "claims", "payments")
CHANGES = (EXAMPLE_DIRECTORY / "changes.sql").read_text()


@contextmanager
def start_insurer_pipeline(config: Path) -> Iterator[Pipeline]:
    """Yields a running pipeline that has loaded the insurer's tables with `config`. Removes everything afterwards."""
    heading = "An insurer with generated data, published without its personal columns"
    with start_pipeline(heading, (EXAMPLE_DIRECTORY / "setup.sql").read_text(), config) as pipeline:
        yield pipeline
        if any(b"private" in (message.value() or b"") for message in pipeline.topics.read_messages()):
            raise SystemExit("a personal value is in Kafka")
