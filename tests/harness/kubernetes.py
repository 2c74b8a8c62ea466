"""A Kubernetes control plane without nodes. Objects are admitted and Pods are created, but no Pod runs."""

import json
import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from . import install
from .process import Process, reserve_port, wait_until

NAMESPACE = "data"
ROLLOUT_COUNTS = ("replicas", "updatedReplicas", "availableReplicas")


class Kubernetes:
    """Runs inside a `with` block. Clients use a namespace with the Pod Security level `restricted`."""

    def __enter__(self) -> Self:
        with ExitStack() as self._stack:
            self.work_directory = Path(tempfile.mkdtemp(prefix="pgsluice-kubernetes-"))
            self._stack.callback(shutil.rmtree, self.work_directory)
            self._start_api_server()
            controllers = "--controllers=deployment,replicaset,serviceaccount,garbagecollector"
            self._spawn_server(
                "kube-controller-manager", "--kubeconfig=config", "--secure-port=0", "--leader-elect=false", controllers
            )
            self.run_kubectl("create", "namespace", NAMESPACE)
            levels = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
            self.run_kubectl("label", "namespace", NAMESPACE, *levels)
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def run_helm(self, *arguments: str | Path) -> str:
        return self._run_client("helm", *arguments).stdout

    def run_kubectl(self, *arguments: str, stdin: str | None = None) -> str:
        return self._run_client("kubectl", "--warnings-as-errors", *arguments, stdin=stdin).stdout

    def list_objects(self, kinds: str) -> list[Any]:
        return list(json.loads(self.run_kubectl("get", kinds, "--output=json"))["items"])

    def complete_rollout(self) -> list[Any]:
        """Marks each Pod ready, as a kubelet would, until every Deployment has rolled out. Returns the Pods."""
        ready = {"type": "Ready", "status": "True", "lastTransitionTime": "2000-01-01T00:00:00Z"}
        patch = json.dumps({"status": {"phase": "Running", "conditions": [ready]}})

        def advance_rollout() -> list[Any] | None:
            is_complete = all(
                item["status"].get("observedGeneration") == item["metadata"]["generation"]
                and {item["status"].get(count) for count in ROLLOUT_COUNTS} == {item["spec"]["replicas"]}
                for item in self.list_objects("deployments")
            )
            pods = self.list_objects("pods")
            for name in (pod["metadata"]["name"] for pod in pods if pod["status"]["phase"] == "Pending"):
                self._run_client("kubectl", "patch", "pod", name, "--subresource=status", "--patch", patch, check=False)
            return pods if is_complete else None

        return wait_until(advance_rollout, "the rollout")

    def _run_client(
        self, program: str, *arguments: str | Path, stdin: str | None = None, check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.work_directory),
            "KUBECONFIG": str(self.work_directory / "config"),
        }
        command = [install.install_kubernetes_tool(program), *arguments]
        result = subprocess.run(command, input=stdin, env=env, capture_output=True, text=True, timeout=120)
        assert not (check and result.returncode), f"{program} {arguments[:2]} failed:\n{result.stdout}{result.stderr}"
        return result

    def _spawn_server(self, program: str, *arguments: str) -> Process:
        process = Process(
            [install.install_kubernetes_tool(program), *arguments],
            self.work_directory / f"{program}.log",
            cwd=self.work_directory,
        )
        self._stack.callback(process.kill_process)
        return process

    def _start_api_server(self) -> None:
        etcd, peer = (f"http://127.0.0.1:{reserve_port()}" for _ in range(2))
        self._spawn_server(
            "etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            "--unsafe-no-fsync",
        )
        port, token = reserve_port(), secrets.token_hex()
        (self.work_directory / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", self.work_directory / "key"], check=True, capture_output=True)
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "certificates/apiserver.crt"}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": NAMESPACE}}],
            "current-context": "test",
        }
        (self.work_directory / "config").write_text(json.dumps(config))
        server = self._spawn_server(
            "kube-apiserver",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={port}",
            f"--etcd-servers={etcd}",
            "--endpoint-reconciler-type=none",
            "--authorization-mode=RBAC",
            "--cert-dir=certificates",
            "--token-auth-file=tokens",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--service-account-key-file=key",
            "--service-account-signing-key-file=key",
            "--service-account-issuer=test",
        )
        ready = ("kubectl", "get", "--raw=/readyz")
        server.wait_until(
            lambda: self._run_client(*ready, check=False).returncode == 0, "the API server to start", poll_interval=0.5
        )
