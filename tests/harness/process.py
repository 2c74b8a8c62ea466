"""Child processes, port reservation and polling."""

import errno
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

# Below the ephemeral range, in which another socket could take a port before a slow server binds it.
PORT_RANGE = range(15000, 30000)
_port_locks: list[socket.socket] = []


def reserve_port() -> int:
    """Returns a free port. No other harness process gets it until this one exits, so a server can restart on it."""
    while True:
        port, lock_socket = secrets.choice(PORT_RANGE), socket.socket(socket.AF_UNIX)
        try:
            lock_socket.bind(f"\0pgsluice-port-{port}")
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError as error:
            lock_socket.close()
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            _port_locks.append(lock_socket)
            return port


def wait_until[T](
    condition: Callable[[], T | None], description: str, timeout: float = 120, poll_interval: float = 0.05
) -> T:
    """Polls `condition` and returns its first truthy result. Raises TimeoutError after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {description}")
        time.sleep(poll_interval)
    return result


def read_memory_figure(pid: int, name: str) -> int:
    """Returns the figure `name` of `/proc/<pid>/status`, in bytes."""
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{name}:")[1].split()[0]) * 1024


def get_peak_memory(pid: int) -> int:
    """Returns the peak resident size of the process `pid`, in bytes."""
    return read_memory_figure(pid, "VmHWM")


class Process:
    """A child process in its own session, with its stdout and stderr appended to `log_path`."""

    def __init__(self, command: Sequence[str | Path], log_path: Path, **options: Any) -> None:
        self.log_path = log_path
        with log_path.open("ab") as output:
            self._child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True, **options
            )
        self.pid = self._child.pid

    def is_running(self) -> bool:
        return self._child.poll() is None

    def get_log_tail(self) -> str:
        return self.log_path.read_text(errors="replace")[-3000:]

    def wait_until[T](
        self, condition: Callable[[], T | None], description: str, timeout: float = 120, poll_interval: float = 0.05
    ) -> T:
        """Like the function `wait_until`, but fails as soon as the process exits. Errors include the log's tail."""

        def check_while_running() -> T | None:
            has_exited = not self.is_running()
            result = condition()
            if has_exited and not result:
                raise RuntimeError(
                    f"exit code {self.wait_for_exit()} before {description}; the log ends:\n{self.get_log_tail()}"
                )
            return result

        try:
            return wait_until(check_while_running, description, timeout, poll_interval)
        except TimeoutError as error:
            raise TimeoutError(f"{error}; the log ends:\n{self.get_log_tail()}") from None

    def send_signal(self, signal_number: signal.Signals) -> None:
        self._child.send_signal(signal_number)

    def wait_for_exit(self, timeout: float = 120) -> int:
        """Returns the exit code."""
        return self._child.wait(timeout)

    def stop_process(self, signal_number: signal.Signals = signal.SIGTERM) -> int:
        self.send_signal(signal_number)
        return self.wait_for_exit()

    def kill_process(self) -> None:
        self.stop_process(signal.SIGKILL)

    def get_cpu_seconds(self) -> float:
        """Returns the user and system time of all threads."""
        return time.clock_gettime(~self.pid << 3 | 2)  # the id that clock_getcpuclockid(3) gives on Linux

    def get_peak_memory(self) -> int:
        return get_peak_memory(self.pid)
