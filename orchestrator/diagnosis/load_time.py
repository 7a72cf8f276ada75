"""Where a slow load's time went, and the setting that others have found to help."""

from collections.abc import Sequence
from typing import Protocol

from orchestrator.engines import ENGINES
from orchestrator.engines.flags import Args
from orchestrator.findings import Finding
from orchestrator.text import duration

_SLOW_WEIGHTS = 180
_SLOW_COMPILE = 60
_HEARSAY = " This is reported by others; we have not measured it."


class Span(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def seconds(self) -> float: ...


def load_time_advice(phases: Sequence[Span], engine: str, args: Args) -> list[Finding]:
    """`phases` are named after stages. Ranks load side by side, so where they carry a `rank` the slowest counts."""
    faster_load = ENGINES[engine].faster_load(args)
    slow = (
        ("slow_weight_loading", "Loading the weights", "loading weights", _SLOW_WEIGHTS, faster_load),
        ("slow_compile", "Compiling", "compiling", _SLOW_COMPILE, _FASTER_COMPILE),
    )
    return [
        Finding(code=code, severity="info", message=f"{what} took {duration(seconds)}.", fix=fix + _HEARSAY)
        for code, what, stage, limit, fix in slow
        if fix and (seconds := _slowest(phases, stage)) >= limit
    ]


def _slowest(phases: Sequence[Span], stage: str) -> float:
    by_rank: dict[str, float] = {}
    for phase in phases:
        if phase.name == stage:
            rank = getattr(phase, "rank", "")
            by_rank[rank] = by_rank.get(rank, 0) + phase.seconds
    return max(by_rank.values(), default=0)


_FASTER_COMPILE = (
    "A compile cache that outlives the container saved one Spark 80 s. The first launch of an image, a model or new "
    "flags must fill it; if every launch is this slow, check that the cache folders are mounted and writable."
)
