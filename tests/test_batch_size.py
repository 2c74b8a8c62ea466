"""A long round-trip time to the brokers increases the batch size, unless a topic rejects such batches."""

import pytest

from harness.consistency import assert_topics_match_tables_in_bulk
from harness.kafka import Kafka
from harness.pipeline import Pipeline
from harness.process import reserve_port
from harness.proxy import PRODUCE, KafkaProxy

DEFAULT_MAX_MESSAGE_BYTES = 1_048_588


class RequestSizeRecorder(dict):
    """An interceptor map that never removes its entry, and records the size of each Produce request."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def pop(self, api_key, _default):
        return self.record_size if api_key == PRODUCE else None

    def record_size(self, _proxy, _link, frame):
        self.sizes.append(len(frame))
        return frame


@pytest.fixture
def delayed_pipeline(db):
    """A pipeline with a 20 ms delay to its broker, and 30 MB of incompressible rows to load."""
    db.execute_sql("""
        CREATE TABLE blob (id int PRIMARY KEY, body bytea);
        INSERT INTO blob SELECT g, (SELECT string_agg(sha512(int8send(g * 16 + n)), '') FROM generate_series(1, 16) n)
        FROM generate_series(1, 30000) g;
        CREATE PUBLICATION pub FOR TABLE blob
    """)
    kafka, recorder = Kafka(), RequestSizeRecorder()
    with KafkaProxy(reserve_port(), recorder) as proxy:
        kafka.brokers[0].listen_behind_proxy(proxy)
        proxy.delay_seconds = 0.02
        with kafka, Pipeline(db, kafka.address) as pipeline:
            pipeline.flags["--brokers"] = proxy.address
            yield pipeline, recorder.sizes


@pytest.mark.slow
def test_batches_are_large_until_a_topic_rejects_one_and_no_record_is_lost_or_duplicated(db, delayed_pipeline):
    pipeline, sizes = delayed_pipeline
    pipeline.write_config(f'tables."public.small".config = {{ "max.message.bytes" = "{DEFAULT_MAX_MESSAGE_BYTES}" }}')
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert max(sizes) > 2 * DEFAULT_MAX_MESSAGE_BYTES
    assert not any(event["event"].endswith("_retrying") for event in pipeline.find_log_events())

    db.run_psql("CREATE TABLE small (LIKE blob INCLUDING ALL); ALTER PUBLICATION pub ADD TABLE small")
    pipeline.wait_until_caught_up()
    db.execute_sql("INSERT INTO small SELECT * FROM blob")
    pipeline.wait_until_caught_up()
    (rejection,) = pipeline.find_log_events(code="kafka_batch_rejected")
    assert f"{pipeline.name}.public.small" in rejection["cause"]
    assert not pipeline.find_log_events("pipeline_blocked")
    assert sum(1 for _ in pipeline.topics.read_messages("public.small")) == 30000
    assert_topics_match_tables_in_bulk(pipeline)
