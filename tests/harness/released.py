"""Builds the binary of an earlier release from the git history."""

import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from . import install
from .install import DEV_DIR, ROOT

FIRST_RELEASE_COMMIT = "5f668190d4d419d0106a3835224448e8a7c2af10"
PACKAGE_NAME = "pgsluice-released"
DEPENDENCY_PATTERN = re.compile(r'^(?P<name>[\w-]+) = [^"\n]*"(?P<version>[^"]+)".*', re.MULTILINE)


def build_release(commit: str) -> Path:
    """Returns the path of the binary of `commit`, which is built once and cached in the dev directory."""

    def build_release_binary(output_directory: Path) -> None:
        with tempfile.TemporaryDirectory(prefix=f"{PACKAGE_NAME}-") as source_directory:
            manifest = _extract_sources(commit, Path(source_directory))
            # With this checkout's manifest, lock file and target directory, no dependency is compiled again.
            shutil.copy(ROOT / "Cargo.lock", source_directory)
            metadata = install.run_command("cargo", "metadata", "--no-deps", "--format-version=1")
            target_directory = Path(json.loads(metadata)["target_directory"])
            options = ("--manifest-path", manifest, "--target-dir", target_directory, "--bin", PACKAGE_NAME)
            install.run_command("cargo", "build", *options)
        output_directory.mkdir()
        shutil.copy(target_directory / "debug" / PACKAGE_NAME, output_directory / "pgsluice")

    return install.install_once(DEV_DIR / f"pgsluice-{commit[:7]}", build_release_binary) / "pgsluice"


def _extract_sources(commit: str, source_directory: Path) -> Path:
    """Returns the path of the extracted Cargo.toml."""
    if subprocess.run(["git", "cat-file", "-e", commit], cwd=ROOT, capture_output=True).returncode:
        raise RuntimeError(
            f"commit {commit} is not in the git history of {ROOT}; in a shallow clone, run `git fetch --unshallow`"
        )
    archive = source_directory / "sources.tar"
    install.run_command("git", "archive", "--output", archive, commit)
    # Cargo compares modification times, and the archive's are the commit's.
    install.run_command("tar", "--extract", "--touch", "--file", archive, "--directory", source_directory)
    manifest = source_directory / "Cargo.toml"
    manifest.write_text(_build_manifest(manifest.read_text(), (ROOT / "Cargo.toml").read_text()))
    return manifest


def _build_manifest(released: str, current: str) -> str:
    """Returns `current`, with the entry of `released` for each dependency that has another version there."""
    for entry in DEPENDENCY_PATTERN.finditer(released.partition("[dependencies]")[2].partition("\n[")[0]):
        current_entry = next((it for it in DEPENDENCY_PATTERN.finditer(current) if it["name"] == entry["name"]), None)
        if not current_entry:
            current = current.replace("[dependencies]", f"[dependencies]\n{entry[0]}", 1)
        elif current_entry["version"] != entry["version"]:
            current = current.replace(current_entry[0], entry[0], 1)
    # Cargo derives fingerprints and output paths from the package name, so it must differ from this checkout's.
    renamed = current.replace('name = "pgsluice"', f'name = "{PACKAGE_NAME}"', 1)
    return f'{renamed}\n[lib]\nname = "pgsluice"\n'
