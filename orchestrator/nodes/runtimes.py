"""The two ways to hold a rank, Docker and a supervised process, as commands. Nothing here runs one."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from orchestrator.config.recipe import Container
from orchestrator.nodes.facts import Facts, Runtime
from orchestrator.nodes.shell import script_source

CONTAINER_FOLDER = "/orchestrate"
# vLLM ignores SIGTERM while it loads, so a longer grace is only a longer wait.
_GRACE_SECONDS = "3"
_ULIMITS = {"memlock": "-1", "stack": "67108864", "nofile": "1048576"}


class Mount(NamedTuple):
    source: str
    target: str
    read_only: bool

    def option(self) -> str:
        """Docker reads it as CSV, which unlike `--volume` can carry any path."""
        fields = ["type=bind", f"source={self.source}", f"target={self.target}", *(["readonly"] * self.read_only)]
        return ",".join('"' + text.replace('"', '""') + '"' if set(text) & set(',"\r\n') else text for text in fields)


def docker_options(
    container: Container, gpus: str, facts: Facts, mounts: Sequence[Mount], volumes: Sequence[str]
) -> list[str]:
    """What shapes the world inside a rank's container. `gpus` is `all`, indices, or empty for none."""
    options = ["--init", "--network", "host", "--ipc", container.ipc, "--pull", "never"]
    if gpus:
        # Docker reads this value as CSV, so a list needs quotes of its own.
        options += ["--gpus", gpus if gpus == "all" else f'"device={gpus}"']
    # systemd takes back what only NVIDIA's hook granted whenever it reloads. A GPU's index does not say which file is
    # its own, so a rank with some of the GPUs gets none named.
    gpu_files = facts.gpu_files if gpus == "all" else ()
    devices = (*(["/dev/infiniband"] if facts.rdma_files else []), *gpu_files, *container.devices)
    claimed = {target.rstrip("/") for volume in volumes for target in volume.split(":")[1:2]}
    repeated = {
        "--ulimit": [f"{name}={value}" for name, value in (_ULIMITS | container.ulimits).items()],
        "--cap-add": ("IPC_LOCK", *container.cap_add),
        "--device": devices,
        "--security-opt": container.security_opt,
        "--mount": [mount.option() for mount in mounts if mount.target not in claimed],
        "--volume": volumes,
    }
    options += [word for flag, values in repeated.items() for value in dict.fromkeys(values) for word in (flag, value)]
    single = {
        "--workdir": container.workdir,
        "--user": container.user,
        "--shm-size": container.shm_size,
        "--memory": container.memory,
    }
    options += [word for flag, value in single.items() if value for word in (flag, str(value))]
    return [*options, *(["--privileged"] if container.privileged else [])]


def docker_run(
    name: str,
    image: str,
    options: Sequence[str],
    environment: Mapping[str, str],
    labels: Mapping[str, str],
    *,
    detach: bool = True,
) -> list[str]:
    return [
        *("docker", "run", "--detach" if detach else "--rm", "--name", name, "--restart", "no", "--no-healthcheck"),
        *("--log-driver", "json-file", "--log-opt", "max-size=256m", "--log-opt", "max-file=4"),
        *options,
        *(word for key, value in labels.items() for word in ("--label", f"{key}={value}")),
        *(word for key, value in environment.items() for word in ("--env", f"{key}={value}")),
        *("--entrypoint", "bash", image, f"{CONTAINER_FOLDER}/entry.sh"),
    ]


def supervised_run(folder: str) -> list[str]:
    return ["python3", "-IS", f"{folder}/supervise.py", folder]


def supervised_files(environment: Mapping[str, str], labels: Mapping[str, str]) -> dict[str, str]:
    supervisor = script_source("supervise")
    return {"supervise.py": supervisor, "environment.json": json.dumps(environment), "labels": json.dumps(labels)}


def log_command(runtime: Runtime, handle: str, *, follow: bool, lines: int | None = None) -> list[str]:
    """With `follow`, the command ends when the rank does."""
    if runtime == "docker":
        return ["docker", "logs", *(["--follow"] if follow else []), "--tail", str(lines or "all"), handle]
    tail = ["-n", str(lines or "+1")]
    if not follow:
        return ["tail", *tail, f"{handle}/log"]
    return ["sh", "-c", 'read -r pid _ <"$0/pid"; exec tail "$@" -s 0.1 --pid="$pid" -f "$0/log"', handle, *tail]


def exec_command(runtime: Runtime, handle: str, script: str) -> list[str]:
    return [*(["docker", "exec", handle] if runtime == "docker" else []), "bash", "-c", script]


def stop_steps(runtime: Runtime, handle: str, folder: str) -> list[list[object]]:
    """Steps for the `stop` script that end a rank and remove every trace of it, its secrets included."""
    if runtime == "process":
        return [["end_supervised", handle], ["remove", handle]]
    return [
        ["run", ["docker", "stop", "-t", _GRACE_SECONDS, handle]],
        ["run", ["docker", "rm", "--force", "--volumes", handle]],
        ["remove", folder],
    ]


def rank_folder(state: str, node: str, deployment: str, rank: str) -> str:
    return f"{state}/ranks/{node}/{deployment}.{rank}"
