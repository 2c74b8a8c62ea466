"""A cluster with too few brokers for transactions, and with stricter defaults than pgsluice's own settings."""

import json
import subprocess

import pytest
from confluent_kafka import KafkaException
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AclBinding,
    AclOperation,
    AclPermissionType,
    AdminClient,
    ConfigResource,
    ResourcePatternType,
    ResourceType,
)

from harness.errors import assert_error
from harness.kafka import Kafka
from harness.pipeline import Pipeline
from harness.process import reserve_port, wait_until

DAY_MS = 86_400_000
SASL_PROPERTIES = {
    "security.protocol": "SASL_PLAINTEXT",
    "sasl.mechanism": "PLAIN",
    "sasl.username": "app",
    "sasl.password": "password",
}
BROKER_SETTINGS = {
    "min.insync.replicas": "3",
    "message.max.bytes": str(30 << 20),
    "log.cleaner.min.compaction.lag.ms": str(10 * DAY_MS),
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "super.users": "User:ANONYMOUS",
    "sasl.enabled.mechanisms": "PLAIN",
    "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,LOGIN:SASL_PLAINTEXT",
    "listener.name.login.plain.sasl.jaas.config": (
        'org.apache.kafka.common.security.plain.PlainLoginModule required user_app="password";'
    ),
}


class PartialKafka(Kafka):
    """Starts two of its three brokers, which is a quorum but too few for the transaction log."""

    def __init__(self):
        super().__init__(3, BROKER_SETTINGS)
        addresses = [f"127.0.0.1:{reserve_port()}" for _ in self.brokers]
        for broker, address in zip(self.brokers, addresses, strict=True):
            config = broker.config_path.read_text()
            broker.config_path.write_text(config.replace("\nlisteners=", f"\nlisteners=LOGIN://{address},"))
        self.login_address = ",".join(addresses)
        self.started_brokers = []
        self.admin = AdminClient({"bootstrap.servers": self.address, "log_level": 0})

    def start_cluster(self):
        self.start_brokers(self.brokers[:2])

    def start_brokers(self, brokers):
        def is_listed(broker):
            try:
                client = AdminClient({"bootstrap.servers": broker.address, "log_level": 0})
                return len(client.list_topics(timeout=1).brokers) == len(self.started_brokers)
            except KafkaException:
                return False

        for broker in brokers:
            broker.start_broker()
            self.started_brokers.append(broker)
        brokers[0].process.wait_until(lambda: all(map(is_listed, self.started_brokers)), "the brokers to start")

    def kill_cluster(self):
        for broker in self.started_brokers:
            broker.kill_broker()

    def grant_topic_access(self):
        """The user gets no ACL on the cluster, and so cannot describe the brokers."""
        grant = (ResourcePatternType.LITERAL, "User:app", "*", AclOperation.ALL, AclPermissionType.ALLOW)
        acls = [AclBinding(resource, "*", *grant) for resource in (ResourceType.TOPIC, ResourceType.TRANSACTIONAL_ID)]
        for creation in self.admin.create_acls(acls).values():
            creation.result()

    def get_topic_config(self, topic):
        resource = ConfigResource(ResourceType.TOPIC, topic)
        entries = self.admin.describe_configs([resource])[resource].result()
        return {name: entry.value for name, entry in entries.items()}


@pytest.mark.slow
def test_a_partial_cluster_blocks_and_strict_broker_defaults_are_kept(db, item_table):
    """The checks share one test because the cluster is slow to start."""
    with PartialKafka() as kafka:
        kafka.grant_topic_access()
        with Pipeline(db, kafka.address, f"{db.name}_early") as pipeline:
            pipeline.write_config("topics.replication_factor = 2")
            pipeline.start_process()
            stderr = pipeline.run_command("wait", "--timeout", "30", exit_code=1).stderr
            assert_error(stderr, "kafka_config_unsupported", "transaction.state.log.replication.factor is 3")
            assert "transaction.state.log.min.isr" in stderr
            kafka.start_brokers(kafka.brokers[2:])
            pipeline.wait_for_state("streaming")

        with Pipeline(db, kafka.address) as pipeline:
            pipeline.flags["--brokers"] = kafka.login_address
            properties = "".join(f'"{name}" = "{value}"\n' for name, value in SASL_PROPERTIES.items())
            pipeline.write_config(f"topics.replication_factor = 3\n[kafka.properties]\n{properties}")
            pipeline.start_process()
            pipeline.wait_until_caught_up()
            for suffix in ("control", "state", "public.item"):
                config = kafka.get_topic_config(f"{pipeline.name}.{suffix}")
                assert config["min.insync.replicas"] == "3"
            assert config["max.message.bytes"] == BROKER_SETTINGS["message.max.bytes"]
            assert config["min.compaction.lag.ms"] == BROKER_SETTINGS["log.cleaner.min.compaction.lag.ms"]

            # With two replicas in sync, no topic accepts writes, including the state topic.
            kafka.brokers[2].process.stop_process()
            db.execute_sql("DELETE FROM item")

            def get_retrying_error():
                # It exits with 1 while the state topic's leader is being replaced.
                with pipeline.spawn_command("status", "--json", stdout=subprocess.PIPE) as status:
                    return json.loads(status.communicate()[0])["retrying"]

            assert "Kafka" in wait_until(get_retrying_error, "`status` to show the cause", 40)["cause"]
            assert not pipeline.find_log_events("table_stale")
