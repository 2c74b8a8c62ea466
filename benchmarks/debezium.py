"""Debezium on Kafka Connect. By default it is tuned for throughput, and delivers at least once."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from differential.connectors import SCHEMALESS
from harness.apicurio import MockApicurioRegistry
from harness.debezium import ConnectWorker, build_avro_settings, build_connector_settings, build_topic_creation_settings
from harness.json_server import serve_requests
from harness.topics import Topics

from .exactly_once import ExactlyOnceWorker, check_commit_markers
from .link import REMOTE_ADDRESS, SERVER_ADDRESS
from .measure import InitialCounts, Measurements, Run, Trial

JVM = ("-Xmx2g", "-XX:+UseParallelGC")
WORKER_TUNING = {
    "producer.linger.ms": 5,
    "producer.batch.size": 512 << 10,
    "producer.compression.type": "lz4",
    "producer.send.buffer.bytes": -1,
}
CONNECTOR_TUNING = {
    "max.batch.size": 8192,
    "max.queue.size": 32768,
    "poll.interval.ms": 5,
    "snapshot.fetch.size": 20000,
}
REREAD_SETTINGS = {
    "post.processors": "reread",
    "post.processors.reread.type": "io.debezium.processors.reselect.ReselectColumnsPostProcessor",
    "post.processors.reread.reselect.null.values": "false",
}


@contextmanager
def prepare_debezium(trial: Trial, avro: bool, eager: bool = False, exactly_once: bool = False) -> Iterator[Run]:
    """`eager` tunes Debezium for latency only."""
    topics = Topics(trial.servers.brokers, trial.name)
    if trial.job.is_streaming:
        trial.db.execute_sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", trial.name)

    with ExitStack() as stack:
        stack.callback(topics.delete_topics)
        registry_url = stack.enter_context(serve_requests(MockApicurioRegistry().route_request))
        worker: ConnectWorker
        if exactly_once:
            host = REMOTE_ADDRESS if trial.job.round_trip_ms else SERVER_ADDRESS
            worker = ExactlyOnceWorker(trial.brokers, _build_worker_settings(trial), JVM, trial.name, host)
            stack.callback(Topics(trial.servers.brokers, worker.storage_prefix).delete_topics)
        else:
            worker = ConnectWorker(trial.brokers, _build_worker_settings(trial), JVM)
        stack.enter_context(worker)
        worker.settings |= build_avro_settings(registry_url, as_confluent=True) if avro else SCHEMALESS
        worker.connectors[trial.name] = connector_settings = {**build_job_settings(trial), **CONNECTOR_TUNING}
        if eager:
            worker.settings["producer.linger.ms"], connector_settings["poll.interval.ms"] = 0, 1

        def run_measurement() -> Measurements:
            with trial.enter_remote_namespace():
                worker.start_worker()
            if isinstance(worker, ExactlyOnceWorker):
                worker.create_connectors()
            measurements = trial.measure(trial, worker.process, topics, InitialCounts())
            worker.kill_worker()
            if exactly_once:
                check_commit_markers(topics)
            return measurements

        yield run_measurement


def _build_worker_settings(trial: Trial) -> dict[str, object]:
    trust = {"ssl.truststore.type": "PEM", "ssl.truststore.location": trial.servers.certificate}
    tls = {"security.protocol": "SSL", **trust} if trial.job.tls else {}
    return {
        **{f"{client}{name}": value for client in ("", "producer.", "admin.") for name, value in tls.items()},
        **WORKER_TUNING,
    }


def build_job_settings(trial: Trial) -> dict[str, str]:
    """Returns the connector's settings without the tuning."""
    return {
        **build_connector_settings(trial.db, trial.name),
        **build_topic_creation_settings(),
        "database.sslmode": "verify-full" if trial.job.tls else "disable",
        "database.sslrootcert": str(trial.servers.certificate),
        "publication.name": "pub",
        "publication.autocreate.mode": "disabled",
        "snapshot.mode": "no_data" if trial.job.is_streaming else "initial",
        **(REREAD_SETTINGS if trial.job.rereads else {}),
        **{key: value.replace("{prefix}", trial.name) for key, value in trial.connector.items()},
    }
