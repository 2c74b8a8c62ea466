"""A cluster of two PostgreSQL servers that Patroni manages, with etcd."""

import json
import shutil
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from . import install
from .json_client import send_request
from .postgres import SETTINGS, get_unprivileged_options
from .process import Process, reserve_port, wait_until

PACKAGES = ("patroni[etcd3]==4.1.5", "psycopg[binary]==3.3.11")
MEMBER_NAMES = ("one", "two")
LOOP_WAIT_SECONDS = 1


def _install_patroni(bin_directory: Path) -> Path:
    def install_packages(directory: Path) -> None:
        # A link to the interpreter can be in a directory that the server's user cannot read.
        install.run_command(Path(sys.executable).resolve(), "-m", "venv", directory)
        install.run_command(directory / "bin/pip", "install", "--quiet", *PACKAGES)

    # Beside PostgreSQL, where the server's user can read it.
    return install.install_once(bin_directory.parents[1] / "patroni-4.1.5", install_packages) / "bin/patroni"


class PatroniCluster:
    """Runs inside a `with` block. The member `one` starts as the primary."""

    def __init__(self, version: int) -> None:
        self.bin_directory = install.install_postgres(version)
        self.work_directory = Path(tempfile.mkdtemp(prefix="pgsluice-patroni-"))
        self.ports = {name: reserve_port() for name in MEMBER_NAMES}
        self._api_addresses = {name: f"127.0.0.1:{reserve_port()}" for name in MEMBER_NAMES}
        self._etcd_address = f"127.0.0.1:{reserve_port()}"
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as resources:
            resources.callback(shutil.rmtree, self.work_directory)
            resources.callback(self._start_etcd().kill_process)
            for name in MEMBER_NAMES:
                process = self._start_member(name)
                resources.callback(process.stop_process)
                process.wait_until(lambda: self.is_member_ready(name), f"{name} to start")  # noqa: B023
            self._resources = resources.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def get_server_url(self, *names: str) -> str:
        return "postgres://postgres@" + ",".join(f"127.0.0.1:{self.ports[name]}" for name in names)

    def is_member_ready(self, name: str) -> bool:
        """Whether `name` is the primary, or a standby that streams."""
        try:
            status = self._get_status(name)
        except OSError:
            return False
        is_in_role = status["role"] == "primary" or status.get("replication_state") == "streaming"
        return bool(status["state"] == "running" and is_in_role)

    def update_config(self, **settings: object) -> None:
        """Changes the dynamic configuration, as `patronictl edit-config` does."""
        send_request("PATCH", f"http://{self._api_addresses['one']}/config", settings)

    def reload_slots(self) -> None:
        """Patroni drops unknown slots when it lists them again, as after its restart or a pause."""
        for is_paused in (True, False):
            self.update_config(pause=is_paused)
            wait_until(lambda: self._get_status("one").get("pause", False) == is_paused, "the pause to change")  # noqa: B023
            time.sleep(2 * LOOP_WAIT_SECONDS)

    def switch_over(self, leader: str, candidate: str) -> None:
        url = f"http://{self._api_addresses[leader]}"

        def request_switchover() -> bool:
            # It is refused until the candidate has published its state.
            try:
                return "Successfully" in send_request(
                    "POST", f"{url}/switchover", {"leader": leader, "candidate": candidate}
                )
            except OSError:
                return False

        wait_until(request_switchover, "the switchover", poll_interval=LOOP_WAIT_SECONDS)

    def _get_status(self, name: str) -> Any:
        return send_request("GET", f"http://{self._api_addresses[name]}/patroni")

    def _start_etcd(self) -> Process:
        client_url, peer_url = f"http://{self._etcd_address}", f"http://127.0.0.1:{reserve_port()}"
        flags = {
            "data-dir": self.work_directory / "etcd",
            "listen-client-urls": client_url,
            "advertise-client-urls": client_url,
            "listen-peer-urls": peer_url,
            "initial-advertise-peer-urls": peer_url,
            "initial-cluster": f"default={peer_url}",
        }
        arguments = [f"--{name}={value}" for name, value in flags.items()]
        return Process([install.install_kubernetes_tool("etcd"), *arguments], self.work_directory / "etcd.log")

    def _start_member(self, name: str) -> Process:
        options = get_unprivileged_options()
        if options:
            shutil.chown(self.work_directory, options["user"], options["group"])
        config_path = self.work_directory / f"{name}.yaml"
        config_path.write_text(json.dumps(self._build_config(name)))
        command = [_install_patroni(self.bin_directory), config_path]
        return Process(command, self.work_directory / f"{name}.log", cwd=self.work_directory, **options)

    def _build_config(self, name: str) -> Mapping[str, Any]:
        address, api_address = f"127.0.0.1:{self.ports[name]}", self._api_addresses[name]
        parameters = {setting: SETTINGS[setting] for setting in ("wal_level", "max_slot_wal_keep_size", "fsync")}
        return {
            "scope": "test",
            "name": name,
            "restapi": {"listen": api_address, "connect_address": api_address},
            "etcd3": {"hosts": [self._etcd_address]},
            "watchdog": {"mode": "off"},
            "bootstrap": {
                "dcs": {"loop_wait": LOOP_WAIT_SECONDS, "postgresql": {"parameters": parameters}},
                "initdb": [{"encoding": "UTF8"}, "no-locale", "no-sync"],
            },
            "postgresql": {
                "listen": address,
                "connect_address": address,
                "data_dir": str(self.work_directory / name),
                "bin_dir": str(self.bin_directory),
                "pgpass": str(self.work_directory / f"{name}.pgpass"),
                "parameters": {"unix_socket_directories": ""},
                "basebackup": [{"checkpoint": "fast"}],
                "pg_hba": [f"host {database} all 127.0.0.1/32 trust" for database in ("all", "replication")],
                "authentication": {"superuser": {"username": "postgres"}, "replication": {"username": "postgres"}},
            },
        }
