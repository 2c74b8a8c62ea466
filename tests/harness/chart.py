"""Renders the Helm chart, and runs its pods as local processes with only the files that the image has."""

import json
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from . import install
from .pipeline import BINARY
from .process import Process, reserve_port

CHART = install.ROOT / "deploy/chart"
DOCKERFILE = (install.ROOT / "deploy/Dockerfile").read_text()
IMAGE_LIBRARIES = re.compile(r"/\S+/(?:libc\.so\.6|libm\.so\.6|libgcc_s\.so\.1|ld-linux\S+)")

type Objects = dict[str, Any]
"""Kubernetes objects, keyed by `Kind/name`."""


def render_chart(values: Mapping[str, object]) -> Objects:
    """Renders the release `cdc` in the namespace `data`. Raises ValueError if the chart rejects `values`."""
    command: list[str | Path] = [
        install.install_kubernetes_tool("helm"),
        "template",
        "cdc",
        CHART,
        "--namespace=data",
        "--values=-",
    ]
    result = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    if result.returncode:
        raise ValueError(result.stderr)
    return {f"{item['kind']}/{item['metadata']['name']}": item for item in yaml.safe_load_all(result.stdout) if item}


def start_pod(
    root: Path, template: Any, objects: Objects, secrets: Mapping[str, Mapping[str, str]]
) -> tuple[Process, str]:
    """Starts the pod of `template` in a read-only chroot at `root`. Returns its process and its loopback address."""
    spec = template["spec"]
    (container,) = spec["containers"]
    (entrypoint,) = json.loads(re.findall(r"^ENTRYPOINT (.*)", DOCKERFILE, re.MULTILINE)[0])

    def create_container_path(path: str) -> Path:
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        return root / path[1:]

    shutil.copy(BINARY, create_container_path(entrypoint))
    libraries = {
        Path(path).name: path for path in IMAGE_LIBRARIES.findall(subprocess.check_output(["ldd", BINARY], text=True))
    }
    # The chroot has no ld.so.cache, so the loader searches only system directories. GCC may keep libgcc_s elsewhere.
    system_directory = Path(libraries["libc.so.6"]).parent
    for name, path in libraries.items():
        shutil.copy(path, create_container_path(path if name.startswith("ld-linux") else f"{system_directory}/{name}"))
    for mount in (mount for mount in container["volumeMounts"] if mount.get("readOnly")):
        (volume,) = (volume for volume in spec["volumes"] if volume["name"] == mount["name"])
        if "secret" in volume:
            files = secrets[volume["secret"]["secretName"]]
        else:
            files = objects[f"ConfigMap/{volume['configMap']['name']}"]["data"]
        for name, text in files.items():
            create_container_path(f"{mount['mountPath']}/{name}").write_text(text)
    for mount in container["volumeMounts"]:
        create_container_path(mount["mountPath"]).mkdir(exist_ok=True)
    for path in (root, *root.rglob("*")):
        path.chmod(0o555)
    for mount in (mount for mount in container["volumeMounts"] if not mount.get("readOnly")):
        (root / mount["mountPath"][1:]).chmod(0o755)

    env = dict(re.findall(r"^ENV (\w+)=(.*)", DOCKERFILE, re.MULTILINE))
    env |= {variable["name"]: variable["value"] for variable in container["env"]}
    env["PGSLUICE_LISTEN"] = address = f"127.0.0.1:{reserve_port()}"
    user = spec["securityContext"]
    unshare_command = [
        "unshare",
        f"--map-user={user['runAsUser']}",
        f"--map-group={user['runAsGroup']}",
        f"--root={root}",
    ]
    return Process([*unshare_command, entrypoint, *container["args"]], root.with_suffix(".log"), env=env), address
