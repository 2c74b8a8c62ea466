"""Without a usable registry, `teardown --topics` identifies the pipeline's records by their metadata fields."""

import pytest

from harness.foreign import list_topics, produce_records
from harness.process import wait_until

CONFLUENT_HEADER = b"\0\0\0\0\1"


@pytest.mark.parametrize(("message_format", "is_registry_down"), [("envelope", True), ("flat", False)])
def test_a_recorded_topic_with_another_programs_avro_is_kept(db, pipeline, registry, message_format, is_registry_down):
    db.execute_sql("""
        CREATE TABLE own (id int PRIMARY KEY); CREATE TABLE shared (id int PRIMARY KEY); INSERT INTO own VALUES (1);
        CREATE PUBLICATION pub FOR TABLE own, shared
    """)
    pipeline.write_config(f'[messages]\nformat = "{message_format}"')
    pipeline.run_command("run", "--until-caught-up")
    produce_records(pipeline, "public.shared", (CONFLUENT_HEADER + b"\2", CONFLUENT_HEADER + b"\2\x0aalice"))
    if is_registry_down:
        registry.is_down = True
    else:
        registry.schemas.clear()

    stderr = pipeline.run_command("teardown", "--yes", "--topics").stderr
    wait_until(lambda: list_topics(pipeline) <= {"public.shared"}, "the deletion of the pipeline's own topics", 30)
    assert list_topics(pipeline) == {"public.shared"}
    assert "topic_foreign" in stderr
