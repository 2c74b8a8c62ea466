"""A network link with a given round-trip time, between the servers and the network namespace of a system.

The servers still listen on loopback: the link carries loopback addresses, in TCP segments of 1,500 bytes. A proxy would
acknowledge immediately, and so hide the delay's effect on TCP windows. It requires root and `ip`.
"""

import ctypes
import fcntl
import multiprocessing
import os
import select
import struct
import subprocess
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

DEVICE, SERVER_ADDRESS, REMOTE_ADDRESS = "pgsluice0", "127.0.0.1", "127.77.0.2"
# From the kernel's headers. With offloading, one read takes up to 64 kB of segments, as a network card would.
CLONE_NEWNET, TUNSETIFF, TUNSETOFFLOAD = 0x40000000, 0x400454CA, 0x400454D0
IFF_TUN_NO_PI_VNET_HDR, TUN_F_CSUM_TSO4 = 0x5001, 0x03
OWN_NAMESPACE = "/proc/thread-self/ns/net"


class DelayLink:
    """Exists inside a `with` block."""

    def __init__(self, round_trip_ms: float) -> None:
        self.one_way_seconds = round_trip_ms / 2000

    def __enter__(self) -> Self:
        if os.geteuid():
            raise SystemExit("the jobs with a round trip create a network namespace: run them as root")
        self._local_namespace = os.open(OWN_NAMESPACE, os.O_RDONLY)
        _call_libc("unshare", CLONE_NEWNET)
        self._remote_namespace = os.open(OWN_NAMESPACE, os.O_RDONLY)
        remote_device = _open_device(
            f"address add {REMOTE_ADDRESS}/32 dev {DEVICE}", f"route add {SERVER_ADDRESS} dev {DEVICE}"
        )
        # Lets a system bind its HTTP port to 127.0.0.1 inside the namespace.
        Path("/proc/sys/net/ipv4/ip_nonlocal_bind").write_text("1")
        _call_libc("setns", self._local_namespace, CLONE_NEWNET)
        self._devices = (
            _open_device(f"route add table local unicast {REMOTE_ADDRESS} dev {DEVICE} src {SERVER_ADDRESS}"),
            remote_device,
        )
        self._relay = multiprocessing.get_context("fork").Process(target=self._relay_packets, daemon=True)
        self._relay.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._relay.kill()
        self._relay.join()
        for descriptor in (*self._devices, self._local_namespace, self._remote_namespace):
            os.close(descriptor)

    @contextmanager
    def enter_remote_namespace(self) -> Iterator[None]:
        """A process that is started inside this block runs in the remote namespace."""
        _call_libc("setns", self._remote_namespace, CLONE_NEWNET)
        try:
            yield
        finally:
            _call_libc("setns", self._local_namespace, CLONE_NEWNET)

    def _relay_packets(self) -> None:
        # Real-time priority keeps scheduling delays out of the simulated round-trip time.
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
        in_flight: deque[tuple[float, int, bytes]] = deque()
        while True:
            timeout = max(0, in_flight[0][0] - time.monotonic()) if in_flight else None
            for source in select.select(self._devices, [], [], timeout)[0]:
                due_time, destination = time.monotonic() + self.one_way_seconds, sum(self._devices) - source
                with suppress(BlockingIOError):
                    while True:
                        in_flight.append((due_time, destination, os.read(source, 70_000)))
            while in_flight and in_flight[0][0] <= time.monotonic():
                os.write(*in_flight.popleft()[1:])


def _open_device(*commands: str) -> int:
    """Returns the descriptor of a new TUN device. Closing it removes the device and its routes."""
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH", DEVICE.encode(), IFF_TUN_NO_PI_VNET_HDR))
    fcntl.ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM_TSO4)
    for setting in ("route_localnet", "accept_local"):
        Path(f"/proc/sys/net/ipv4/conf/{DEVICE}/{setting}").write_text("1")
    script = "\n".join([f"link set {DEVICE} up txqueuelen 10000", *commands, ""])
    subprocess.run(["ip", "-batch", "-"], input=script, text=True, check=True)
    return device


def _call_libc(function: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function} failed")
