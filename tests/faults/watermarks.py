"""Checks each watermark against the topics and the total of the transfers. It relies only on docs/watermarks.md."""

from collections.abc import Iterable, Iterator

from harness.pipeline import Pipeline
from harness.transfers import TOTAL, TRANSFER_TABLES
from harness.watermarks import (
    compute_transfer_totals,
    list_offset_errors,
    read_positioned_records,
    read_watermarks,
    wait_for_watermark,
)


def check_watermarks(pipeline: Pipeline, tables: Iterable[str]) -> tuple[int, list[str]]:
    """Returns the number of watermarks that are complete for the transfers, and a description of each error."""
    transfer_topics = [f"{pipeline.name}.public.{table}" for table in TRANSFER_TABLES]
    wait_for_watermark(pipeline, lambda watermark: watermark.is_complete(transfer_topics))
    watermarks = read_watermarks(pipeline)
    totals = compute_transfer_totals(pipeline, watermarks)

    def generate_errors() -> Iterator[str]:
        for watermark, total in totals:
            if total != TOTAL:
                yield f"the total at position {watermark.position} is {total}, expected {TOTAL}"
        for table in (*tables, *TRANSFER_TABLES):
            yield from list_offset_errors(watermarks, read_positioned_records(pipeline, f"public.{table}"))

    return len(totals), list(generate_errors())
