"""Answers to slow checks, filed under a digest of everything that they depend on."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from orchestrator.disk import write_atomically

FORMAT = 1


def entry(state: Path, *depends_on: object, kind: str = "trial") -> Path:
    digest = hashlib.sha256(json.dumps(depends_on, sort_keys=True).encode()).hexdigest()
    return state / "checks" / f"{kind}-{digest[:32]}.json"


def load(path: Path) -> dict[str, str] | None:
    """A damaged or newer entry is a miss."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        stored = json.loads(path.read_bytes())
        if stored["format"] == FORMAT and all(isinstance(value, str) for value in stored["answers"].values()):
            return dict(stored["answers"])
    return None


def save(path: Path, answers: dict[str, str]) -> None:
    with suppress(OSError):
        write_atomically(path, json.dumps({"format": FORMAT, "answers": answers}).encode())
