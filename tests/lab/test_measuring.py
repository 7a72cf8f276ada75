"""`bench` against real engines, and against llama-benchy."""

import hashlib
import json
import os
import subprocess
from collections import Counter, defaultdict
from contextlib import contextmanager
from statistics import fmean, median

import pytest

from orchestrator.bench.run import measure
from orchestrator.bench.workload import Workload, prose
from orchestrator.readiness.client import Client
from orchestrator.readiness.server import Metrics
from orchestrator.records.bench import Spread
from orchestrator.reports.speed import compare, judge
from tests.bench import engine as paced
from tests.lab.rig import engines
from tests.lab.toy.serve import URL, only_loopback, serving
from tests.readiness.simulator import Raw

pytestmark = pytest.mark.slow
ROUNDS, RUNS = 11, 5
THINKING = {
    "vllm": {"reasoning-parser": "qwen3"},
    "sglang": {"reasoning-parser": "qwen3", "enable-metrics": True},
    "llamacpp": {"metrics": True},
}
THEIRS = {
    "prefill_tokens_per_second": ("pp_throughput", 1),
    "decode_tokens_per_second": ("tg_req_throughput", 1),
    "total_decode_tokens_per_second": ("tg_throughput", 1),
    "first_token_seconds": ("e2e_ttft", 0.001),
}


def ours(url=URL, **workload):
    return measure(url, None, Workload(**workload), lambda event: None)


def prefix_cache(count):
    metrics = Client(URL).fetch("/metrics", timeout=30).document
    return Metrics(metrics).by_replica(f"vllm:prefix_cache_{count}_total", "engine")["0"]


def llama_benchy(installed, home, url, *words):
    """Its rows. It finds the book in its own cache, and the tokenizer in the model's folder."""
    book = home / ".cache/llama-benchy" / f"{hashlib.md5(b'book').hexdigest()}.txt"
    book.parent.mkdir(parents=True)
    book.write_text(prose(200_000, 99))
    command = [engines.vllm() / "bin/python", "-m", "llama_benchy", "--base-url", f"{url}/v1", "--model", "toy"]
    command += ["--tokenizer", engines.TOY, "--book-url", "book", "--skip-coherence", "--exact-tg", *words]
    command += ["--runs", str(RUNS), "--format", "json", "--save-result", home / "result.json"]
    env = {"HOME": str(home), "PYTHONPATH": str(installed), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((home / "result.json").read_text())["benchmarks"]


def side_by_side(own, theirs):
    """Each figure's place, and its spread by us and by llama-benchy."""
    for row in theirs:
        depth, at_once = row["context_size"], row["concurrency"]
        for name, (key, unit) in THEIRS.items():
            values = [value * unit for value in row[key]["values"]]
            each = len(values) // RUNS
            other = Spread.of([fmean(values[start : start + each]) for start in range(0, len(values), each)])
            yield (depth, at_once, name), getattr(own.row(depth, at_once), name), other


@contextmanager
def vllm_apart_from_its_clients(folder):
    """Serve the toy on every core but one, and keep that one for this thread and what it starts.

    The toy writes a token in 2 ms. On a shared core, a client's reading of each token slows the writing of the next.
    """
    cores = os.sched_getaffinity(0)
    for_clients = {min(cores)}
    os.sched_setaffinity(0, cores - for_clients)
    try:
        with serving("vllm", folder, THINKING["vllm"]):
            os.sched_setaffinity(0, for_clients)
            yield
    finally:
        os.sched_setaffinity(0, cores)


def test_it_agrees_with_llama_benchy_and_with_itself(tmp_path):
    """A shared CPU can halve its speed for a while, which spoils a round. So each figure is judged by most rounds."""
    installed = engines.llama_benchy()
    workload = {"depths": (0, 1024), "concurrencies": (1, 2), "runs": RUNS}
    words = "--depth", "0", "1024", "--concurrency", "1", "2"
    ratios, apart, changed = defaultdict(list), Counter(), Counter()
    with vllm_apart_from_its_clients(tmp_path):
        for number in range(ROUNDS):
            hits, asked = prefix_cache("hits"), prefix_cache("queries")
            before = ours(**workload)
            assert prefix_cache("hits") == hits and prefix_cache("queries") > asked
            theirs = llama_benchy(installed, tmp_path / str(number), URL, *words)
            after = ours(**workload)
            assert before.findings == after.findings == () and len(theirs) == len(before.rows) == 4
            for place, own, other in side_by_side(before, theirs):
                print(number, *place, own, "|", other)
                ratios[place].append(own.median / other.median)
                apart[place] += judge(own, other, more_is_faster=True) != "noise"
            for one in compare(before, after):
                changed[one.depth, one.concurrency, one.name] += one.change != "noise"
    print("apart:", +apart, "changed:", +changed)
    print("ours over theirs:", {place: round(median(found), 2) for place, found in ratios.items()})
    assert max(apart.values()) < ROUNDS / 2 and max(changed.values()) < ROUNDS / 2
    # One stray run widens a range enough to hide any gap.
    assert {place: found for place, found in ratios.items() if not 1 / 1.5 < median(found) < 1.5} == {}


def test_both_tools_read_the_same_speeds_from_a_paced_server_with_four_tokens_a_chunk(tmp_path):
    """A real engine on a shared CPU is too noisy to show a small difference between the two definitions."""
    installed = engines.llama_benchy()

    def behave(body):
        # llama-benchy takes the size that it aimed at if the server's count is far from it, so all count as that.
        stream = {"chunks": (4,) * 8, "counts": "ids", "field": "reasoning", "pace": (1 / 2048, 0.16)}
        counted = Raw({"usage": {"prompt_tokens": 30}}, headers={"Content-Type": "application/json"})
        return stream | {"read": 2048 if paced.prompt_tokens(body) > 400 else None} if body.get("stream") else counted

    with only_loopback(), paced.engine(behave) as server:
        (own,), (theirs,) = ours(server.url, depths=(0,), runs=RUNS).rows, llama_benchy(installed, tmp_path, server.url)
    for name, (key, unit) in THEIRS.items():
        print(name, getattr(own, name).median, "|", median(theirs[key]["values"]) * unit)
        assert getattr(own, name).median == pytest.approx(median(theirs[key]["values"]) * unit, rel=0.05)


@pytest.mark.parametrize("engine", ["sglang", "llamacpp"])
def test_the_other_engines_are_measured_and_not_taken_for_busy(engine, tmp_path):
    with serving(engine, tmp_path, THINKING[engine]):
        result = ours(depths=(0, 1024), runs=1)
    assert (result.engine, len(result.rows), result.findings) == (engine, 2, ())
