"""Stops things on a node. Each job is a list of steps; jobs run at once, and their complaints come back."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ALREADY_GONE = ("no such container", "no such process", "not loaded", "is not running")


def stat(pid: int | str) -> list[str]:
    try:
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return []


def alive(pid: int, started: int) -> bool:
    fields = stat(pid)
    return bool(fields) and fields[0] != "Z" and int(fields[19]) == started


def run(argv: list[str], text: str = "") -> str:
    environment = {"XDG_RUNTIME_DIR": f"/run/user/{os.getuid()}", **os.environ, "LC_ALL": "C"}
    try:
        done = subprocess.run(argv, input=text.encode(), capture_output=True, timeout=150, env=environment)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    errors = done.stderr.decode(errors="replace").strip()
    if not done.returncode or any(phrase in errors.lower() for phrase in ALREADY_GONE):
        return ""
    return f"{' '.join(argv)}: {errors or done.returncode}"


def end(processes: list[list[int]], kill: list[str], grace: float) -> str:
    """Each process is its id, its start time, and its id as the `kill` command sees it."""
    complaint = ""
    for name in ("TERM", "KILL"):
        for pid, started, target in processes:
            if kill and alive(pid, started):
                complaint = run([*kill, f"-{name}", str(target)])
            elif alive(pid, started):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, getattr(signal, f"SIG{name}"))
        deadline = time.monotonic() + grace
        while time.monotonic() < deadline:
            if not any(alive(pid, started) for pid, started, _ in processes):
                return ""
            time.sleep(0.02)
    return complaint or "a process survived SIGKILL"


def end_supervised(folder: str) -> str:
    try:
        pid, started = map(int, (Path(folder) / "pid").read_text().split())
    except (OSError, ValueError):
        return ""
    complaint = end([[pid, started, pid]], [], 15)
    # A supervisor that was itself killed leaves its session behind. After a reboot the number could be another's,
    # so a member must also be working in the rank's folder.
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if int(stat(process.name)[3]) == pid and str((process / "cwd").resolve()).startswith(folder):
                os.kill(int(process.name), signal.SIGKILL)
    return complaint


def remove(folder: str) -> str:
    shutil.rmtree(folder, ignore_errors=True)
    return ""


def perform(steps: list[list[Any]]) -> str:
    actions: dict[str, Any] = {"run": run, "end": end, "end_supervised": end_supervised, "remove": remove}
    for action, *arguments in steps:
        complaint = actions[action](*arguments)
        if complaint:
            return str(complaint)
    return ""


def main(jobs: list[list[list[Any]]]) -> list[str]:
    with ThreadPoolExecutor(max(1, len(jobs))) as pool:
        return list(pool.map(perform, jobs))
