"""Faster ways to read weights, and the guards that several of them share. Each engine's file lists its own."""

import re
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from typing import Any

from orchestrator.engines.flags import Args
from orchestrator.text import gib


@dataclass(frozen=True)
class Situation:
    """What a loader would meet."""

    args: Args
    offered: Set[str]
    """The words of the trial's `loaders` answer: loaders' names, and the dtypes that safetensors reads from bytes."""
    shards: Mapping[str, int]
    drafts: Mapping[str, int]
    """The shards of draft models, which the engine reads with the same loader."""
    files: Set[str]
    dtypes: Set[str]
    """Empty if a header could not be read."""
    config: Mapping[str, Any]
    unified: bool
    spare: int
    """Bytes beside the weights, on the tightest GPU."""
    spare_in_share: int
    """The same within the engine's memory fraction, which is what the KV cache gets."""

    def is_among(self, architectures: str) -> bool:
        return bool(re.search(architectures, str(self.config.get("architectures")), re.IGNORECASE))


@dataclass(frozen=True)
class Loader:
    name: str
    args: Args
    obstacle: Callable[[Situation], str]
    """Why it must not be used, or nothing."""


def not_safetensors(seen: Situation) -> str:
    return "" if all(name.endswith(".safetensors") for name in seen.shards) else "the weights are not safetensors"


def not_unified(seen: Situation) -> str:
    return "" if seen.unified else "it helps only where memory is unified"


def collects_everything(seen: Situation, architectures: str) -> str:
    """Such a model's code gathers every tensor before it places one, which costs nothing only while they are mapped."""
    size = sum(seen.shards.values())
    if seen.is_among(architectures) and size > seen.spare / 2:
        return f"this architecture would hold all {gib(size)} of the checkpoint beside the weights"
    return ""


def cannot_read_whole(seen: Situation, collecting: str) -> str:
    """For a loader that reads each shard into memory, and has safetensors parse the bytes."""
    if reason := not_unified(seen) or not_safetensors(seen):
        return reason
    if not seen.dtypes:
        return "the shards' headers could not be read"
    if strange := sorted(seen.dtypes - seen.offered):
        return f"the image's safetensors cannot read {', '.join(strange)} that way"
    # The bytes, the tensors made from them, and the shard before.
    if (needed := 3 * max((*seen.shards.values(), *seen.drafts.values()))) > seen.spare:
        return f"it needs {gib(needed)}, three times the largest shard, and the weights leave {gib(max(seen.spare, 0))}"
    return collects_everything(seen, collecting)
