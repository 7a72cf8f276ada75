"""The contenders. Each is a command on the laptop that brings the same engine up."""

import json
import shlex
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from tests.lab.rig import engines, recipes

HERE = Path(__file__).parent


@dataclass
class Timing:
    first_token: float
    finished: float
    logins: int
    """On the node that saw the most."""


def engine_flags(lab, kind):
    return engines.flags(recipes.recipe(kind, len(lab.nodes))["args"])


def floor(lab, kind):
    """One hand-written `docker run` per node, all at once."""
    commands = []
    for node in lab.nodes:
        run = "docker run -d --init --gpus all --network host --ipc host -v /srv/models:/srv/models:ro"
        run += f" -e VLLM_HOST_IP={node.interconnect} -e GLOO_SOCKET_IFNAME=enp1s0f1np1 --entrypoint vllm lab/{kind}"
        run += f" serve {recipes.MODEL} {shlex.join(engine_flags(lab, kind))} --distributed-executor-backend mp"
        run += f" --nnodes {len(lab.nodes)} --node-rank {node.index} --master-addr {lab.head.interconnect}"
        commands.append(shlex.join(["ssh", node.name, run + (" --headless" if node.index else " --port 8000")]))
    return " & ".join(commands) + " & wait"


def ours(lab, kind):
    lab.inventory()
    lab.recipe(kind, kind)
    return f"ORCHESTRATE_WHEELS={lab.wheels()} orchestrate up {kind}"


def sparkrun(lab, kind):
    """None unless it is on the PATH. It is kept offline, with its telemetry off."""
    if not (program := shutil.which("sparkrun")):
        return None
    recipe = {
        "model": recipes.MODEL,
        "runtime": "vllm",
        "container": f"lab/{kind}",
        "min_nodes": 2,
        "defaults": {"tensor_parallel": 2, "port": 8000},
        "env": {"VLLM_HOST_IP": "{launch.node_host}", "GLOO_SOCKET_IFNAME": "enp1s0f1np1"},
        "distribution_config": {"containers": {"enabled": False}},
        "command": f"vllm serve {recipes.MODEL} --host 0.0.0.0 --port 8000 {shlex.join(engine_flags(lab, kind))}",
    }
    (lab.controller.work / "theirs.yaml").write_text(json.dumps(recipe))
    config = lab.controller.home / ".config/sparkrun"
    config.mkdir(parents=True, exist_ok=True)
    (config / "registries.yaml").write_text("config_version: 1\nregistries: []\n")
    (config / "config.yaml").write_text("ssh: {user: ops}\n")
    hosts = ",".join(node.interconnect for node in lab.nodes)
    routes = "".join(f"Host {node.interconnect}\n    HostName {node.name}\n" for node in lab.nodes)
    ssh = lab.controller.home / ".ssh/config"
    ssh.write_text(routes + ssh.read_text())
    quiet = "SPARKRUN_NO_TELEMETRY=1 SPARKRUN_NO_DEFAULT_PLUGINS=1 HF_HUB_OFFLINE=1"
    return (
        f"{quiet} {program} run ./theirs.yaml --hosts {hosts} --offline --no-auto-detect --no-sync-tuning --no-follow"
    )


def clear(lab):
    lab.orchestrate("down", check=True)
    lab.each(lambda node: node.run("docker ps -aq | xargs -r docker rm --force"))


def timed(lab, command):
    logins = lab.each(lambda node: node.ssh_logins())
    with lab.controller.popen([sys.executable, HERE / "first_token.py"]) as clock:
        began = time.time()
        try:
            lab.controller.run(command, timeout=900)
        except BaseException:
            clock.kill()
            raise
        finished, first_token = time.time(), float(clock.communicate()[0])
    most = max(node.ssh_logins() - before for node, before in zip(lab.nodes, logins, strict=True))
    clear(lab)
    return Timing(first_token - began, max(finished, first_token) - began, most)


def alternate(lab, kind, rounds, *others):
    """Every contender in turn, in reverse every other round, after one unmeasured `up` that makes the recipe known."""
    commands = {launcher.__name__: launcher(lab, kind) for launcher in (floor, ours, *others)}
    timed(lab, commands["ours"])
    timings = {name: [] for name, command in commands.items() if command}
    for turn in range(rounds):
        for name in reversed(timings) if turn % 2 else timings:
            timings[name].append(timed(lab, commands[name]))
            print(f"  {kind}, {name}: {timings[name][-1]}", file=sys.stderr, flush=True)
    return timings
