"""Lays out a rank's folder and starts the rank."""

from __future__ import annotations

import base64
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any


def main(folder: str, files: dict[str, list[Any]], folders: list[str], argv: list[str]) -> dict[str, Any]:
    """`files` maps a relative path to its mode and its content in base64."""
    root = Path(folder)
    root.parent.mkdir(parents=True, exist_ok=True)
    root.parent.chmod(0o700)
    shutil.rmtree(root, ignore_errors=True)
    os.umask(0o022)
    # Docker would make a missing mount point itself, owned by root.
    for path in folders:
        Path(path).mkdir(parents=True, exist_ok=True)
    # The first is the compile cache, where an engine may write what it was started with.
    for cache in folders[:1]:
        with suppress(PermissionError):
            Path(cache).parent.chmod(0o700)
    for name, (mode, content) in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        with os.fdopen(os.open(root / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(base64.b64decode(content))
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True)
    return {"status": done.returncode, "errors": done.stderr.decode(errors="replace")[-2000:]}
