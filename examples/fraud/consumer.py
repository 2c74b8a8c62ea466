"""Scores insurance claims as they are committed, and writes each alert exactly once. Run one for each partition.

    pip install 'confluent-kafka[avro,schemaregistry]'
    python consumer.py --brokers kafka:9092 --registry http://pgsluice:8432 --pipeline NAME --alerts TOPIC --partition 0

It keeps nothing on disk. Alerts and progress commit in one Kafka transaction. A restart rereads the policies, and the
claims that are in the velocity window or were not joined yet.
"""

import argparse
import json
import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer

LARGE_AMOUNT = Decimal(50_000)
WINDOW = timedelta(minutes=10)
CLAIMS_IN_WINDOW = 3
ALARM_SECONDS = 10
COMMIT_TIMEOUT_SECONDS = 30
# A watermark lists every partition's offset once a minute.
WATERMARK_HISTORY_SECONDS = 120

type Violation = tuple[str, Claim]


@dataclass(frozen=True)
class Claim:
    id: int
    policy_id: int
    amount: Decimal
    filed_at: datetime
    offset: int
    position: int
    commit_time: float
    """When PostgreSQL committed it, in seconds since 1970."""


class ClaimRules:
    """The rules that need only claims, in the order in which they were filed."""

    def __init__(self) -> None:
        self.window: deque[Claim] = deque()
        self.claim_counts: Counter[int] = Counter()

    def find_violations(self, claim: Claim) -> Iterator[Violation]:
        while self.window and self.window[0].filed_at <= claim.filed_at - WINDOW:
            policy_id = self.window.popleft().policy_id
            self.claim_counts[policy_id] -= 1
            if not self.claim_counts[policy_id]:
                del self.claim_counts[policy_id]
        self.window.append(claim)
        self.claim_counts[claim.policy_id] += 1
        if self.claim_counts[claim.policy_id] >= CLAIMS_IN_WINDOW:
            yield "velocity", claim
        if claim.amount >= LARGE_AMOUNT:
            yield "amount", claim


class PolicyJoin:
    """Joins each claim to its policy as that was when the claim was committed.

    Kafka keeps no order between the two topics, so events wait for a watermark, and are then ordered by position.
    """

    def __init__(self) -> None:
        self.pending_claims: deque[Claim] = deque()
        self.pending_policies: deque[tuple[int, int, bool]] = deque()
        """Each change's position and policy id, and whether the policy is then inactive."""
        self.inactive_policies: set[int] = set()

    def add_policy_event(self, event: Any) -> None:
        row = event["after"] or event["before"]
        self.pending_policies.append(
            (event["source"]["position"], row["id"], not (event["after"] and row["is_active"]))
        )

    def find_violations(self, position: int) -> Iterator[Violation]:
        """Every event of both topics up to `position` must have been added."""
        while self.pending_claims and self.pending_claims[0].position <= position:
            claim = self.pending_claims.popleft()
            self.apply_policy_events(claim.position)
            if claim.policy_id in self.inactive_policies:
                yield "inactive_policy", claim
        self.apply_policy_events(position)

    def apply_policy_events(self, position: int) -> None:
        while self.pending_policies and self.pending_policies[0][0] <= position:
            _, policy_id, is_inactive = self.pending_policies.popleft()
            if is_inactive:
                self.inactive_policies.add(policy_id)
            else:
                self.inactive_policies.discard(policy_id)


class WatermarkTracker:
    """Finds the position up to which one partition of each of `topics` has been read, and the watermarks' age."""

    def __init__(self, topics: set[str], partition: int) -> None:
        self.topics, self.partition = topics, partition
        self.offsets: dict[str, int] = {}
        self.pending: deque[tuple[int, dict[str, int]]] = deque()
        self.position, self.commit_time = -1, time.time()

    def add_watermark(self, part: Any) -> None:
        if part["position"] < (self.pending[-1][0] if self.pending else self.position):
            return  # A former leader delivered it late.
        for entry in part["offsets"]:
            if entry["topic"] in self.topics and entry["partition"] == self.partition:
                self.offsets = {**self.offsets, entry["topic"]: entry["offset"]}
        if part["part_index"] == part["part_count"] - 1 and self.offsets.keys() == self.topics:
            self.pending.append((part["position"], self.offsets))
        self.commit_time = max(self.commit_time, part["commit_time_us"] / 1e6)

    def advance_position(self, next_offsets: dict[str, int]) -> int:
        while self.pending and all(next_offsets[topic] >= offset for topic, offset in self.pending[0][1].items()):
            self.position, _ = self.pending.popleft()
        return self.position

    def has_stopped(self) -> bool:
        """A watermark's commit time advances on an idle database too, so an old one means a stalled pipeline."""
        return time.time() - self.commit_time > ALARM_SECONDS


def parse_new_claim(event: Any, offset: int) -> Claim | None:
    """Returns None unless `event` is an insert by the application. A load or a repair sends old claims again."""
    row, source = event["after"], event["source"]
    if source["cause"] != "change" or event["op"] != "c":
        return None
    amount = Decimal("Infinity") if row["amount"] is None else row["amount"]  # NaN is null, with its text in `unfit`.
    return Claim(
        row["id"], row["policy_id"], amount, row["filed_at"], offset, source["position"], source["ts_us"] / 1e6
    )


