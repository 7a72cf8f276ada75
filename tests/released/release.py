"""The released code, from this repository's history, and what was captured from it."""

import json
import subprocess
from pathlib import Path

COMMIT = "ad5c0dc"
HERE = Path(__file__).parent
DATA, SAMPLES = HERE / "data", HERE / "samples"
STATE_ARCHIVE = DATA / "state.tar.xz"


def unpack(folder):
    command = [
        "git",
        "archive",
        COMMIT,
        "orchestrator",
        "recipes",
        "inventories",
        "pyproject.toml",
        "requirements-dev.txt",
    ]
    archive = subprocess.run(command, cwd=HERE.parents[1], capture_output=True)
    assert archive.returncode == 0, f"This needs a full clone, with commit {COMMIT}: {archive.stderr.decode()}"
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def pinned(name):
    return json.loads((DATA / f"{name}.json").read_text())
