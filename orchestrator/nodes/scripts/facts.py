"""Reads a node, raw. What could not be read is null; the head does the parsing."""

from __future__ import annotations

import json
import os
import pwd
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


def processes() -> list[dict[str, Any]]:
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        stat, command = read(folder / "stat"), read(folder / "cmdline")
        if stat and command:
            environment = (read(folder / "environ") or "").split("\0")
            found.append(
                {
                    "stat": stat,
                    "command": command[:16384],
                    "status": read(folder / "status") or "",
                    "cgroup": read(folder / "cgroup") or "",
                    "devices": [entry for entry in environment if entry.startswith("CUDA_VISIBLE_DEVICES=")],
                }
            )
    return found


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


def main(brief: bool) -> dict[str, Any]:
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
        "processes": processes(),
        "rdma": rdma_devices(),
        "rdma_files": Path("/dev/infiniband").exists(),
        "supervised": supervised_ranks(state / "ranks"),
        "clock": time.time(),
        "gpu_files": sorted(str(file) for pattern in GPU_FILES for file in Path("/dev").glob(pattern)),
    }
