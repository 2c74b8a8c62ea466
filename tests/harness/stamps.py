"""Reads the header `pgsluice.stamp` of idempotent mode. It relies only on docs/delivery.md."""

import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

UNSTREAMED_KIND = 3


class Stamp(NamedTuple):
    commit_lsn: int
    change_lsn: int
    row_index: int
    kind: int
    flags: int
    epoch: int
    position: int
    pipeline_hash: int

    def get_ordinal(self) -> tuple[int, int, int, int]:
        return self.commit_lsn, self.change_lsn, self.row_index, self.kind


def parse_stamp(message: Any) -> Stamp | None:
    value = dict(message.headers() or []).get("pgsluice.stamp")
    return Stamp(*struct.unpack(">QQIBBqqI", value)) if value else None


def remove_stale_messages(messages: Iterable[Any]) -> Iterator[Any]:
    """Omits each record of a former leader that follows a later leader's. `messages` are those of one partition."""
    max_epoch = 0
    for message in messages:
        stamp = parse_stamp(message)
        max_epoch = max(max_epoch, stamp.epoch if stamp else 0)
        if not stamp or stamp.epoch == max_epoch:
            yield message
