"""A real Apicurio Registry on loopback, which stores its schemas in memory."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import install
from .json_client import send_request
from .process import Process, reserve_port


@contextmanager
def start_apicurio() -> Iterator[str]:
    """Yields the server's URL. Every artifact has the compatibility rule BACKWARD."""
    port = reserve_port()
    settings = {
        "quarkus.http.host": "127.0.0.1",
        "quarkus.http.port": port,
        "quarkus.management.host": "127.0.0.1",
        "quarkus.management.port": reserve_port(),
        "quarkus.otel.sdk.disabled": "true",
    }
    options = [f"-D{name}={value}" for name, value in settings.items()]
    url = f"http://127.0.0.1:{port}"

    def set_compatibility_rule() -> bool:
        try:
            rule = {"ruleType": "COMPATIBILITY", "config": "BACKWARD"}
            send_request("POST", f"{url}/apis/registry/v3/admin/rules", rule)
        except OSError:
            return False
        return True

    with tempfile.TemporaryDirectory(prefix="pgsluice-apicurio-") as directory:
        command = ["java", *install.QUICK_JVM, *options, "-jar", install.install_apicurio()]
        process = Process(command, Path(directory, "log"), cwd=directory)
        try:
            process.wait_until(set_compatibility_rule, "Apicurio to start")
            yield url
        finally:
            process.kill_process()
