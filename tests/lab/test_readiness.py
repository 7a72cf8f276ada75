"""The probes against real engines, healthy and made to fail."""

import array
import json
import os
import random
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

import orchestrator
from orchestrator.config.recipe import Recipe
from orchestrator.readiness import expectations_for, read_traffic, take_health_sample
from orchestrator.readiness.client import Client
from orchestrator.readiness.questions import SCHEMA
from orchestrator.readiness.routes import CHAT
from orchestrator.readiness.server import Server
from orchestrator.readiness.stages import run_probes
from orchestrator.readiness.verdict import of_no_use
from tests.lab.rig import engines, wait_for
from tests.lab.rig.shell import stat_fields
from tests.lab.toy.serve import URL, serving, with_template
from tests.readiness.simulator import found

PARSERS = {
    "vllm": {"reasoning-parser": "qwen3", "enable-auto-tool-choice": True, "tool-call-parser": "hermes"},
    "sglang": {"reasoning-parser": "qwen3", "tool-call-parser": "qwen"},
    "llamacpp": {},
}
ONE_AT_A_TIME = {
    "vllm": {"max-num-seqs": 1},
    "sglang": {"max-running-requests": 1},
    # With more clients than HTTP threads it may answer nothing at all, not even how busy it is.
    "llamacpp": {"parallel": 1, "threads-http": 64},
}
SWITCH = "enable_thinking is defined and enable_thinking is false"
KEY = "lab-key"
slow = pytest.mark.slow


def command(*words):
    done = subprocess.run(
        [sys.executable, "-m", "orchestrator", "probe", "127.0.0.1:8000/v1", "--json", *words],
        capture_output=True,
        text=True,
        timeout=600,
    )
    return done.returncode, json.loads(done.stdout)


def off_unless_asked(template):
    return template.replace(SWITCH, "enable_thinking is not defined or not enable_thinking")


@contextmanager
def paused(server, *, keep_front_end):
    """Freeze the processes that compute, as a lost worker would."""
    pids = [int(path.name) for path in Path("/proc").glob("[0-9]*") if in_group(int(path.name), server.pid)]
    if keep_front_end:
        # SGLang's front end has a process of its own that renders its metrics.
        pids = [pid for pid in pids if pid != server.pid and pid not in named(server, "prometheus_client")]

    def send(number):
        for pid in pids:
            os.kill(pid, number)

    def freeze():
        send(signal.SIGSTOP)
        wait_for(lambda: all(has_stopped(pid) for pid in pids), "the processes to stop")
        if not holds_up_the_front_end(pids):
            return True
        send(signal.SIGCONT)
        return False

    try:
        wait_for(freeze, "a freeze that leaves the front end free")
        yield
    finally:
        send(signal.SIGCONT)


def has_stopped(pid):
    return stat_fields(pid)[0] in "TZ"


def holds_up_the_front_end(pids):
    """SGLang's scheduler locks a file to publish its load. If it stops just then, its front end soon stops too."""
    return any(
        "sglang_loads_" in file.readlink().name and "WRITE" in Path(f"/proc/{pid}/fdinfo/{file.name}").read_text()
        for pid in pids
        for file in Path(f"/proc/{pid}/fd").iterdir()
    )


def named(server, words):
    """The ids of this server's own processes whose command line has these words."""
    listed = subprocess.run(["pgrep", "--pgroup", str(server.pid), "--full", words], capture_output=True, timeout=30)
    return [int(pid) for pid in listed.stdout.split()]


def in_group(pid, group):
    try:
        return os.getpgid(pid) == group
    except ProcessLookupError:
        return False


def check_that_a_prefill_is_work():
    client = Client(URL, KEY)
    server, seen = Server(client, engine="sglang"), set()
    prompt = [5 + number % 50 for number in range(2000)]
    request = client.start("/v1/completions", {"model": "toy", "prompt": prompt, "max_tokens": 1}, 60)

    def has_ended():
        if read_traffic(URL, KEY, 30).running:
            seen.add(server.activity())
        return request.done.is_set()

    wait_for(has_ended, "the prefill to end")
    assert request.reply.status == 200 and len(seen) > 1
    wait_for(lambda: read_traffic(URL, KEY, 30).under_way == 0, "the server to be idle")


def check_that_our_own_checks_are_no_work(server):
    """Without its detokenizer SGLang computes every request, and answers none."""
    [detokenizer] = named(server, "sglang::detokenizer")
    os.kill(detokenizer, signal.SIGSTOP)
    try:
        first, second = (take_health_sample(URL, "toy", KEY, 3) for _ in range(2))
    finally:
        os.kill(detokenizer, signal.SIGCONT)
    assert not first.generated and first.activity and first.activity == second.activity


