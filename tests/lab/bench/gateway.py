"""The gateway's table, beside a direct connection and LiteLLM's proxy, on a paced stand-in engine.

It needs no lab: `python -m tests.lab.bench.gateway` runs it alone, in a network namespace with only loopback.
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from statistics import median

from orchestrator.cluster import gateways
from orchestrator.cluster.outside import Outside
from orchestrator.config.spec import Listening
from orchestrator.records import requests
from orchestrator.records.keys import NamedKey, digest, update_keys
from orchestrator.records.lock import Holder, take_lock
from orchestrator.records.state import State, update_state
from orchestrator.records.store import Request, create_record
from orchestrator.records.team import update_team
from orchestrator.repairs import CHAT, Served
from orchestrator.results import AppliedRepair
from tests.hosts import spec_for
from tests.lab.rig import engines, wait_for
from tests.lab.rig.cache import cached, call
from tests.lab.rig.rootfs import CHECKOUT
from tests.lab.rig.shell import stat_fields

LITELLM = "litellm[proxy]==1.108.22"
PORTS = {"direct": 8000, "gateway": 4000, "LiteLLM": 4001}
PROXIES = ("gateway", "LiteLLM")
KEY, INVENTORY_KEY = "sk-bench", "sk-the-inventorys"
SCALE = float(os.environ.get("BENCH_SCALE", "1"))
CHUNKS_A_SECOND, HELD, HELD_BYTES, SECOND_ENGINE_PORT = 50, 200, 100_000, 8001
REPAIRS = (
    "system_in_place",
    "effort",
    "tool_references",
    "tool_images",
    "hosted_tools",
    "call_arguments",
    "output_limit",
)
REMINDER = {"role": "system", "content": "Keep to the plan."}
SOURCE_FILE = 'def greet(name):\n    return "Hello, " + name  # Ünï\n' * 32
WITH_ITS_PEAK = """
import atexit, sys
from orchestrator.cli import main
atexit.register(lambda: print(*(line for line in open("/proc/self/status") if "VmHWM" in line), file=sys.stderr))
main()
"""


def litellm():
    def build(folder):
        uv = engines.tools() / "bin/uv"
        call(uv, "venv", "--python", sys.executable, folder)
        call(uv, "pip", "install", "--python", folder / "bin/python", LITELLM)

    return cached("litellm", LITELLM, build) / "bin/litellm"


def history(size):
    turn = [*({"role": role, "content": SOURCE_FILE} for role in ("assistant", "user")), REMINDER]
    return turn * round(size / len(json.dumps(turn)))


def request(who, text="Hello", **fields):
    """It needs a repair, and through a proxy it asks for an alias, so that the name must be rewritten."""
    chat = {"model": "toy" if who == "direct" else "coder", "messages": [{"role": "user", "content": text}, REMINDER]}
    body = json.dumps(chat | {"stream": True, "pace": 0, **fields})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: bench\r\nauthorization: Bearer {KEY}\r\n"
    return f"{head}content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()


async def ask(who, sent, times=1):
    """On one connection. Gives when each request was sent, brought its first word and ended, and its words."""
    reader, writer = await asyncio.open_connection("127.0.0.1", PORTS[who])
    results = []
    for _ in range(times):
        began, first, reply = time.monotonic(), None, bytearray()
        writer.write(sent)
        while not reply.endswith(b"\r\n0\r\n\r\n"):
            reply += (chunk := await reader.read(65536))
            assert chunk and reply.startswith(b"HTTP/1.1 200"), reply
            first = first or (time.monotonic() if b"good" in reply else None)
        results.append((began, first, time.monotonic(), reply.count(b"good")))
    writer.close()
    return results


async def together(count, who, sent, times=1):
    return [one for some in await asyncio.gather(*(ask(who, sent, times) for _ in range(count))) for one in some]


def cpu_seconds(pid):
    fields = stat_fields(pid)
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def megabytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def first_token(title, target, times, **fields):
    """The three take turns, so that a change in the machine's load falls on all."""
    taken = {who: [] for who in PORTS}
    for _ in range(10):
        for who, delays in taken.items():
            results = asyncio.run(ask(who, request(who, **fields), 1 + max(1, round(times / 10 * SCALE))))
            delays += [1000 * (first - began) for began, first, *_ in results[1:]]
    direct, ours, theirs = map(median, taken.values())
    return title, f"{ours - direct:.1f} ms", f"{theirs - direct:.1f} ms", target


