"""Counts the models in the places where people keep them."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

PLACES = ("~/models", "/srv/models", "/models", "/data/models", "/opt/models", "/raid/models", "/mnt/models")
MARKS = ("*.gguf", "*/*.gguf", "*/*/*.gguf", "*/config.json", "*/*/config.json")


def main(hub: str) -> dict[str, int]:
    counts = {}
    for place in PLACES:
        folder = Path(place).expanduser()
        with suppress(OSError):
            if folder.is_dir():
                marks = (mark for pattern in MARKS for mark in folder.glob(pattern))
                counts[place] = len({mark if mark.parent == folder else mark.parent for mark in marks})
    with suppress(OSError):
        counts[hub] = len(list(Path(hub).glob("models--*")))
    return counts