class ClaimScorer:
    """Any error ends the process. The next start resumes from the last commit."""

    def __init__(self, brokers: str, registry: str, pipeline: str, alerts: str, partition: int) -> None:
        self.claims, self.policies = f"{pipeline}.public.claims", f"{pipeline}.public.policies"
        self.alerts, self.partition = alerts, partition
        self.decode = AvroDeserializer(SchemaRegistryClient({"url": registry}))
        self.rules, self.join = ClaimRules(), PolicyJoin()
        self.watermarks = WatermarkTracker({self.claims, self.policies}, partition)
        self.is_alarm_raised = False

        settings = {"bootstrap.servers": brokers, "log_level": 3}
        self.producer = Producer({**settings, "transactional.id": f"{alerts}.{partition}", "linger.ms": 0})
        # This fences any earlier instance and ends its transaction, so it must precede the read of the progress.
        self.producer.init_transactions()
        read_settings = {"isolation.level": "read_committed", "enable.auto.commit": False, "enable.partition.eof": True}
        self.consumer = Consumer({**settings, **read_settings, "group.id": alerts})
        [progress] = self.consumer.committed([TopicPartition(self.claims, partition)])
        self.scored_offset, self.joined_position = json.loads(progress.metadata or "[0, -1]")
        self.next_offsets = {self.claims: max(progress.offset, 0), self.policies: 0}
        start_time_ms = int(time.time() - WATERMARK_HISTORY_SECONDS) * 1000
        self.consumer.assign(
            [
                TopicPartition(self.claims, partition, progress.offset if progress.metadata else OFFSET_BEGINNING),
                TopicPartition(self.policies, partition, OFFSET_BEGINNING),
                *self.consumer.offsets_for_times([TopicPartition(f"{pipeline}.watermarks", 0, start_time_ms)]),
            ]
        )

    def score_claims(self) -> None:
        while True:
            first = self.consumer.poll(1)
            batch = [first, *self.consumer.consume(1000, timeout=0)] if first is not None else []
            violations = [violation for message in batch for violation in self.handle_message(message)]
            position = self.watermarks.advance_position(self.next_offsets)
            violations += [
                each for each in self.join.find_violations(position) if each[1].position > self.joined_position
            ]
            self.joined_position = max(self.joined_position, position)
            if violations or self.next_offsets[self.claims] > self.scored_offset:
                self.commit_alerts(violations)
            if self.watermarks.has_stopped() != self.is_alarm_raised:
                self.toggle_alarm()

    def handle_message(self, message: Message) -> list[Violation]:
        topic, offset, error = message.topic() or "", message.offset() or 0, message.error()
        if error and error.code() != KafkaError._PARTITION_EOF:
            raise KafkaException(error)
        self.next_offsets[topic] = offset if error else offset + 1
        if error or not (event := self.decode(message.value())):
            return []
        if topic == self.policies:
            self.join.add_policy_event(event)
        elif topic != self.claims:
            self.watermarks.add_watermark(event)
        elif claim := parse_new_claim(event, offset):
            self.join.pending_claims.append(claim)
            return [violation for violation in self.rules.find_violations(claim) if offset >= self.scored_offset]
        return []

    def commit_alerts(self, violations: list[Violation]) -> None:
        next_offset = self.next_offsets[self.claims]
        self.scored_offset = max(self.scored_offset, next_offset)
        restart_offset = min(
            (claims[0].offset for claims in (self.rules.window, self.join.pending_claims) if claims),
            default=next_offset,
        )
        metadata = json.dumps([self.scored_offset, self.joined_position])
        self.producer.begin_transaction()
        for rule, claim in violations:
            alert = {"rule": rule, "claim_id": claim.id, "policy_id": claim.policy_id}
            self.producer.produce(self.alerts, json.dumps(alert))
        self.producer.send_offsets_to_transaction(
            [TopicPartition(self.claims, self.partition, restart_offset, metadata)],
            self.consumer.consumer_group_metadata(),
            COMMIT_TIMEOUT_SECONDS,
        )
        self.producer.commit_transaction(COMMIT_TIMEOUT_SECONDS)
        for rule, claim in violations:
            delay = (time.time() - claim.commit_time) * 1000
            print(f"{rule}: claim {claim.id} on policy {claim.policy_id}, {delay:.0f} ms after its commit", flush=True)

    def toggle_alarm(self) -> None:
        """It is not written to Kafka, which may be the cause."""
        self.is_alarm_raised = not self.is_alarm_raised
        alarm = f"ALARM: the last watermark is over {ALARM_SECONDS} s old, so claims are not being scored"
        print(alarm if self.is_alarm_raised else "Watermarks have resumed", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Scores insurance claims as they are committed.")
    for flag in ("--brokers", "--registry", "--pipeline", "--alerts"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--partition", type=int, required=True)
    ClaimScorer(**vars(parser.parse_args())).score_claims()
