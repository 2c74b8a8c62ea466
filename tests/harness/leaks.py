"""Asserts that `WITHHELD_MARKER` occurs in no topic, log, HTTP response or command output."""

import json

import replay

from .pipeline import Pipeline
from .records import HMAC_KEY, read_records

WITHHELD_MARKER = replay.WITHHELD_MARKER


def find_leaking_topics(pipeline: Pipeline) -> set[str]:
    """Returns the topics that have `WITHHELD_MARKER` in their name or in any record, committed or not."""
    return {
        message.topic().removeprefix(f"{pipeline.name}.")
        for message in read_records(pipeline, "read_uncommitted", include_internal=True)
        if WITHHELD_MARKER in repr((message.topic(), message.key(), message.value(), message.headers())).encode()
    }


def assert_no_leak(
    pipeline: Pipeline,
    commands: dict[str, str] | None = None,
    is_blocked: bool = False,
    exit_codes: dict[str, int] | None = None,
    has_subjects: bool = True,
) -> None:
    """Searches the topics, the log, every HTTP route and the output of `commands`.

    A failed request or command would pass trivially. So each key of `commands` must print its value and exit with 0
    or its entry in `exit_codes`. Each route must respond with 200, except `/readyz` if the pipeline `is_blocked`.
    """
    assert find_leaking_topics(pipeline) == set()
    outputs = _fetch_pages(pipeline, is_blocked, has_subjects)
    for command, expected_text in (commands or {}).items():
        result = pipeline.run_command(*command.split(), exit_code=(exit_codes or {}).get(command, 0))
        assert expected_text in result.stdout, f"`{command}` did not print {expected_text!r}:\n{result.stdout}"
        outputs[command] = result.stdout + result.stderr
    outputs["the log"] = pipeline.read_log()
    assert outputs["the log"], "the log is empty"
    for secret in (WITHHELD_MARKER, HMAC_KEY.encode()):
        # As text, as bytea, and in Rust's debug format for bytes.
        for encoded in (secret.decode(), secret.hex(), ", ".join(map(str, secret))):
            for source, output in outputs.items():
                leaks = [line for line in output.splitlines() if encoded in line]
                assert not leaks, f"{source} contains {leaks[:3]}"


def _fetch_pages(pipeline: Pipeline, is_blocked: bool, has_subjects: bool) -> dict[str, str]:
    """Returns the body of every route, and of every schema version of the pipeline."""
    bodies = {}

    def fetch_body(path: str, expected_text: str, expected_status: int = 200) -> str:
        status, bodies[path] = pipeline.fetch_page(path)
        assert status == expected_status, f"{path} responded with {status}, expected {expected_status}"
        assert expected_text in bodies[path], f"{path} does not contain {expected_text!r}"
        return bodies[path]

    state = "blocked" if is_blocked else "streaming"
    pipeline.wait_for_state(state)
    fetch_body("/readyz", state, 503 if is_blocked else 200)
    fetch_body("/livez", "ok")
    fetch_body("/status", pipeline.name)
    fetch_body("/metrics", "pgsluice_state")
    fetch_body("/", "<html")
    subjects = json.loads(pipeline.fetch_page("/subjects")[1])
    own_subjects = [subject for subject in subjects if subject.startswith(pipeline.name)]
    assert bool(own_subjects) == has_subjects, f"the registry has the subjects {own_subjects} of {pipeline.name}"
    for subject in own_subjects:
        for version in json.loads(fetch_body(f"/subjects/{subject}/versions", "1")):
            fetch_body(f"/subjects/{subject}/versions/{version}", "record")
    return bodies