@pytest.mark.parametrize("engine", PARSERS)
def test_a_healthy_engine_is_ready_until_it_is_frozen(engine, tmp_path):
    own = {}
    if engine == "sglang":
        own = {"enable-strict-thinking": True, "enable-metrics": True, "chunked-prefill-size": 32}
    open_route = ["warning route_without_key"] * (engine == "vllm")
    with serving(engine, tmp_path, PARSERS[engine] | own | {"api-key": KEY}) as server:
        readiness = orchestrator.probe(
            URL,
            model="toy",
            api_key=KEY,
            thinking="on",
            require="schema,tools,switch",
            reasoning_budget=100,
            sampling={"top_k": 5},
            schemas=[{"ask": "What is the capital of France?", "json_schema": SCHEMA}],
            questions=[{"ask": "What is the capital of Italy?", "expect": "Rome"}],
            long_prompt=400,
            min_tokens_per_second=0.01,
        )
        assert (readiness.verdict, readiness.engine, found(readiness)) == ("ready", engine, open_route)
        assert found(orchestrator.probe(URL, api_key="another")) == ["error unauthorized"]
        assert found(orchestrator.probe(URL, api_key=KEY, model="glm")) == ["error wrong_model"]
        thinking = orchestrator.probe(URL, api_key=KEY, thinking="off")
        assert found(thinking) == ["error thinking_default_wrong", *open_route]
        if engine != "llamacpp":  # It takes any value.
            rejected = orchestrator.probe(URL, api_key=KEY, sampling={"top_k": 5, "top_p": 7})
            assert found(rejected) == ["error request_rejected", *open_route]
            assert "rejects `top_p`." in rejected.findings[0].message
        assert take_health_sample(URL, "toy", KEY, 120).generated
        if engine == "sglang":
            check_that_a_prefill_is_work()
            check_that_our_own_checks_are_no_work(server)

        with paused(server, keep_front_end=engine != "llamacpp"):
            hung = orchestrator.probe(URL, api_key=KEY, timeout=3)
            first, second = (take_health_sample(URL, "toy", KEY, 2) for _ in range(2))
        assert found(hung) == ["error generation_hung"]
        assert of_no_use(hung)
        assert (first.reachable, first.generated, first.refused) == (True, False, False)
        assert first.activity == second.activity
        assert first.activity or engine == "llamacpp"


def test_the_budget_incident(tmp_path):
    with serving("llamacpp", tmp_path):
        code, report = command("--budget", "40", "--require", "schema")
        assert (code, [finding["code"] for finding in report["findings"]]) == (0, ["budget_exhausted"])
        arms = next(probe["arms"] for probe in report["probes"] if probe["arms"])
        assert [(arm["arm"], arm["finish_reason"], arm["content"]) for arm in arms] == [
            ("40 tokens", "length", ""),
            ("640 tokens", "stop", "9"),
            ("40 tokens, thinking off", "stop", "9"),
        ]
        code, report = command("--budget", "40:40", "--require", "schema")
        assert (code, [finding["code"] for finding in report["findings"]]) == (3, ["budget_exhausted"])
        assert "schema_ignored" not in json.dumps(report)


@pytest.mark.parametrize("engine", ["sglang", pytest.param("vllm", marks=slow)])
def test_the_leak_incident(engine, tmp_path):
    with serving(engine, tmp_path):
        readiness = orchestrator.probe(URL, thinking="on")
    tools = "tool_call_unparsed" if engine == "sglang" else "request_rejected"
    assert found(readiness) == ["error reasoning_leaked", f"warning {tools}"]
    assert "--reasoning-parser" in readiness.findings[0].fix
    assert "--tool-call-parser" in readiness.findings[1].fix


def test_the_default_thinking_incident(tmp_path):
    def defaults_to_off(template):
        return "{%- if enable_thinking is not defined %}{%- set enable_thinking = false %}{%- endif %}\n" + template

    env = {"SGLANG_DEFAULT_THINKING": "true"}
    recipe = Recipe(version=1, engine="sglang", model="/toy", args=PARSERS["sglang"], env=env)
    with serving("sglang", tmp_path, recipe.args, model=with_template(tmp_path, defaults_to_off), env=env):
        readiness = run_probes(URL, expectations_for(recipe, "toy"))
    assert found(readiness) == ["error thinking_default_wrong"]
    assert "Asking for thinking on works" in readiness.findings[0].message
    assert not of_no_use(readiness)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@slow
def test_template_off_and_parser_on(engine, tmp_path):
    with serving(engine, tmp_path, PARSERS[engine], model=with_template(tmp_path, off_unless_asked)):
        readiness = orchestrator.probe(URL)
    assert [finding for finding in found(readiness) if not finding.startswith("info")] == ["error answer_in_reasoning"]


