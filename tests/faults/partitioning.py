"""Faults that move the rows of `payment`, which has `partition_by`, without a streamed change."""

import random
import time

from .cluster import FaultCluster
from .injectors import commit_sql, register_fault


@register_fault(2)
def inject_kill_while_rows_change_partitions(cluster: FaultCluster, rng: random.Random) -> None:
    """The kill falls into the deletes in the rows' former partitions, or into the comparison that follows them."""
    offset = rng.randint(1, 9)
    refill = f"TRUNCATE payment; INSERT INTO payment SELECT g, g + {offset} FROM generate_series(1, 100) g"
    rewrite = f"ALTER TABLE payment ALTER account_id TYPE int USING (account_id + {offset}) % 1000"
    commit_sql(cluster, rng.choice((refill, rewrite)))
    time.sleep(rng.uniform(0, 1.5))
    cluster.leader.kill_process()
    cluster.leader.start_process()
