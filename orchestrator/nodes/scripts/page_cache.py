"""Gives back the page cache that a model's shards take. It needs no root, and leaves mapped pages alone."""

import os
from contextlib import suppress
from pathlib import Path


def main(folder: str) -> None:
    for shard in Path(folder).glob("*.safetensors"):
        with suppress(OSError), shard.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
