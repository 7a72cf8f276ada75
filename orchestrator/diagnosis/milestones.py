"""The stage of a load that a log line announces."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from orchestrator.diagnosis.phrases import Phrases, words
from orchestrator.text import without_colours

Stage = Literal[
    "starting",
    "joining",
    "loading weights",
    "compiling",
    "sizing the cache",
    "capturing graphs",
    "warming up",
    "serving",
]


@dataclass(frozen=True)
class Milestone:
    stage: Stage
    detail: str = ""


# A line that ends one stage announces the next.
_TABLE: tuple[tuple[str, Stage, str], ...] = (
    ("orchestrate: applying mod <x>", "starting", "mod {}"),
    ("orchestrate: waiting for Ray nodes (<n>", "joining", "{} Ray nodes"),
    ("orchestrate: Ray joined (<n>", "joining", "{} Ray nodes"),
    # Ray
    ("Ray runtime started", "joining", "Ray started"),
    ("Connected to Ray cluster", "joining", "connected to Ray"),
    ("Creating a new placement group", "joining", "placing workers"),
    ("Waiting for creating a placement group", "joining", "waiting for GPUs in Ray"),
    # SGLang. Its Uvicorn, which puts the time first, starts before the warm-up.
    ("server_args=", "starting", ""),
    ("Init torch distributed begin", "joining", ""),
    ("Init torch distributed ends", "joining", "joined"),
    ("Load weight begin", "loading weights", ""),
    ("Multi-thread loading shards ... | <n>", "loading weights", "{} shards"),
    ("Load weight end", "sizing the cache", ""),
    ("KV Cache is allocated ... #tokens: <n>", "sizing the cache", "{} tokens"),
    ("Capture ... cuda graph begin", "capturing graphs", ""),
    ("Capturing batches ... | <n>", "capturing graphs", "{} graphs"),
    ("Capturing num tokens ... | <n>", "capturing graphs", "{} graphs"),
    ("Compiling num tokens ... | <n>", "compiling", "{} shapes"),
    ("max_total_num_tokens=<n>", "warming up", ""),
    (":<n>] INFO: Application startup complete", "warming up", ""),
    ("The server is fired up and ready to roll", "serving", ""),
    ("Dummy health check server started", "serving", ""),
    # vLLM
    ("non-default args:", "starting", ""),
    ("Resolved architecture: <x>", "starting", "{}"),
    ("Initializing a V1 LLM engine", "starting", "engine"),
    ("headless multiproc executor", "joining", ""),
    ("world_size=<n> rank=<n> local_rank=", "joining", "world size {}"),
    ("in world size <n> is assigned as", "joining", "joined"),
    ("Starting to load model", "loading weights", ""),
    ("Loading model from scratch", "loading weights", ""),
    ("Loading <x> checkpoint shards ... | <n>", "loading weights", "{1} shards"),
    ("Loading safetensors using ... loader: <n>%", "loading weights", "{}%"),
    ("Loading weights took", "loading weights", "read"),
    ("Model loading took", "sizing the cache", "profiling"),
    ("Explicitly set ... GiB for KV cache", "sizing the cache", ""),
    ("for vLLM's torch.compile", "compiling", ""),
    ("Dynamo bytecode transform time", "compiling", ""),
    ("torch.compile took", "sizing the cache", "profiling"),
    ("torch.compile takes", "sizing the cache", "profiling"),
    ("Available KV cache memory: <n> GiB", "sizing the cache", "{} GiB"),
    ("KV cache size: <n> tokens", "sizing the cache", "{} tokens"),
    ("Autotuning process starts", "warming up", "autotuning"),
    ("Capturing CUDA graphs ... | <n>", "capturing graphs", "{} graphs"),
    ("init engine (profile, create kv cache, warmup model) took", "warming up", "starting the API"),
    ("Application startup complete", "serving", ""),
    # llama.cpp
    ("system_info: n_threads", "starting", ""),
    ("load_model: loading model", "loading weights", ""),
    ("main: loading model", "loading weights", ""),
    ("load_tensors: loading model tensors", "loading weights", ""),
    ("llama_context: constructing", "sizing the cache", ""),
    ("warming up the model with an empty run", "warming up", ""),
    ("server is listening on", "serving", ""),
    ("llama_server: listening on", "serving", ""),
    ("Starting RPC server", "serving", ""),
)
MILESTONES = Phrases((phrase, (stage, detail)) for phrase, stage, detail in _TABLE)
_SEARCHED = 1000
_LINES_SEARCHED = 200
# Ray puts what a worker on another node prints into the head's log, behind this.
_FORWARDED = re.compile(r"pid=\d+, ip=([\d.]+)\)")


def milestone(line: str) -> Milestone | None:
    """Of a progress bar that redraws itself with carriage returns, the last drawing counts."""
    for drawing in reversed(line.rsplit("\r", 3)):
        start = without_colours(drawing[:_SEARCHED])
        if found := milestone_among(start, words(start)):
            return found
    return None


def newest_milestones(block: str, writer_at: Callable[[str], str]) -> dict[str, Milestone]:
    """Each writer's. `writer_at` names one by its address, which is empty for the log's own."""
    found: dict[str, Milestone] = {}
    # Only the newest matters, which keeps a flood of lines cheap.
    for line in block.splitlines()[: -_LINES_SEARCHED - 1 : -1]:
        forwarded = _FORWARDED.search(line, 0, _SEARCHED)
        writer = writer_at(forwarded[1] if forwarded else "")
        if writer not in found and (reached := milestone(line)):
            found[writer] = reached
    return found


def milestone_among(line: str, line_words: Iterable[bytes]) -> Milestone | None:
    for (stage, detail), match in MILESTONES.find(line, line_words):
        return Milestone(stage, detail.format(*match.groups()))
    return None
