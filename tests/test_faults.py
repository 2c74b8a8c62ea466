"""Short runs of the fault suite, and a check that the checker detects each kind of anomaly."""

import pytest

from faults.checker import CheckResult, check_changes, read_events, read_journal
from faults.injectors import FAULTS, list_faults
from faults.suite import check_results, inject_faults, start_cluster
from harness.proxy import END_TXN

FAULT_NAMES = (
    "kill-before-commit",
    "kill-after-commit",
    "kill-before-feedback",
    "commit-reply-lost",
    "commit-delayed-into-the-next-transaction",
    "foreign-transaction-on-the-state-topic",
    "leader-paused-with-a-standby",
    "postgres-crash",
    "truncate",
    "kill-while-rows-change-partitions",
    "kill-during-a-keyless-load",
    "deferred-changes-exceed-memory",
    "kill-during-a-repair",
    "partitions-changed-during-a-repair",
    "compaction-during-repairs",
    "registry-down",
    "registry-refuses-a-schema",
    "slot-advanced",
    "partitions-added",
    "state-topic-deleted",
    "coordinator-killed",
)


def replace_commit_with_abort(_proxy, _link, request):
    """Turns EndTxn into an abort. The response is identical, so pgsluice confirms WAL that Kafka has discarded."""
    version = int.from_bytes(request[6:8])
    committed_index = len(request) - (2 if version >= 3 else 1)
    assert request[committed_index] == 1
    return request[:committed_index] + b"\0" + request[committed_index + 1 :]


@pytest.mark.slow
def test_kills_around_a_commit_cause_no_anomaly(seed):
    with start_cluster(seed) as cluster:
        assert len(list(inject_faults(cluster, seed, [FAULTS[name] for name in FAULT_NAMES[:4]]))) == 4
        result = check_results(cluster)
        assert result.change_count > 0
        assert not result.anomalies, result.examples


@pytest.mark.slow
def test_faults_of_idempotent_mode_cause_no_anomaly(seed):
    faults = [fault for fault in list_faults("idempotent") if fault.delivery]
    with start_cluster(seed, "idempotent") as cluster:
        assert len(list(inject_faults(cluster, seed, faults))) == len(faults)
        result = check_results(cluster)
        assert result.stale_record_count > 0
        assert not result.anomalies, result.examples


@pytest.mark.slow
def test_faults_cause_no_anomaly_and_injected_anomalies_are_detected(seed):
    with start_cluster(seed) as cluster:
        assert len(list(inject_faults(cluster, seed, [FAULTS[name] for name in FAULT_NAMES]))) == len(FAULT_NAMES)
        result = check_results(cluster)
        assert result.change_count > 1000
        assert not result.anomalies, result.examples

        # The reload repairs the final state, so only the comparison of changes can detect the loss.
        for _ in range(5):
            cluster.intercept_request(END_TXN, replace_commit_with_abort)
        cluster.leader.run_command("resync", "--all")
        result = check_results(cluster)
        assert result.anomalies.keys() - {"wrong watermark"} == {"lost"}, result.examples

        with cluster.workload.pause_writes():
            cluster.leader.wait_until_caught_up()
            journal, events = list(read_journal(cluster.db, "visit")), read_events(cluster.leader, "visit")
    changes = [event for event in events if event.value["source"]["cause"] == "change"]
    for anomaly, tampered in {"duplicated": [*changes, changes[-1]], "reordered": changes[::-1]}.items():
        result = CheckResult()
        check_changes(result, "visit", journal, tampered)
        assert result.anomalies.keys() - {"lost"} == {anomaly}