def streams(pids, count, seconds):
    rates, cores, words = {}, {}, round(seconds * CHUNKS_A_SECOND * SCALE)
    for who, pid in pids.items():
        sent = request(who, words=words, pace=1 / CHUNKS_A_SECOND)
        began, spent = time.monotonic(), cpu_seconds(pid)
        results = asyncio.run(together(count, who, sent))
        assert {heard for *_, heard in results} == {words}, f"{who} cut a stream"
        rates[who] = sum(words / (end - start) for start, _, end, _ in results)
        cores[who] = (cpu_seconds(pid) - spent) / (time.monotonic() - began)
    title = f"{count} streams of {CHUNKS_A_SECOND} chunks a second"
    shares = (f"{rates[who] / rates['direct']:.3f} x" if who in pids else "" for who in PROXIES)
    yield f"{title}, against the direct rate", *shares, "0.98 x"
    used = (f"{cores[who]:.2f}" if who in pids else "" for who in PROXIES)
    yield "Cores used for them", *used, "0.5" if count == 64 else ""


def pause_for_a_large_request():
    """The large ones go to a second engine, so that reading them does not hold up the first."""
    large = request("gateway", model="second", messages=history(20_000_000))

    def send_large():
        for _ in range(3):
            with socket.create_connection(("127.0.0.1", PORTS["gateway"]), 120) as line:
                line.sendall(large)
                assert line.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"

    command = (sys.executable, "-m", "tests.gateway.engine", SECOND_ENGINE_PORT)
    with running(*command), take_lock("second", Holder(user="bench", doing="measuring")), ThreadPoolExecutor() as pool:
        wait_for(lambda: is_listening(SECOND_ENGINE_PORT), "the second engine")
        deploy("second", SECOND_ENGINE_PORT)
        with socket.create_connection(("127.0.0.1", PORTS["gateway"]), 120) as stream:
            stream.sendall(request("gateway", words=20_000, pace=0.004))
            stream.recv(65536)
            sending, heard = pool.submit(send_large), [time.monotonic()]
            while not sending.done():
                assert stream.recv(65536)
                heard.append(time.monotonic())
            sending.result()
    longest = max(later - earlier for earlier, later in pairwise(heard))
    figures = f"{1000 * longest:.0f} ms; {(heard[-1] - heard[0]) / 3:.2f} s"
    return "A stream's longest pause while three requests of 20 MB are repaired; the time of each", figures, "", "50 ms"


def set_verdict(verdict):
    update_state(State.changed, "toy", verdict=verdict)


def memory_and_release(pids):
    pid, count = pids["gateway"], round(12_500 * SCALE)
    asyncio.run(together(8, "gateway", request("gateway", words=1), count))
    after, theirs = megabytes(pid), megabytes(pids["LiteLLM"])

    async def hold():
        set_verdict(None)
        held = asyncio.create_task(together(HELD, "gateway", request("gateway", "x" * HELD_BYTES)))
        await asyncio.to_thread(wait_for, lambda: gateways.held_requests().total() == HELD, "the held requests")
        size = megabytes(pid)
        set_verdict("ready")
        began = time.monotonic()
        return size, [first - began for _, first, *_ in await held]

    holding, waits = asyncio.run(hold())
    # LiteLLM has had only the requests of the rows above, and holds none.
    yield f"Resident memory after {8 * count:,} requests", f"{after:.0f} MB", f"{theirs:.0f} MB, after fewer", "60 MB"
    bodies = HELD * HELD_BYTES / 1e6
    yield f"The same with {HELD} held, of {bodies:.0f} MB in all", f"{holding:.0f} MB", "", f"{60 + bodies:.0f} MB"
    waited = f"{min(waits):.2f} s; {max(waits):.2f} s"
    yield "From the verdict to the first token of the first of those; of the last", waited, "", "1 s"


def reading_the_log(folder):
    """With a million requests over 30 days, so about 1,400 in the last hour."""
    gateways.stop()
    requests.log_file().unlink()
    count, now = round(requests.KEPT_REQUESTS * SCALE), time.time()
    line = requests.Line(
        0, "bench", "coder", "toy", "/v1/chat/completions", 200, 0, 0.25, 3.5, 9000, 8000, 200, 1, None
    )
    for start in range(0, count, 10_000):
        ages = range(count - start, count - start - 10_000, -1)
        requests.append([line._replace(time=now - age * 30 * 86400 / count) for age in ages])
    yield f"The log with {count:,} requests", f"{requests.log_file().stat().st_size / 1e6:.0f} MB", "", "bounded"
    (folder / "here.yaml").write_text(json.dumps({"version": 1, "nodes": [{"name": "a"}]}))
    for words in ("keys", "logs --requests --since 1h"):
        command = [sys.executable, "-c", WITH_ITS_PEAK, *words.split(), "-i", folder / "here.yaml"]
        taken = []
        for _ in range(5):
            began = time.monotonic()
            done = subprocess.run(command, capture_output=True, text=True, check=True)
            taken.append(time.monotonic() - began)
        peak = int(done.stderr.split()[-2]) / 1000
        yield f"`{words}` on the head, with those", f"{median(taken):.2f} s, {peak:.0f} MB", "", "1 s, flat"


