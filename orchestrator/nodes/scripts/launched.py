"""Reads how a running server was started. What could not be read is null."""

from __future__ import annotations

import json
import os
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

MAX_CHANGES = 2000


def docker(*words: str) -> str | None:
    try:
        done = subprocess.run(["docker", *words], capture_output=True, stdin=subprocess.DEVNULL, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else done.stdout.decode(errors="replace")


def inspect(kind: str, name: str) -> Any:
    return json.loads(docker(kind, "inspect", name) or "[null]")[0]


def main(pid: int, inner_pid: int, container: str) -> dict[str, Any]:
    found: dict[str, Any] = dict.fromkeys(("environment", "folder", "program", "container", "image", "changes"))
    with suppress(OSError):
        found["environment"] = Path(f"/proc/{pid}/environ").read_bytes().decode(errors="replace")
        found["folder"], found["program"] = (os.path.realpath(f"/proc/{pid}/{link}") for link in ("cwd", "exe"))
    if not container:
        return found
    found["container"] = inspect("container", container)
    found["image"] = found["container"] and inspect("image", found["container"]["Image"])
    found["changes"] = [line for line in (docker("diff", container) or "").splitlines() if ".pyc" not in line]
    found["changes"] = [line for line in found["changes"] if "-packages/" in line][:MAX_CHANGES]
    # What `docker exec -e` gave is only in the process, and only its own user may read that.
    with suppress(OSError):
        status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        inside = ("exec", "--user", f"{status['Uid'].split()[0]}:{status['Gid'].split()[0]}", container)
        found["environment"] = docker(*inside, "cat", f"/proc/{inner_pid}/environ")
        found["folder"] = (docker(*inside, "readlink", f"/proc/{inner_pid}/cwd") or "").strip() or None
    return found
