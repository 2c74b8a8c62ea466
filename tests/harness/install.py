"""Installs servers and tools into `.dev/` (or `PGSLUICE_DEV_DIR`) on first use.

`python -m harness.install` installs in advance what `./dev test` needs.
"""

import fcntl
import hashlib
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEV_DIR = Path(os.environ.get("PGSLUICE_DEV_DIR", ROOT / ".dev")).resolve()
AS_ROOT = os.geteuid() == 0

POSTGRES_VERSIONS = range(13, 19)
KAFKA_VERSION = "4.4.0"
KAFKA = (
    f"org.apache.kafka:kafka_2.13:{KAFKA_VERSION}",
    *(f"org.slf4j:slf4j-{part}:2.0.20" for part in ("api", "simple")),
)
CONNECT = (*KAFKA, *(f"org.apache.kafka:connect-{part}:{KAFKA_VERSION}" for part in ("runtime", "json")))
DEBEZIUM = (
    "io.debezium:debezium-connector-postgres:3.7.1.Final",
    "io.apicurio:apicurio-registry-utils-converter:2.6.13.Final",
)
FLINK = (
    "org.apache.flink:flink-clients:2.3.0",
    *(f"org.apache.flink:flink-table-{part}:2.3.0" for part in ("api-java-bridge", "planner-loader", "runtime")),
    *(f"org.apache.flink:flink-{part}:2.3.0" for part in ("connector-base", "avro", "json")),
    "org.apache.flink:flink-sql-connector-kafka:5.0.0-2.2",
)
APICURIO = "io.apicurio:apicurio-registry-app:3.3.3:tar.gz:all"
# With only the C1 compiler, the JVM starts sooner and uses less CPU.
QUICK_JVM = ("-Xmx768m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")
KUBERNETES = ("kubernetes-server=1.34", "kubernetes-client=1.34", "kubernetes-helm=4", "etcd", "docker-compose")


def install_postgres(version: int, extensions: tuple[str, ...] = ()) -> Path:
    """Returns the `bin` directory of the major version `version`. `extensions` are conda packages."""
    root_directory = DEV_DIR
    ancestors = (directory for directory in (DEV_DIR, *DEV_DIR.parents) if directory.exists())
    # As root, the server runs as `nobody`, who may be unable to traverse DEV_DIR. A conda prefix cannot be moved.
    if AS_ROOT and not all(directory.stat().st_mode & stat.S_IXOTH for directory in ancestors):
        root_directory = Path("/var/cache/pgsluice-dev")
        root_directory.mkdir(exist_ok=True)
        root_directory.chmod(0o755)
    prefix = root_directory / "-".join(["postgresql", str(version), *extensions])
    return _install_conda_packages(prefix, f"postgresql={version}", *extensions) / "bin"


def install_kubernetes_tool(program: str) -> Path:
    """Returns the path of `program`: `helm`, `kubectl`, `etcd`, `docker-compose` or a control plane server."""
    return _install_conda_packages(DEV_DIR / "kubernetes-1.34", *KUBERNETES) / "bin" / program


def install_cargo_deny() -> Path:
    return _install_conda_packages(DEV_DIR / "cargo-deny-0.19", "cargo-deny=0.19") / "bin/cargo-deny"


def install_debian_package(package: str) -> Path:
    """Returns a directory with the files of `package` and of its dependencies that are not installed."""

    def unpack_package(directory: Path) -> None:
        # With private lists and cache, apt needs no root privileges and changes no system file.
        with tempfile.TemporaryDirectory() as state_directory:
            Path(state_directory, "partial").mkdir()
            options = (
                f"Dir::State::Lists={state_directory}",
                f"Dir::Cache={state_directory}",
                f"Dir::Cache::Archives={state_directory}",
            )
            apt = ["apt-get", "--option=Debug::NoLocking=1", *(f"--option={option}" for option in options)]
            run_command(*apt, "update")
            run_command(*apt, "install", "--yes", "--reinstall", "--download-only", "--no-install-recommends", package)
            for archive in Path(state_directory).glob("*.deb"):
                run_command("dpkg-deb", "--extract", archive, directory)

    return install_once(DEV_DIR / package, unpack_package)


def install_jars(name: str, artifacts: tuple[str, ...]) -> str:
    """Returns a class path entry for the Maven `artifacts` (`group:name:version`) and their dependencies."""

    def fetch_jars(directory: Path) -> None:
        entry = "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"
        dependencies = "".join(entry.format(*artifact.split(":")) for artifact in artifacts)
        directory.mkdir()
        (directory / "pom.xml").write_text(
            f"<project><modelVersion>4.0.0</modelVersion><groupId>dev</groupId><artifactId>{name}</artifactId>"
            f"<version>0</version><dependencies>{dependencies}</dependencies></project>"
        )
        goal = ["dependency:copy-dependencies", "-DincludeScope=runtime", f"-DoutputDirectory={directory}"]
        _run_maven("--file", directory / "pom.xml", *goal)

    digest = hashlib.sha256(repr(artifacts).encode()).hexdigest()[:8]
    return f"{install_once(DEV_DIR / f'{name}-{digest}', fetch_jars)}/*"


