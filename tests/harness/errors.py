"""Reads error codes from a command's output, and events from the text log."""

import re

ERROR_CODE = re.compile(r"\berror\[(\w+)\]: ")
LOG_FIELD = re.compile(r'\b(\w+)=("(?:[^"\\]|\\.)*"|\S*)')
PANIC = re.compile(r"^thread '.*panicked at .*\n?.*", re.MULTILINE)

type LogEvent = dict[str, str]
"""The fields of one log line."""


def assert_error(output: str, code: str, *identifiers: str) -> None:
    """Asserts that `output` has an error with `code` whose cause and mend contain all `identifiers`."""
    _, *parts = ERROR_CODE.split(output)
    messages = [message for found, message in zip(parts[::2], parts[1::2], strict=True) if found == code]
    assert any(all(identifier in message for identifier in identifiers) for message in messages), (
        f"expected error[{code}] with {identifiers}, in:\n{output}"
    )


def assert_no_panic(output: str) -> None:
    panic = PANIC.search(output)
    assert not panic, f"pgsluice panicked:\n{panic[0]}"


def parse_log_events(log: str) -> list[LogEvent]:
    return [
        {name: _unquote_value(value) for name, value in LOG_FIELD.findall(line)}
        for line in log.splitlines()
        if " event=" in line
    ]


def _unquote_value(value: str) -> str:
    return re.sub(r'\\(["\\])', r"\1", value[1:-1]) if value.startswith('"') else value
