"""The folder of things that are slow to build, shared by every lab on the machine."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path


class LabError(RuntimeError):
    """The lab could not be built or used; the message says why."""


def cache_dir():
    if chosen := os.environ.get("ORCHESTRATE_LAB_CACHE"):
        return Path(chosen).resolve()
    return Path("/var/cache/orchestrate-lab") if os.geteuid() == 0 else Path.home() / ".cache/orchestrate-lab"


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


@contextmanager
def locked(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def cached(name, version, build):
    """Return the cache folder `name`, after `build(folder)` unless this version of it is complete.

    It is built in place, because a virtual environment cannot be moved; the stamp is written last.
    """
    folder = cache_dir() / name
    stamp = folder.with_name(f"{folder.name}.done")

    def complete():
        return folder.is_dir() and stamp.exists() and stamp.read_text() == version

    if not complete():
        with locked(folder.with_name(f"{folder.name}.lock")):
            if not complete():
                print(f"lab: building {folder} (once)", file=sys.stderr, flush=True)
                stamp.unlink(missing_ok=True)
                if folder.exists():
                    shutil.rmtree(folder)
                build(folder)
                stamp.write_text(version)
    return folder


def call(*command, timeout=1800, env=None, input=None):
    """Run a set-up command and return its output; a failure carries the end of what it printed."""
    words = [str(word) for word in command]
    done = subprocess.run(
        words, input=input or "", capture_output=True, text=True, timeout=timeout, env={**os.environ, **(env or {})}
    )
    if done.returncode:
        raise LabError(f"`{' '.join(words)}` exited with {done.returncode}:\n{(done.stdout + done.stderr)[-3000:]}")
    return done.stdout
