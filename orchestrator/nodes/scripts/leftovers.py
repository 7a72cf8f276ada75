"""Finds or removes what the tool put on a node."""

from __future__ import annotations

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any


def docker(*words: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["docker", *words], capture_output=True, text=True, timeout=120)


def kept_images() -> list[str]:
    listing = ("images", "--format={{.Repository}}:{{.Tag}}", "--filter=reference=orchestrate-keep/*")
    return docker(*listing).stdout.split() if shutil.which("docker") else []


def needs_root(path: str) -> bool:
    """Containers leave folders that the user cannot empty."""
    unreadable: list[OSError] = []
    folders = os.walk(path, onerror=unreadable.append) if Path(path).is_dir() else ()
    return any(not os.access(folder, os.W_OK) for folder, _, _ in folders) or bool(unreadable)


def find(paths: list[str], root_files: list[str]) -> dict[str, Any]:
    present = [path for path in paths if os.path.lexists(path)]
    return {
        "paths": present,
        "root_paths": list(filter(needs_root, present)),
        "root_files": [file for file in root_files if os.path.lexists(file)],
        "hidden_files": [file for file in root_files if not os.access(Path(file).parent, os.X_OK)],
        "images": kept_images(),
    }


def remove(paths: list[str], state: str) -> list[str]:
    """Returns complaints."""
    complaints = [docker("rmi", tag).stderr.strip() for tag in kept_images()]
    for path in map(Path, paths):
        try:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        except OSError as error:
            complaints.append(f"{path}: {error}")
    with suppress(OSError):
        Path(state).rmdir()
    return list(filter(None, complaints))


def main(action: str, **arguments: Any) -> Any:
    return find(**arguments) if action == "find" else remove(**arguments)
