"""Writes files, removes files and runs commands, in that order. It is run under sudo."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

SUDOERS = Path("/etc/sudoers.d")


def run(argv: list[str]) -> str:
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return (done.stdout.decode(errors="replace").strip() or f"exit status {done.returncode}") if done.returncode else ""


def stage(path: Path, mode: int, text: str, staged: dict[Path, Path]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Neither sudo nor systemd reads a file whose name starts with a dot.
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".orchestrate.")
    staged[path] = Path(name)
    with os.fdopen(descriptor, "w", encoding="utf-8") as file:
        file.write(text + "\n" if path.parent == SUDOERS and not text.endswith("\n") else text)
        file.flush()
        os.fchmod(descriptor, mode)
        os.fsync(descriptor)


def main(files: dict[str, tuple[int, str]], remove: list[str], commands: list[list[str]]) -> dict[str, str]:
    """Says what was `refused` before anything changed, or what `failed`."""
    os.umask(0o022)
    staged: dict[Path, Path] = {}
    try:
        for name, (mode, text) in files.items():
            stage(Path(name), mode, text, staged)
        visudo = shutil.which("visudo") or "/usr/sbin/visudo"
        for path, temporary in staged.items():
            complaint = run([visudo, "-c", "-f", str(temporary)]) if path.parent == SUDOERS else ""
            if complaint:
                return {"refused": f"visudo rejects {path}: {complaint.replace(str(temporary), str(path))}"}
        for path, temporary in staged.items():
            temporary.replace(path)
        for name in remove:
            Path(name).unlink(missing_ok=True)
        for argv in commands:
            complaint = run(argv)
            if complaint:
                return {"failed": f"`{' '.join(argv)}` failed: {complaint[-2000:]}"}
    except OSError as error:
        return {"failed": str(error)}
    finally:
        for temporary in staged.values():
            temporary.unlink(missing_ok=True)
    return {}
