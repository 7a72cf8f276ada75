import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.diagnosis import Milestone, load_time_advice, milestone
from orchestrator.records.report import Phase

SHARDS = "Loading safetensors checkpoint shards:  31% Completed | 12/39 [02:00<04:30, 10s/it]"


@pytest.mark.parametrize(
    ("line", "stage", "detail"),
    [
        ("orchestrate: applying mod fix-template", "starting", "mod fix-template"),
        ("orchestrate: waiting for Ray nodes (1/2)", "joining", "1/2 Ray nodes"),
        ("orchestrate: Ray joined (2/2)", "joining", "2/2 Ray nodes"),
        ("SUCC scripts.py:980 -- \x1b[32mRay runtime started.\x1b[39m", "joining", "Ray started"),
        (f"\x1b[36m(RayWorkerProc pid=2)\x1b[0m {SHARDS}", "loading weights", "12/39 shards"),
        (f"{SHARDS.replace('12/', '11/')}\r{SHARDS}\r", "loading weights", "12/39 shards"),
        ("Loading safetensors using Fastsafetensor loader:  40% Completed | 2/5", "loading weights", "40%"),
        ("INFO [backends.py:9] Dynamo bytecode transform time: 8.1 s", "compiling", ""),
        ("INFO [kv.py:1] GPU KV cache size: 1,048,576 tokens", "sizing the cache", "1,048,576 tokens"),
        ("Capturing CUDA graphs (decode, FULL):  20%|██   | 7/35 [00:02<00:08]", "capturing graphs", "7/35 graphs"),
        ("(APIServer pid=1) INFO:     Application startup complete.", "serving", ""),
        ("[2026-03-01 10:00:00 TP1] Load weight begin. avail mem=100 GB", "loading weights", ""),
        ("[2026-03-01 10:08:00] INFO:     Application startup complete.", "warming up", ""),
        ("[2026-03-01 10:08:09] The server is fired up and ready to roll!", "serving", ""),
        ("0.00.021.327 I srv    load_model: loading model '/models/demo.gguf'", "loading weights", ""),
        ("0.00.054.061 I srv          main: server is listening on http://127.0.0.1:8123", "serving", ""),
    ],
)
def test_milestones(line, stage, detail):
    assert milestone(line) == Milestone(stage, detail)


@pytest.mark.parametrize(
    "line", ["", "Enforce eager set, disabling torch.compile", "main: HTTP server is listening, hostname: 0.0.0.0"]
)
def test_other_lines_announce_nothing(line):
    assert milestone(line) is None


@given(st.text(max_size=60))
def test_any_prefix_leaves_a_milestone_readable(prefix):
    assert milestone(f"{prefix}. {SHARDS}") == Milestone("loading weights", "12/39 shards")


def advice(spans, engine="vllm", **args):
    phases = [Phase(name=name, start=0, seconds=seconds, rank=rank) for name, seconds, rank in spans]
    return load_time_advice(phases, engine, {key.replace("_", "-"): value for key, value in args.items()})


def test_advice_names_the_slowest_rank_and_its_source():
    weights, compiling = advice([("loading weights", 440, "a"), ("loading weights", 100, "b"), ("compiling", 90, "a")])
    assert (weights.severity, weights.message) == ("info", "Loading the weights took 7 min 20 s.")
    assert "fastsafetensors" in weights.fix and compiling.code == "slow_compile"
    assert all("have not measured" in finding.fix for finding in (weights, compiling))


def test_no_advice_where_it_was_fast_or_taken_or_none_is_known():
    slow = [("loading weights", 440, "a")]
    assert advice([("loading weights", 100, "a"), ("loading weights", 100, "b")]) == []
    assert (
        advice(slow, load_format="instanttensor")
        == advice(slow, "sglang")
        == advice(slow, "llamacpp", no_mmap=True)
        == []
    )
    assert "no-mmap" in advice(slow, "llamacpp")[0].fix
