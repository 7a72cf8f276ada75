"""Where a slow load's time went, and the setting that others have found to help."""

from collections.abc import Mapping, Sequence
from typing import Protocol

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


def load_time_advice(phases: Sequence[Span], engine: str, args: Mapping[str, object]) -> list[Finding]:
    """`phases` are named after stages. Ranks load side by side, so where they carry a `rank` the slowest counts."""
    slow = (
        ("slow_weight_loading", "Loading the weights", "loading weights", _SLOW_WEIGHTS, _faster_weights(engine, args)),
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


def _faster_weights(engine: str, args: Mapping[str, object]) -> str:
    default_loader = args.get("load-format", "auto") in ("auto", "hf", "safetensors")
    if engine == "vllm" and default_loader and "safetensors-load-strategy" not in args:
        return (
            "Set `load-format: fastsafetensors` under `args`: one Spark's start fell from 9 minutes to 2. Avoid it if "
            "the weights exceed 80% of free memory. `load-format: instanttensor` cut a two-Spark weight load from "
            "about 290 s to 70 s, at the cost of about 4 GiB of KV cache."
        )
    if engine == "llamacpp" and not {"no-mmap", "load-mode", "-lm"} & args.keys():
        return "Set `no-mmap: true` under `args`: on a Spark, mapped weights reach the GPU a page at a time."
    return ""


_FASTER_COMPILE = (
    "A compile cache that outlives the container saved one Spark 80 s. The first launch of an image, a model or new "
    "flags must fill it; if every launch is this slow, check that the cache folders are mounted and writable."
)
