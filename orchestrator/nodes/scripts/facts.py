"""Reads a node, raw. What could not be read is null; the head does the parsing."""

from __future__ import annotations

import json
import os
import pwd
import re
import shutil
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable

GPU_FIELDS = "index,uuid,name,memory.total,memory.free"
UNIT_FIELDS = "Id,ActiveState,SubState,ControlGroup,ExecStart,Transient,WorkingDirectory"
GPU_FILES = ("nvidia[0-9]*", "nvidiactl", "nvidia-uvm*")
PATIENCE_SECONDS = 35
SHELLS = ("sh", "bash", "dash", "zsh")
LONGEST_SCRIPT = 65536


def read(path: Path | str) -> str | None:
    try:
        return Path(path).read_bytes().decode(errors="replace")
    except OSError:
        return None


def run(*argv: str) -> dict[str, Any]:
    if not shutil.which(argv[0]):
        return {"status": 127, "output": "", "errors": f"{argv[0]} is not installed"}
    environment = {"XDG_RUNTIME_DIR": f"/run/user/{os.getuid()}", **os.environ, "LC_ALL": "C"}
    try:
        done = subprocess.run(argv, capture_output=True, stdin=subprocess.DEVNULL, timeout=15, env=environment)
    except (OSError, subprocess.TimeoutExpired) as error:
        return {"status": 124, "output": "", "errors": str(error)}
    output, errors = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
    return {"status": done.returncode, "output": output, "errors": errors}


def containers() -> dict[str, Any]:
    listed = run("docker", "ps", "--all", "--quiet", "--no-trunc")
    if listed["status"] or not listed["output"].strip():
        return {**listed, "output": "[]"}
    inspected = run("docker", "container", "inspect", *listed["output"].split())
    # One that vanished between the two commands makes the second fail, with the others printed.
    # After any other failure it prints a list too, which must not pass for the truth.
    if inspected["status"] and not all("no such" in line.lower() for line in inspected["errors"].splitlines() or [""]):
        return inspected
    found = json.loads(inspected["output"])
    for container in found:
        config = container["Config"]
        config["Env"] = [entry for entry in config.get("Env") or [] if "_VISIBLE_DEVICES=" in entry]
    return {"status": 0, "output": json.dumps(found), "errors": ""}


def script_of(process: Path, argv: list[str]) -> str:
    """The text that a shell runs from a file. It keeps that open, wherever it has changed directory to."""
    path = next((word for word in argv[1:] if not word.startswith("-")), "")
    if Path(argv[0]).name in SHELLS and path and "-c" not in argv:
        for file in (process / "fd/255", process / "cwd" / path):
            with suppress(OSError):
                if file.is_file() and file.stat().st_size < LONGEST_SCRIPT:
                    return read(file) or ""
    return ""


def processes(variables: str) -> list[dict[str, Any]]:
    wanted = re.compile(f"({variables}|PATH|PYTHONPATH|LD_LIBRARY_PATH)=")
    usual = {f"{name}={value}" for name, value in os.environ.items()}
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        stat, command = read(folder / "stat"), read(folder / "cmdline")
        if stat and command:
            environment = (read(folder / "environ") or "").split("\0")
            working_folder = ""
            with suppress(OSError):
                working_folder = os.readlink(folder / "cwd")
            found.append(
                {
                    "stat": stat,
                    "command": command[:16384],
                    "status": read(folder / "status") or "",
                    "cgroup": read(folder / "cgroup") or "",
                    "devices": [entry for entry in environment if entry.startswith("CUDA_VISIBLE_DEVICES=")],
                    "variables": [entry for entry in environment if wanted.match(entry) and entry not in usual],
                    "folder": working_folder,
                    "script": script_of(folder, command.split("\0")),
                }
            )
    return found


def shared_memory() -> dict[str, int]:
    """The bytes that each file in /dev/shm takes."""
    sizes = {}
    for parent, _, names in os.walk("/dev/shm"):
        for name in names:
            with suppress(OSError):
                sizes[f"{parent}/{name}"] = Path(parent, name).lstat().st_blocks * 512
    return dict(sorted(sizes.items(), key=lambda file: -file[1])[:1000])


