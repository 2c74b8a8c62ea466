"""Reads and manages the topics of one pipeline, with Confluent's client and fastavro."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from confluent_kafka import Consumer, IsolationLevel, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

import replay

from .process import wait_until
from .stamps import remove_stale_messages

NO_LEADER_ERRORS = (
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.UNKNOWN_LEADER_EPOCH,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
)


@dataclass(frozen=True)
class Event:
    """A decoded record. Logical types are not converted, and a tombstone's `value` is None."""

    key: Any
    value: Any


class Topics:
    """All topics whose names start with `prefix` and a dot."""

    def __init__(self, brokers: str, prefix: str) -> None:
        self.brokers, self.prefix = brokers, prefix
        self.isolation_level = "read_committed"
        self.omits_stale_records = False
        """If true, a read omits what a former leader has written after a later one."""
        # The client can outlive the brokers and would log connection errors. Failed requests still raise.
        self.admin = AdminClient({"bootstrap.servers": brokers, "log_level": 0})

    def list_partitions(self) -> list[TopicPartition]:
        """Returns the partitions of all topics but the state, control and watermark topics."""
        internal_topics = [f"{self.prefix}.{suffix}" for suffix in ("state", "control", "watermarks")]
        return [partition for partition in self._list_all_partitions() if partition.topic not in internal_topics]

    def sum_end_offsets(self, partitions: list[TopicPartition], committed: bool = False) -> int:
        """Returns the sum of the end offsets of `partitions`. Each commit marker occupies an offset too."""
        if not partitions:
            return 0
        level = IsolationLevel.READ_COMMITTED if committed else IsolationLevel.READ_UNCOMMITTED
        latest: dict[TopicPartition, OffsetSpec] = dict.fromkeys(partitions, OffsetSpec.latest())

        def list_end_offsets() -> list[int] | None:
            futures = self.admin.list_offsets(latest, isolation_level=level)
            try:
                return [future.result().offset for future in futures.values()]
            except KafkaException as error:
                # A new topic is listed shortly before its leader serves it.
                if error.args[0].code() in NO_LEADER_ERRORS:
                    return None
                raise

        return sum(wait_until(list_end_offsets, "the partitions' leaders"))

    def read_messages(self, topic_suffix: str | None = None, includes_stale: bool = False) -> Iterator[Any]:
        """Yields the records of `<prefix>.<topic_suffix>` or of all data topics, partition by partition."""
        settings = {
            "bootstrap.servers": self.brokers,
            "group.id": self.prefix,
            "isolation.level": self.isolation_level,
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "fetch.wait.max.ms": 10,
            "fetch.queue.backoff.ms": 10,
        }
        with closing(Consumer(settings)) as consumer:
            for partition in self._list_all_partitions() if topic_suffix else self.list_partitions():
                if topic_suffix is None or partition.topic == f"{self.prefix}.{topic_suffix}":
                    messages = replay.read_partition(consumer, partition.topic, partition.partition)
                    omits_stale = self.omits_stale_records and not includes_stale
                    yield from remove_stale_messages(messages) if omits_stale else messages

    def read_events(self, topic_suffix: str, registry_url: str) -> Iterator[Event]:
        decoder = replay.AvroDecoder(registry_url)
        for message in self.read_messages(topic_suffix):
            yield Event(*(framed and decoder.decode_message(framed)[0] for framed in (message.key(), message.value())))

    def create_topic(self, suffix: str) -> None:
        """Creates a single-partition topic for a consumer, which `delete_topics` also deletes."""
        for creation in self.admin.create_topics([NewTopic(f"{self.prefix}.{suffix}", 1)]).values():
            creation.result()

    def delete_topics(self) -> None:
        names = list(self._get_topic_metadata())
        for start in range(0, len(names), 1000):  # The controller rejects a larger request.
            for deletion in self.admin.delete_topics(names[start : start + 1000]).values():
                # A topic that `teardown` has deleted is still listed briefly.
                error = deletion.exception()
                if error and error.args[0].code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
                    raise error

    def _list_all_partitions(self) -> list[TopicPartition]:
        topics = self._get_topic_metadata().values()
        return [TopicPartition(metadata.topic, partition) for metadata in topics for partition in metadata.partitions]

    def _get_topic_metadata(self) -> dict[str, Any]:
        topics = self.admin.list_topics(timeout=30).topics
        return {name: metadata for name, metadata in topics.items() if name.startswith(f"{self.prefix}.")}
