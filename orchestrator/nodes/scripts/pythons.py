"""Finds a Python that is new enough for the tool, and says what decides which wheels it takes."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

DESCRIBE = """
import json, os, platform, sys
markers = {
    "implementation_name": sys.implementation.name,
    "implementation_version": platform.python_version(),
    "os_name": os.name,
    "platform_machine": platform.machine(),
    "platform_python_implementation": platform.python_implementation(),
    "platform_release": platform.release(),
    "platform_system": platform.system(),
    "platform_version": platform.version(),
    "python_full_version": platform.python_version().rstrip("+"),
    "python_version": "%d.%d" % sys.version_info[:2],
    "sys_platform": sys.platform,
}
glibc = int((platform.libc_ver()[1] or "0.0").split(".")[1])
print(json.dumps({"python": os.path.realpath(sys.executable), "markers": markers, "glibc": glibc}))
"""


def main(oldest: list[int]) -> dict[str, Any]:
    """`python` is null if all are too old."""
    state = Path(os.environ.get("ORCHESTRATE_STATE") or Path.home() / ".local/state/orchestrate").absolute()
    folder = state / "versions"
    place = {"folder": str(folder), "present": [path.name for path in folder.glob("*")]}
    others = (shutil.which(f"python3.{minor}") for minor in range(oldest[1], oldest[1] + 10))
    too_old = []
    for python in filter(None, (sys.executable, *others)):
        done = subprocess.run([python, "-IS", "-c", DESCRIBE], capture_output=True, timeout=20)
        if not done.returncode:
            found = json.loads(done.stdout)
            if [int(part) for part in found["markers"]["python_version"].split(".")] >= oldest:
                return {**found, **place}
            too_old.append(found)
    return {**too_old[0], **place, "python": None}