def install_apicurio() -> Path:
    """Returns the server's executable jar."""

    def unpack_server(directory: Path) -> None:
        _run_maven("dependency:copy", f"-Dartifact={APICURIO}", f"-DoutputDirectory={directory}")
        (archive,) = directory.iterdir()
        run_command("tar", "--extract", "--file", archive, "--directory", directory)
        archive.unlink()

    return install_once(DEV_DIR / f"apicurio-{APICURIO.split(':')[2]}", unpack_server) / "quarkus-run.jar"


def install_service_policy() -> str:
    """Returns a class path entry for the broker plugin `ServicePolicy`."""
    return str(_compile_java("service_policy", install_jars("kafka", KAFKA)))


def install_token_validators() -> str:
    """Returns a class path entry for the broker plugins `ConfluentValidator` and `IamValidator`."""
    return str(_compile_java("token_validators", install_jars("kafka", KAFKA)))


def install_java_client() -> str:
    """Returns a class path for `DecodeRecords`."""
    jars = f"{install_jars('kafka', KAFKA)}:{install_jars('debezium', DEBEZIUM)}"
    return f"{_compile_java('clients/java', jars)}:{jars}"


def install_flink_runner() -> str:
    """Returns a class path for `RunSql`."""
    jars = install_jars("flink", FLINK)
    return f"{_compile_java('flink/java', jars)}:{jars}"


def install_javascript_client() -> Path:
    options = ("--ignore-scripts", "--no-audit", "--no-fund")
    directory = _build_sources(
        "clients/javascript", lambda path: run_command("npm", "install", *options, "--prefix", path)
    )
    return directory / "decode_records.js"


def install_go_client() -> Path:
    """The client needs cgo, because its deserializers import the package that wraps librdkafka."""
    # Without optimization and debug information, the build takes less time.
    options = ("-gcflags=all=-N -l -dwarf=false", "-ldflags=-w", "-buildvcs=false")
    return (
        _build_sources("clients/go", lambda path: run_command("go", "build", "-C", path, *options)) / "decode_records"
    )


def _compile_java(source_name: str, class_path: str) -> Path:
    command = ("javac", *(f"-J{option}" for option in QUICK_JVM), "-proc:none", "-cp", class_path)
    return _build_sources(source_name, lambda path: run_command(*command, *path.glob("*.java")))


def _build_sources(source_name: str, build: Callable[[Path], object]) -> Path:
    """Calls `build` on a copy of the directory `source_name` of this package, once for each version of its files."""
    sources = Path(__file__).parent / source_name
    paths = sorted(path for path in sources.rglob("*") if path.is_file())
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:8]
    name = f"{source_name.replace('/', '-')}-{digest}"
    return install_once(DEV_DIR / name, lambda directory: build(shutil.copytree(sources, directory)))


def _run_maven(*arguments: str | Path) -> None:
    run_command("mvn", "--batch-mode", "--quiet", f"-Dmaven.repo.local={DEV_DIR / 'maven'}", *arguments)


def _install_conda_packages(prefix: Path, *packages: str) -> Path:
    channel = ["--override-channels", "--channel", "conda-forge"]
    return install_once(
        prefix, lambda _: run_command("micromamba", "create", "--yes", "--prefix", prefix, *channel, *packages)
    )


def install_once(directory: Path, populate: Callable[[Path], object]) -> Path:
    """Calls `populate` on `directory` unless an earlier call completed. A file lock serializes concurrent calls."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    marker_path = directory / ".installed"
    with (directory.parent / f"{directory.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not marker_path.exists():
            print(f"Installing {directory}", file=sys.stderr, flush=True)
            shutil.rmtree(directory, ignore_errors=True)
            populate(directory)
            marker_path.touch()
    return directory


def run_command(*command: str | Path) -> str:
    """Runs `command` in the checkout's root directory, and returns its stdout."""
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, umask=0o022)
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{result.stdout[-3000:]}{result.stderr[-3000:]}")
    return result.stdout


def install_test_tools() -> None:
    for version in POSTGRES_VERSIONS:
        install_postgres(version)
    for name, artifacts in (("kafka", KAFKA), ("connect", CONNECT), ("debezium", DEBEZIUM)):
        install_jars(name, artifacts)
    for install_tool in (
        install_apicurio,
        install_service_policy,
        install_token_validators,
        install_java_client,
        install_javascript_client,
        install_go_client,
    ):
        install_tool()
    install_kubernetes_tool("helm")
    install_cargo_deny()
    for package in ("prometheus", "chromium-headless-shell"):
        install_debian_package(package)


if __name__ == "__main__":
    install_test_tools()
