"""Recognises the model servers on a node, and who owns each. Being wrong here stops someone's work."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from orchestrator.nodes.facts import Container, Facts, Process, Unit

_PROGRAMS = {
    "llama-server": "llama.cpp",
    "ggml-rpc-server": "llama.cpp",
    "trtllm-serve": "TensorRT-LLM",
    "raylet": "Ray",
    "gcs_server": "Ray",
    "sglang.launch_server": "SGLang",
    "sglang_router.launch_router": "SGLang",
    "vllm.entrypoints.openai.api_server": "vLLM",
    "vllm.entrypoints.api_server": "vLLM",
    "llama_cpp.server": "llama.cpp",
}
_SUBCOMMANDS = {
    ("vllm", "serve"): "vLLM",
    ("vllm.entrypoints.cli.main", "serve"): "vLLM",
    ("sglang", "serve"): "SGLang",
    ("ollama", "runner"): "Ollama",
    ("ray", "start"): "Ray",
}
_WORKER_TITLES = {"VLLM::": "vLLM", "sglang::": "SGLang"}
_RAY_HELPER = re.compile(r"/ray/(autoscaler|dashboard|_private|util/client)/|^ray-dashboard|^ray\.util\.client")
_RAY_SERVING_WORKER = re.compile(r"ray::(IDLE|RayWorker|EngineCore|DPEngineCore|DashboardAgent|RuntimeEnvAgent)")
_SHELLS = frozenset({"sh", "bash", "dash", "zsh"})
# Programs that only start, hold or log another.
_WRAPPERS = _SHELLS | {
    *("env", "sudo", "su", "runuser", "nohup", "setsid", "timeout", "nice", "numactl", "taskset", "uv", "uvx"),
    *("sleep", "tail", "tee", "cat", "tini", "docker-init", "dumb-init", "init", "systemd", "earlyoom", "mpirun"),
    *("docker", "docker-compose", "ollama", "llama-swap", "containerd-shim-runc-v2", "supervise.py"),
}
# Programs that host other people's work, whatever else they may have started.
_HOSTS = re.compile(r"jupyter|ipykernel|sshd|code-server|tmux|screen|cron|supervisord", re.IGNORECASE)


@dataclass(frozen=True)
class Workload:
    """Something to stop as a whole. `unit` and `container` are set only where they hold nothing else."""

    kind: str
    processes: tuple[Process, ...] = ()
    container: Container | None = None
    unit: Unit | None = None

    @property
    def name(self) -> str:
        if owner := self.container or self.unit:
            return owner.name
        return f"{program(self.processes[0].argv)} (pid {self.processes[0].pid})"

    @property
    def pids(self) -> set[int]:
        return {process.pid for process in self.processes}


def _invocation(argv: Sequence[str]) -> Sequence[str]:
    """The command line from the program, script or module on, without an interpreter."""
    if not argv or not re.fullmatch(r"python[\d.]*", posixpath.basename(argv[0])):
        return argv
    rest = list(argv[1:])
    while rest and rest[0].startswith("-") and rest[0] != "-c":
        del rest[: 2 if rest[0] in ("-X", "-W") else 1]
    return rest if rest and rest[0] != "-c" else argv[:1]


def program(argv: Sequence[str]) -> str:
    return posixpath.basename(_invocation(argv)[0]).lstrip("-") if argv else ""


def server_kind(argv: Sequence[str]) -> str | None:
    """Goes by the program alone: `grep vllm serve` and an editor with a script open are not servers."""
    words = _invocation(argv)
    if words and (_RAY_HELPER.search(words[0]) or _RAY_SERVING_WORKER.match(words[0])):
        return "Ray"
    return _PROGRAMS.get(program(argv)) or _SUBCOMMANDS.get((program(argv), words[1] if len(words) > 1 else ""))


def _will_serve(command: Sequence[str]) -> str | None:
    """The server that a unit's or container's command leads to, also from inside `bash -c`."""
    if program(command) not in _WRAPPERS:
        return server_kind(command)
    words = re.split(r"""[\s;&|()'"]+""", " ".join(command))
    kinds = [kind for start in range(len(words)) if (kind := server_kind(words[start : start + 2]))]
    return next((kind for kind in kinds if kind != "Ray"), None)


class ProcessTable:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.by_pid = {process.pid: process for process in facts.processes}
        self._children: dict[int, list[Process]] = {}
        for process in facts.processes:
            self._children.setdefault(process.parent, []).append(process)
        self.containers = [container for container in facts.containers or () if container.active]

    def ancestors(self, process: Process) -> Iterator[Process]:
        while parent := self.by_pid.get(process.parent):
            yield (process := parent)

    def tree(self, pid: int) -> list[Process]:
        found = [self.by_pid[pid]] if pid in self.by_pid else []
        for process in found:
            found += self._children.get(process.pid, ())
        return found

    def container_of(self, process: Process) -> Container | None:
        line = {process.pid, *(ancestor.pid for ancestor in self.ancestors(process))}
        return next((c for c in self.containers if c.id in process.cgroup or c.pid in line), None)

    def in_container(self, container: Container) -> list[Process]:
        below = {process.pid for process in self.tree(container.pid)}
        return [p for p in self.facts.processes if container.id in p.cgroup or p.pid in below]

    def in_unit(self, unit: Unit) -> list[Process]:
        return [p for p in self.facts.processes if unit.cgroup and f"{p.cgroup}/".startswith(f"{unit.cgroup}/")]

    def unit_of(self, process: Process) -> Unit | None:
        """Never a login session, and never the manager of a user's services."""
        units = (unit for unit in self.facts.units or () if not unit.name.startswith("user@"))
        return next((unit for unit in units if unit.cgroup and process.cgroup == unit.cgroup), None)

    def unit_behind(self, container: Container) -> Unit | None:
        """The unit that is attached to this container, and so would start it again."""
        names = {container.name, f"--name={container.name}", container.id, container.id[:12]}
        project = container.labels.get("com.docker.compose.project")
        folder = container.labels.get("com.docker.compose.project.working_dir")
        siblings = [c for c in self.containers if project and c.labels.get("com.docker.compose.project") == project]

        def attached(argv: Sequence[str]) -> bool:
            words = {word.strip("\"';") for argument in argv for word in argument.split()}
            if not any(posixpath.basename(word) in ("docker", "docker-compose") for word in words):
                return False
            if "up" in words:
                return len(siblings) == 1 and any(project == w or (folder and w.startswith(folder)) for w in words)
            if not words & {"run", "start", "attach", "wait"}:
                return False
            return bool(words & names) or (container.image in words and not any(w.startswith("--name") for w in words))

        for unit in self.facts.units or ():
            members = self.in_unit(unit)
            # A unit that only launched it, such as one that launches several, has no process left.
            commands = [member.argv for member in members if program(member.argv).startswith("docker")]
            restarting = not members and not unit.settled and attached(unit.command)
            dedicated = len({tuple(argv[-2:]) for argv in commands}) == 1 and _only_wrappers(members)
            if restarting or (dedicated and any(map(attached, commands))):
                return unit
        return None


def _only_wrappers(processes: Iterable[Process]) -> bool:
    # A shell that runs a script is a wrapper; the script's children are judged on their own.
    return all(program(process.argv) in _WRAPPERS for process in processes)


def _kind_of_root(table: ProcessTable, process: Process) -> str | None:
    if kind := server_kind(process.argv):
        return kind
    # Under a living script, an engine's worker is a library in somebody's job, such as a training run.
    parent = table.by_pid.get(process.parent)
    orphaned = parent is None or parent.pid == 1 or _only_wrappers([parent]) or parent.inner_pid == 1
    titled = (kind for title, kind in _WORKER_TITLES.items() if process.argv and process.argv[0].startswith(title))
    return next(titled, None) if orphaned and not (parent and program(parent.argv).endswith(".py")) else None


def model_servers(facts: Facts) -> list[Workload]:
    """Every model server that is running or about to, our own ranks included."""
    table = ProcessTable(facts)
    kinds = {process.pid: kind for process in facts.processes if (kind := _kind_of_root(table, process))}
    roots = [table.by_pid[pid] for pid in kinds if not any(a.pid in kinds for a in table.ancestors(table.by_pid[pid]))]
    groups: dict[object, list[Process]] = {}
    for root in roots:
        container = table.container_of(root)
        # Ray's daemons have no common parent, but make no sense apart.
        key = container.id if container else (root.uid, root.cgroup) if kinds[root.pid] == "Ray" else root.pid
        groups.setdefault(key, []).extend(table.tree(root.pid))
    found = [
        _with_owner(table, next((kinds[p.pid] for p in members if kinds.get(p.pid, "Ray") != "Ray"), "Ray"), members)
        for members in groups.values()
        if not any(
            p.argv[0].startswith("ray::") and not _RAY_SERVING_WORKER.match(p.argv[0]) for p in members if p.argv
        )
    ]
    return [*found, *_about_to_serve(table, {pid for members in groups.values() for pid in (p.pid for p in members)})]


def _with_owner(table: ProcessTable, kind: str, members: list[Process]) -> Workload:
    pids = {member.pid for member in members}
    if container := table.container_of(members[0]):
        everyone = table.in_container(container)
        launchers = {ancestor.pid for member in members for ancestor in table.ancestors(member)}
        others = [process for process in everyone if process.pid not in pids]
        hosts_work = any(_HOSTS.search(program(other.argv)) for other in others)
        if not hosts_work and _only_wrappers(other for other in others if other.pid not in launchers):
            return Workload(kind, tuple(everyone), container, table.unit_behind(container))
    elif unit := table.unit_of(members[0]):
        everyone = table.in_unit(unit)
        if _only_wrappers(p for p in everyone if p.pid not in pids and not server_kind(p.argv)):
            return Workload(kind, tuple(everyone), unit=unit)
    return Workload(kind, tuple(members))


def _about_to_serve(table: ProcessTable, seen: set[int]) -> Iterator[Workload]:
    """Owners that are between restarts, or still in the script that leads up to their server."""
    claimed = set()
    for container in table.containers:
        members = table.in_container(container)
        unit = table.unit_behind(container)
        claimed.add(unit)
        if not any(member.pid in seen for member in members) and (kind := _will_serve(container.command)):
            yield Workload(kind, tuple(members), container, unit)
    for unit in table.facts.units or ():
        members = table.in_unit(unit)
        pending = unit not in claimed and (members or not unit.settled) and not any(m.pid in seen for m in members)
        if pending and _only_wrappers(members) and (kind := _will_serve(unit.command)):
            yield Workload(kind, tuple(members), unit=unit)