@slow
def test_wrong_parsers(tmp_path):
    with serving(
        "vllm", tmp_path, PARSERS["vllm"] | {"reasoning-parser": "deepseek_r1", "tool-call-parser": "pythonic"}
    ):
        readiness = orchestrator.probe(URL, require="tools,switch")
    assert [finding for finding in found(readiness) if not finding.startswith("info")] == [
        "error answer_in_reasoning",
        "error tool_call_unparsed",
        "warning reasoning_tokens_unreported",
    ]


@pytest.mark.parametrize("model", ["toy", "smollm"])
@slow
def test_random_weights(model, tmp_path):
    folder, args = (engines.TOY, PARSERS["vllm"]) if model == "toy" else (engines.smollm(), {"max-model-len": 2048})
    with serving("vllm", tmp_path, args | {"load-format": "dummy"}, model=folder):
        readiness = orchestrator.probe(URL, budget=128)
    assert found(readiness) == ["error garbage_output"]
    assert of_no_use(readiness)


def test_shuffled_weights_that_trip_llamacpps_parser(tmp_path):
    whole = (engines.TOY / "toy.gguf").read_bytes()
    start = len(whole) - 1_800_000  # All but the header and the first few embeddings.
    weights = array.array("f", whole[start:])
    random.Random(0).shuffle(weights)
    (tmp_path / "toy.gguf").write_bytes(whole[:start] + weights.tobytes())
    with serving("llamacpp", tmp_path, {"seed": 1}, model=tmp_path):
        readiness = orchestrator.probe(URL, budget=128)
    assert found(readiness) == ["error garbage_output"], readiness.findings


@slow
def test_a_real_weak_model_that_does_not_think(tmp_path):
    with serving("vllm", tmp_path, {"max-model-len": 2048}, model=engines.smollm()):
        readiness = orchestrator.probe(URL)
    assert readiness.ready, readiness.findings


@pytest.mark.parametrize(("form", "unannounced"), [("none", ["error reasoning_leaked"]), ("deepseek-legacy", [])])
def test_inline_reasoning_on_purpose(form, unannounced, tmp_path):
    recipe = Recipe(version=1, engine="llamacpp", model="/toy.gguf", args={"reasoning-format": form})
    with serving("llamacpp", tmp_path, recipe.args):
        assert run_probes(URL, expectations_for(recipe, "toy")).ready
        assert found(orchestrator.probe(URL))[:1] == unannounced


@pytest.mark.parametrize("args", [{"reasoning-budget": "12"}, {"reasoning": "off"}], ids=str)
def test_a_server_that_limits_thinking(args, tmp_path):
    recipe = Recipe(version=1, engine="llamacpp", model="/toy.gguf", args=args)
    with serving("llamacpp", tmp_path, args):
        readiness = run_probes(URL, expectations_for(recipe, "toy"))
    assert readiness.ready, readiness.findings


def test_a_budget_of_zero_that_this_build_does_not_enforce(tmp_path):
    recipe = Recipe(version=1, engine="llamacpp", model="/toy.gguf", args={"reasoning-budget": "0"})
    with serving("llamacpp", tmp_path, recipe.args):
        readiness = run_probes(URL, expectations_for(recipe, "toy"))
    assert found(readiness) == ["error thinking_default_wrong"]
    assert "--reasoning off" in readiness.findings[0].fix


def test_an_embedding_server(tmp_path):
    with serving("llamacpp", tmp_path, {"embeddings": True, "pooling": "mean"}):
        readiness = orchestrator.probe(URL, task="embed")
        assert take_health_sample(URL, "toy", None, 60).generated
    assert (readiness.verdict, [probe.name for probe in readiness.probes]) == ("ready", ["identity", "embed"])


@pytest.mark.parametrize("engine", ["llamacpp", pytest.param("vllm", marks=slow), pytest.param("sglang", marks=slow)])
def test_a_saturated_server_is_waited_for(engine, tmp_path):
    count = {"messages": [{"role": "user", "content": "Count to 1000."}], "max_tokens": 1500, "ignore_eos": True}
    with serving(engine, tmp_path, PARSERS[engine] | ONE_AT_A_TIME[engine]):
        client, waited = Client(URL), threading.Event()
        server = Server(client, engine=engine)
        assert take_health_sample(URL, "toy", None, 120).generated
        idle = server.activity()
        queue = [client.start(CHAT.path, {"model": "toy", **count}, 60) for _ in range(40)]
        wait_for(lambda: server.activity() != idle, "the queue to start")

        def release():
            waited.wait(8)
            for call in queue:
                call.abandon()

        threading.Thread(target=release, daemon=True).start()
        readiness = orchestrator.probe(URL, timeout=4)
        waited.set()
    assert [finding.message for finding in readiness.findings] == []
    assert readiness.probes[1].exchanges[0].seconds > 4
