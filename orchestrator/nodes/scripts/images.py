"""Looks up Docker images, and keeps good ones from being pruned."""

from __future__ import annotations

import hashlib
import json
import os
import re
import subprocess
import time
from contextlib import suppress
from typing import Any


def docker(*words: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["docker", *words], capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=100)


def describe(raw: dict[str, Any]) -> dict[str, Any]:
    """`content` is equal for one image in Docker's classic and containerd stores, whose IDs differ."""
    config = raw.get("Config") or {}
    settings = [config.get(key) or None for key in ("Env", "Cmd", "Entrypoint", "WorkingDir", "User")]
    content = json.dumps([raw.get("Architecture"), (raw.get("RootFS") or {}).get("Layers"), settings])
    origin = raw.get("Identity") or {}
    return {
        "id": raw["Id"],
        "content": hashlib.sha256(content.encode()).hexdigest() if raw.get("Architecture") else "",
        "architecture": raw.get("Architecture") or "",
        "size": raw.get("Size") or 0,
        "digests": tuple(raw.get("RepoDigests") or ()),
        "built": bool(origin.get("Build") and not origin.get("Pull")),
    }


def inspect(names: list[str]) -> list[dict[str, Any]]:
    done = docker("image", "inspect", "--", *names)
    found = json.loads(done.stdout or "[]")
    if done.returncode and not found and "no such image" not in done.stderr.lower():
        raise OSError(done.stderr.strip())
    return [describe(raw) for raw in found]


def sizes_on_disk() -> dict[str, int]:
    """By ID, to three digits. On the containerd store `inspect` counts only the packed layers."""
    listed = docker("image", "ls", "--all", "--no-trunc", "--format", "{{.ID}} {{.Size}}").stdout
    rows = re.findall(r"^(\S+) (?:([\d.]+(?:e\+\d+)?)([kMGT]?)B)?", listed, re.MULTILINE)
    return {image: int(float(number or 0) * 1000 ** " kMGT".index(unit or " ")) for image, number, unit in rows}


def store_folder() -> str:
    """The system's containerd keeps images in a folder of its own, wherever Docker's `data-root` is."""
    info = json.loads(docker("info", "--format", "{{json .}}").stdout)
    socket = (info.get("Containerd") or {}).get("Address", "")
    if "io.containerd.snapshotter" not in str(info.get("DriverStatus")) or "/docker/" in socket:
        return str(info.get("DockerRootDir", ""))
    settings = subprocess.run(["containerd", "config", "dump"], capture_output=True, text=True, timeout=100).stdout
    return "".join(re.findall(r"^root = ['\"](.+)['\"]$", settings, re.MULTILINE))


def look(name: str, known: str | None, everything: bool) -> dict[str, Any]:
    images = inspect([name])
    found: dict[str, Any] = {"named": images[0] if images else None, "images": images}
    if everything:
        found["on_disk"] = sizes_on_disk()
        found["images"] = inspect(sorted(found["on_disk"])) if found["on_disk"] else []
        with suppress(OSError, ValueError):
            disk = os.statvfs(store := store_folder())
            found.update(store=store, free=disk.f_bavail * disk.f_frsize)
    elif known and known not in [image["id"] for image in images]:
        found["images"] = images + inspect([known])
    return found


def keep(image: str, repository: str, most: int) -> dict[str, Any]:
    """Tags are `TIME-ID`, so that they sort by age. Docker deletes an unused image with its last tag."""
    tags = sorted(docker("image", "ls", "--format", "{{.Tag}}", repository).stdout.split(), reverse=True)
    short = image.rpartition(":")[2][:12]
    if tags and tags[0].endswith(short):
        return {}
    newest = max([int(tag[:10]) for tag in tags if tag[:10].isdecimal()], default=0)
    tagged = docker("tag", image, f"{repository}:{max(int(time.time()), newest + 1)}-{short}")
    if tagged.returncode:
        raise OSError(tagged.stderr.strip())
    kept = [tag for tag in tags if not tag.endswith(short)][: most - 1]
    for tag in set(tags) - set(kept):
        docker("image", "rm", f"{repository}:{tag}")
    return {}


def main(action: str, **arguments: Any) -> dict[str, Any]:
    try:
        if action == "sizes":
            return sizes_on_disk()
        return look(**arguments) if action == "look" else keep(**arguments)
    except (OSError, subprocess.TimeoutExpired) as error:
        return {"error": str(error)}