def rdma_devices() -> list[dict[str, Any]]:
    return [
        {
            "name": device.name,
            "state": read(device / "ports/1/state") or "",
            "link_layer": read(device / "ports/1/link_layer") or "",
            "netdevs": sorted(netdev.name for netdev in device.glob("device/net/*")),
            "gids": [
                [int(gid.name), read(gid) or "", read(device / "ports/1/gid_attrs/types" / gid.name) or ""]
                for gid in device.glob("ports/1/gids/*")
                if int(gid.name) < 32
            ],
        }
        for device in sorted(Path("/sys/class/infiniband").glob("*"))
    ]


def written_at(path: Path) -> float | None:
    with suppress(OSError):
        return path.stat().st_mtime
    return None


def supervised_ranks(folder: Path) -> list[dict[str, Any]]:
    return [
        {
            "folder": str(file.parent),
            "ended": written_at(file.parent / "status"),
            **{name: read(file.parent / name) for name in ("labels", "pid", "status")},
        }
        for file in sorted(folder.glob("*/*/labels"))
    ]


def main(brief: bool, variables: str) -> dict[str, Any]:
    """`brief` leaves out what only planning needs."""
    home = Path.home()
    state = Path(os.environ.get("ORCHESTRATE_STATE") or home / ".local/state/orchestrate").absolute()
    hub = Path(os.environ.get("HF_HOME") or home / ".cache/huggingface") / "hub"
    csv = "--format=csv,noheader,nounits"
    show_units = ("show", "*.service", f"--property={UNIT_FIELDS}")
    slow: dict[str, Callable[[], Any]] = {
        "containers": containers,
        "gpus": lambda: run("nvidia-smi", f"--query-gpu={GPU_FIELDS}", csv),
        "holders": lambda: run("nvidia-smi", "--query-compute-apps=gpu_uuid,pid,process_name,used_memory", csv),
        "listeners": lambda: run("ss", "-Hltnpe"),
    }
    if not brief:
        slow["addresses"] = lambda: run("ip", "-json", "address")
        slow["units"] = lambda: run("systemctl", *show_units)
        slow["user_units"] = lambda: run("systemctl", "--user", *show_units)
        slow["system"] = lambda: run("systemctl", "is-system-running")
        slow["sudo"] = lambda: run("sudo", "-n", "-l")
    facts: dict[str, Any] = {name: {"status": 124, "output": "", "errors": "it did not answer"} for name in slow}

    def gather(name: str) -> None:
        facts[name] = slow[name]()

    # On a wedged GPU nvidia-smi cannot even be killed, and must not take the other facts with it.
    threads = [threading.Thread(target=gather, args=(name,), daemon=True) for name in slow]
    deadline = time.monotonic() + PATIENCE_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return {
        **facts,
        "hostname": os.uname().nodename,
        "arch": os.uname().machine,
        "kernel": os.uname().release,
        "uid": os.getuid(),
        "user": pwd.getpwuid(os.getuid()).pw_name,
        "home": str(home),
        "state": str(state),
        "hub": os.environ.get("HF_HUB_CACHE") or str(hub),
        "boot_id": read("/proc/sys/kernel/random/boot_id"),
        "uptime": read("/proc/uptime"),
        "meminfo": read("/proc/meminfo"),
        "tcp": (read("/proc/net/tcp") or "") + (read("/proc/net/tcp6") or "") if facts["listeners"]["status"] else "",
        "processes": processes(variables),
        "shared_memory": shared_memory(),
        "rdma": rdma_devices(),
        "rdma_files": Path("/dev/infiniband").exists(),
        "supervised": supervised_ranks(state / "ranks"),
        "clock": time.time(),
        "gpu_files": sorted(str(file) for pattern in GPU_FILES for file in Path("/dev").glob(pattern)),
    }