@contextmanager
def running(*words, **variables):
    quiet = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, words)), env=os.environ | variables, **quiet) as process:
        try:
            yield process
        finally:
            process.kill()


def is_listening(port):
    with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port), 10):
        return True


def deploy(name, port, **recipe):
    """Records a server that runs already as one that has passed, with the repairs that a strict template calls for."""
    inventory = {"gateway": {"port": PORTS["gateway"]}, "api_key": "KEY"}
    spec = spec_for(name, inventory=inventory, addresses=[None], port=PORTS["gateway"], model="toy", **recipe)
    spec = spec.model_copy(update={"placed": Listening(port=port, key_name="KEY")})
    record = create_record(Request(trigger="up", user="bench", started=datetime.now(UTC)), spec, {"KEY": INVENTORY_KEY})
    update_team(lambda team: team.after(record.number, record.request(), spec.inventory, record.secrets()))
    repairs = tuple(AppliedRepair(name=one) for one in REPAIRS)
    served = Served(context=262_144, efforts={CHAT: ("low", "medium", "xhigh")}, sees_images=False)
    update_state(
        State.changed, name, wanted=True, current=record.number, verdict="ready", repairs=repairs, served=served
    )


@contextmanager
def proxies(program, folder):
    """Puts the gateway and LiteLLM in front of the server on port 8000, as `coder`. Gives their processes' ids."""
    with ExitStack() as stack:
        os.environ.update(HOME=str(folder), ORCHESTRATE_STATE=str(folder / "state"))
        model = {"model": "hosted_vllm/toy", "api_base": "http://127.0.0.1:8000/v1", "api_key": KEY}
        config = {"model_list": [{"model_name": "coder", "litellm_params": model}]}
        (folder / "litellm.yaml").write_text(json.dumps(config | {"general_settings": {"master_key": KEY}}))
        flags = ("--config", folder / "litellm.yaml", "--host", "127.0.0.1", "--port", 4001, "--telemetry", "False")
        theirs = stack.enter_context(running(program, *flags, LITELLM_LOCAL_MODEL_COST_MAP="True", LITELLM_LOG="ERROR"))

        stack.enter_context(take_lock("toy", Holder(user="bench", doing="measuring")))
        deploy("toy", PORTS["direct"], aliases=["coder"])
        update_keys(lambda _: {"bench": NamedKey(digest=digest(KEY.encode()), added=datetime.now(UTC), by="bench")})
        stack.callback(gateways.stop)
        assert not Outside().keep_the_gateway_running(upgrade=True)
        print("bench: waiting for LiteLLM, which takes a minute on a busy machine", file=sys.stderr, flush=True)
        wait_for(lambda: theirs.poll() is not None or all(map(is_listening, PORTS.values())), "LiteLLM", 300)
        assert theirs.poll() is None, "LiteLLM has ended"
        yield {"gateway": gateways.active().pid, "LiteLLM": theirs.pid}


def measure(program):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        engine = stack.enter_context(running(sys.executable, "-m", "tests.gateway.engine", PORTS["direct"]))
        pids = {"direct": engine.pid} | stack.enter_context(proxies(program, folder))
        title = "Added to the first token, median, for a request of 4 kB"
        yield first_token(title, "1.5 ms, and a third of LiteLLM's", 300, text="word " * 800)
        title = "The same for an agent's history of 500 kB"
        yield first_token(title, "A third of LiteLLM's", 100, messages=history(500_000))
        yield from streams(pids, 64, seconds=5)
        yield from memory_and_release(pids)
        # LiteLLM would take several minutes over them.
        yield from streams({who: pids[who] for who in ("direct", "gateway")}, 512, seconds=20)
        yield "Resident memory after those", f"{megabytes(pids['gateway']):.0f} MB", "", ""
        yield pause_for_a_large_request()
        yield from reading_the_log(folder)


def run_isolated(module, program):
    """Runs a module of the benchmark where there is only loopback."""
    isolated = ["unshare", "--net", *(["--user", "--map-root-user"] if os.geteuid() else [])]
    inner = ["sh", "-ec", 'ip link set lo up; exec "$@"', "sh", sys.executable, "-m", module, program]
    return subprocess.run([*isolated, *inner], cwd=CHECKOUT).returncode


def run_alone():
    return run_isolated(__spec__.name, litellm())


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(run_alone())
    print("| Measure | The gateway | LiteLLM | Target |\n|---|---|---|---|", flush=True)
    for row in measure(sys.argv[1]):
        print(f"| {' | '.join(row)} |", flush=True)
