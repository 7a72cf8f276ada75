"""What pre-flight needs from a node beyond its facts: whether peers answer, room to write, a few settings."""

from __future__ import annotations

import errno
import os
import pwd
import re
import resource
import select
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

# Long enough for TCP to repeat a lost first packet twice.
KNOCK_SECONDS = 3.5


def knock(targets: list[list[Any]]) -> list[bool]:
    """A refused connection is an answer too: the packet went there and back."""
    answered, waiting = [False] * len(targets), {}
    for index, (host, port) in enumerate(targets):
        with suppress(OSError):
            link = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
            link.setblocking(False)
            status = link.connect_ex((host, port))
            answered[index] = status in (0, errno.ECONNREFUSED)
            if status == errno.EINPROGRESS:
                waiting[link] = index
    end = time.monotonic() + KNOCK_SECONDS
    while waiting and time.monotonic() < end:
        for link in select.select([], list(waiting), [], 0.1)[1]:
            answered[waiting.pop(link)] = link.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) in (0, errno.ECONNREFUSED)
    return answered


def read(path: Path) -> str | None:
    with suppress(OSError, ValueError):
        return path.read_text()
    return None


def room(folder: Path) -> dict[str, Any]:
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    disk = os.statvfs(nearest)
    return {"nearest": str(nearest), "writable": os.access(nearest, os.W_OK), "free": disk.f_bavail * disk.f_frsize}


def removes_ipc() -> bool:
    """Whether logind deletes this user's semaphores after their last logout."""
    if not Path("/run/systemd/system").exists():
        return False
    files = [Path("/etc/systemd/logind.conf"), *sorted(Path("/etc/systemd/logind.conf.d").glob("*.conf"))]
    settings = re.findall(r"^\s*RemoveIPC\s*=\s*(\w+)", "\n".join(read(file) or "" for file in files), re.MULTILINE)
    lingers = os.access(Path("/var/lib/systemd/linger", pwd.getpwuid(os.getuid()).pw_name), os.F_OK)
    return not lingers and ["yes", *settings][-1].lower() not in ("no", "false", "off", "0")


def main(targets: list[list[Any]], folders: list[str], gid_index: int | None) -> dict[str, Any]:
    devices = [] if gid_index is None else Path("/sys/class/infiniband").glob("*")
    gids = {device.name: read(device / f"ports/1/gids/{gid_index}") or "" for device in devices}
    return {
        "answered": knock(targets),
        "folders": {folder: room(Path(folder)) for folder in folders},
        "empty_gids": [name for name, gid in gids.items() if not gid.strip("0:\n")],
        "has_toolkit": any(
            os.access(Path(folder, program), os.X_OK)
            for folder in os.get_exec_path()
            for program in ("nvidia-ctk", "nvidia-container-runtime-hook")
        ),
        "removes_ipc": removes_ipc(),
        "memlock": resource.getrlimit(resource.RLIMIT_MEMLOCK)[0],
    }
