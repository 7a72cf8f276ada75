"""Holds a rank that is a plain process, as `docker run --init` would: when the engine ends, all of the rank ends.

Unlike its neighbours, this is copied into the rank's folder and run from there.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36
GRACE_SECONDS = 5
SCRATCH = "/tmp/orchestrate-[0-9a-f]{8}"


def stat(pid: int | str) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()


def kill_children() -> None:
    """Orphans become our children, so repeating this reaches every descendant."""
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if int(stat(folder.name)[1]) == os.getpid():
                os.kill(int(folder.name), signal.SIGKILL)


def hold(folder: Path, engine: subprocess.Popen[bytes], parent_waits: int) -> None:
    def stop(*_: object) -> None:
        os.kill(engine.pid, signal.SIGTERM)
        signal.alarm(GRACE_SECONDS)

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGALRM, lambda *_: kill_children())
    os.close(parent_waits)
    pid, status = 0, 0
    while pid != engine.pid:
        pid, status = os.wait()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with contextlib.suppress(OSError):
        (folder / "status").write_text(str(os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + status % 128))
    with contextlib.suppress(ChildProcessError):
        while True:
            kill_children()
            os.wait()


def main(folder: Path) -> None:
    own = json.loads((folder / "environment.json").read_text())
    # As bytes, because the node's locale need not be able to spell them.
    environment = {**os.environb, **{name.encode(): value.encode() for name, value in own.items()}}
    # It is removed at the end, so a folder that the user chose must never be taken for it.
    scratch = Path(own["RAY_TMPDIR"]) if re.fullmatch(SCRATCH, own.get("RAY_TMPDIR", "")) else None
    if scratch:
        scratch.mkdir(mode=0o700, exist_ok=True)
        if scratch.lstat().st_uid != os.getuid():
            sys.exit(f"{scratch} belongs to another user")
    (folder / "work").mkdir()
    log = (folder / "log").open("ab")
    recorded, parent_waits = os.pipe()
    if os.fork():
        os.close(parent_waits)
        os.read(recorded, 1)
        return
    os.setsid()
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    (folder / "pid").write_text(f"{os.getpid()} {stat('self')[19]}")
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    engine = subprocess.Popen(["bash", str(folder / "entry.sh")], cwd=folder / "work", env=environment)
    hold(folder, engine, parent_waits)
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
