"""Renders a page in headless Chromium."""

import os
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from . import install

OFFLINE_FLAGS = ("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update")


def render_page(url: str, screenshot_path: Path, size: tuple[int, int] = (1080, 800)) -> str:
    """Returns the DOM of `url` after its scripts have run, and saves a screenshot to `screenshot_path`."""
    root = install.install_debian_package("chromium-headless-shell")
    libraries = [root / directory / sysconfig.get_config_var("MULTIARCH") for directory in ("lib", "usr/lib")]
    libraries.append(libraries[-1] / "pulseaudio")
    with tempfile.TemporaryDirectory() as profile_directory:
        command: list[str | Path] = [
            root / "usr/lib/chromium/chromium-headless-shell",
            *OFFLINE_FLAGS,
            *(["--no-sandbox"] if install.AS_ROOT else []),
            f"--user-data-dir={profile_directory}",
            f"--window-size={size[0]},{size[1]}",
            "--virtual-time-budget=1000",
            f"--screenshot={screenshot_path}",
            "--dump-dom",
            url,
        ]
        env = {"HOME": profile_directory, "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries))}
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, f"Chromium failed:\n{result.stderr}"
    return result.stdout
