"""Runs a pgsluice command on a pseudo-terminal."""

import contextlib
import os
import pty
import termios

from .errors import assert_no_panic
from .pipeline import Pipeline


def run_on_terminal(pipeline: Pipeline, name: str, *arguments: str, input_text: str = "") -> tuple[int, str]:
    """Runs the command `name` with `input_text` as keyboard input. Returns its exit code and terminal output."""
    controller_fd, terminal_fd = pty.openpty()
    termios.tcsetwinsize(terminal_fd, (40, 120))
    pipeline.env["TERM"] = "xterm"
    process = pipeline.spawn_command(name, *arguments, stdin=terminal_fd, stdout=terminal_fd, stderr=terminal_fd)
    os.close(terminal_fd)
    output = b""
    try:
        os.write(controller_fd, input_text.encode())
        # Linux returns EIO once the child has closed the terminal.
        with contextlib.suppress(OSError):
            while chunk := os.read(controller_fd, 65536):
                output += chunk
        assert_no_panic(output.decode())
        return process.wait(60), output.decode()
    finally:
        process.kill()
        os.close(controller_fd)
