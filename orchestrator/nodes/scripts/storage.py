"""Lists the weights, images and caches on a node, with all that could be using them, and removes some."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, Iterator

WEIGHTS = (".safetensors", ".bin", ".pt", ".pth")
CONFIGS = {"config.json", "params.json", "adapter_config.json"}
PART = re.compile(r"-\d+-of-\d+(?=\.gguf$)")
NAMES_A_MODEL = re.compile(r"\w*(MODEL|REPO)\w*=")
# Whoever asks for a model's removal names it too.
ASKING = re.compile(r"\borchestrat(e|or)\s+clean\b")
DEEPEST = 3


def docker(*words: str) -> str:
    done = subprocess.run(["docker", *words], capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=600)
    if done.returncode and not all("no such" in line.lower() for line in done.stderr.splitlines() or [""]):
        raise OSError(done.stderr.strip())
    return done.stdout


def inspected(kind: str, *options: str) -> list[dict[str, Any]]:
    ids = sorted(set(docker(kind, "ls", "--quiet", "--no-trunc", *options).split()))
    return list(json.loads(docker(kind, "inspect", *ids))) if ids else []


def shared_blobs(repo: Path) -> set[Path]:
    """Recent versions of the hub's library keep large files in one store beside the repositories, which link to it."""
    store = Path(os.path.realpath(repo.parent / "blobs"))
    blobs = repo.glob("blobs/*") if "--" in repo.name and not repo.is_symlink() else ()
    return {target for target in (Path(os.path.realpath(blob)) for blob in blobs) if store in target.parents}


def own_blobs(repos: list[str]) -> list[str]:
    """Those in the shared store that only these repositories link to."""
    going = set(map(Path, repos))
    others = {other for repo in going for other in repo.parent.glob("*--*")} - going
    blobs = {blob for repo in going for blob in shared_blobs(repo)}
    return sorted(map(str, blobs.difference(*map(shared_blobs, others))))


def measured(kind: str, name: str, paths: list[Path]) -> dict[str, Any]:
    paths = [Path(os.path.realpath(path.parent), path.name) for path in paths]
    walked = [step for path in paths if not path.is_symlink() for step in os.walk(path)]
    inside = [Path(parent, name) for parent, folders, files in walked for name in folders + files]
    shared, sizes, used, links, identity = shared_blobs(paths[0]), {}, [], set(), ""
    for path in [*paths, *inside, *shared]:
        with suppress(OSError):
            stat = path.lstat()
            sizes[stat.st_ino] = stat.st_blocks * 512
            identity = identity or f"{stat.st_ino} {stat.st_ctime_ns} {path.name}"
            if path.is_symlink():
                first = path.parent / os.readlink(path)
                links |= {Path(os.path.realpath(path)), Path(os.path.realpath(first.parent), first.name)}
            elif path.is_file():
                used.append(max(stat.st_atime, stat.st_mtime))
    outside = [link for link in links - shared if paths[0] not in link.parents]
    lists = {key: sorted(map(str, found)) for key, found in (("paths", paths), ("links", outside), ("shared", shared))}
    found = {"size": sum(sizes.values()), "used": max(used, default=None), "identity": identity}
    return {"kind": kind, "name": name, **found, **lists}


def models_at(path: Path, depth: int, spared: list[Path]) -> Iterator[tuple[Path, ...]]:
    """A folder that is one model, or each GGUF with its parts. A folder that holds one of `spared` is never a model."""
    try:
        inside = sorted(path.iterdir())
    except OSError:
        inside = []
    names, real = {child.name for child in inside}, Path(os.path.realpath(path))
    is_spared = any(real == one or real in one.parents for one in spared)
    if names & CONFIGS and any(name.endswith(WEIGHTS) for name in names) and not is_spared:
        yield (path,)
    elif path.suffix == ".gguf" and path.is_file():
        yield tuple(sorted(one for one in path.parent.iterdir() if PART.sub("", one.name) == PART.sub("", path.name)))
    elif depth and not (path.is_symlink() and depth < DEEPEST):
        for child in inside:
            if not child.name.startswith((".", "models--")):
                yield from models_at(child, depth - 1, spared)


def on_disk(hub: Path, state: Path, models: str | None, recorded: list[str]) -> Iterator[dict[str, Any]]:
    for repo in sorted(hub.glob("models--*")):
        yield measured("weights", repo.name[len("models--") :].replace("--", "/"), [repo])
    roots = [Path(models).expanduser()] if models else []
    spared = [Path(os.path.realpath(path)) for path in (hub, state, Path.home(), *roots)]
    found = {paths for root in roots for paths in models_at(root, DEEPEST, spared)}
    for path in (Path(name).expanduser() for name in recorded):
        found.update(models_at(path, 0, spared) if "/models--" not in str(path) else ())
    distinct = {(os.path.realpath(paths[0].parent), paths[0].name): paths for paths in sorted(found)}
    yield from (measured("weights", str(paths[0]), list(paths)) for paths in distinct.values())
    yield from (measured("cache", f"cache/{path.name}", [path]) for path in sorted(state.glob("cache/*")))


def image(raw: dict[str, Any]) -> dict[str, Any]:
    tags = sorted(raw.get("RepoTags") or [], key=lambda tag: (tag.startswith("orchestrate-keep/"), tag))
    name = tags[0] if tags else raw["Id"].rpartition(":")[2][:12]
    identity = f"{os.uname().nodename} {read(Path('/proc/sys/kernel/random/boot_id'))} {raw['Id']}"
    found = {"size": raw.get("Size") or 0, "identity": identity, "image": raw["Id"], "tags": tags}
    return {"kind": "image", "name": name, **found}


def read(path: Path) -> str:
    with suppress(OSError):
        return path.read_bytes().decode(errors="replace")
    return ""


def processes() -> Iterator[dict[str, Any]]:
    """Another user's open files are hidden, but not its command line."""
    own, pid = set(), str(os.getpid())
    while pid not in own and (stat := read(Path("/proc", pid, "stat"))):
        own.add(pid)
        pid = stat.rpartition(")")[2].split()[1]
    for folder in Path("/proc").glob("[0-9]*"):
        argv = read(folder / "cmdline")[:65536].rstrip("\0").split("\0")
        if folder.name in own or not argv[0] or ASKING.search(" ".join(argv)):
            continue
        paths = set(re.findall(r" (/.*)", read(folder / "maps")))
        with suppress(OSError):
            paths.update(os.path.realpath(link) for link in (folder / "cwd", *folder.glob("fd/*")))
        for word in argv[1:200]:
            named = os.path.join(folder, "cwd", word.rpartition("=")[2])  # noqa: PTH118 - a word may be too long a name.
            paths.update([os.path.realpath(named)] if os.path.lexists(named) else [])
        yield {
            "who": f"process {folder.name} ({Path(argv[0].partition(' ')[0]).name[:40]})",
            "words": [*argv, *filter(NAMES_A_MODEL.match, read(folder / "environ").split("\0"))],
            "paths": sorted(path for path in paths if not path.startswith(("/proc/", "/usr/lib", "/dev/"))),
            "cgroup": read(folder / "cgroup"),
        }


def users(containers: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    running = list(processes())
    groups = [process.pop("cgroup") for process in running]
    for raw in containers:
        who, config, host = f"container {raw['Name'].lstrip('/')}", raw["Config"], raw["HostConfig"]
        if raw["State"]["Status"] not in ("running", "paused", "restarting"):
            yield {"who": f"the stopped {who}", "images": [raw["Image"]]}
            continue
        words = [raw["Path"], *(raw["Args"] or []), *filter(NAMES_A_MODEL.match, config.get("Env") or [])]
        words += [word for index, group in enumerate(groups) if raw["Id"] in group for word in running[index]["words"]]
        mounts = [os.path.realpath(mount["Source"]) for mount in raw.get("Mounts") or [] if mount.get("Source")]
        has_gpu = host.get("DeviceRequests") or host.get("Runtime") == "nvidia"
        is_rank = "orchestrate.state" in (config.get("Labels") or {})
        sees = mounts if has_gpu and not is_rank else []
        yield {"who": who, "words": words, "paths": mounts, "sees": sees, "images": [raw["Image"]]}
    ids = [raw["Id"] for raw in containers]
    yield from (process for index, process in enumerate(running) if not any(one in groups[index] for one in ids))


def survey(hub: str, state: str, models: str | None, recorded: list[str], resolve: list[str]) -> dict[str, Any]:
    images, containers, error = [], [], ""
    try:
        if shutil.which("docker"):
            images, containers = inspected("image"), inspected("container", "--all")
    except (OSError, ValueError, subprocess.TimeoutExpired) as raised:
        error = str(raised) or "no reason given"
    nearest = next(path for path in (Path(hub), *Path(hub).parents) if os.access(path, os.F_OK))
    return {
        "things": [*on_disk(Path(hub), Path(state), models, recorded), *map(image, images)],
        "users": list(users(containers)),
        "real": {path: os.path.realpath(Path(path).expanduser()) for path in resolve},
        "free": shutil.disk_usage(nearest).free,
        "docker_error": error,
    }


def needs_root(path: str) -> bool:
    unreadable: list[OSError] = []
    inside = os.walk(path, onerror=unreadable.append) if Path(path).is_dir() and not Path(path).is_symlink() else ()
    folders = [str(Path(path).parent), *(parent for parent, children, files in inside if children or files)]
    return bool(unreadable) or not all(os.access(folder, os.W_OK) for folder in folders)


def remove(kind: str, paths: list[str], image: str, tags: list[str], tool: str | None) -> dict[str, str]:
    """Says why it could not, and a command that can. `tool` is an image that our own ranks have run."""
    try:
        if kind == "image":
            # Without --force, Docker itself refuses an image that a container has taken up meanwhile.
            for name in (*tags, image):
                docker("image", "rm", "--", name)
        if kind == "cache" and tool and needs_root(paths[0]):
            # Our containers wrote it as root, so one of them empties it.
            options = ["--rm", "--network=none", "--pull=never", "--user=0", f"--volume={paths[0]}:/cache"]
            with suppress(OSError):
                docker("run", *options, "--entrypoint=find", tool, "/cache", "-mindepth", "1", "-delete")
        if kind == "weights":
            paths = [*paths, *own_blobs(paths[:1])]
        if any(map(needs_root, paths)):
            return {"why": "it holds files that this user may not remove", "command": f"sudo rm -r {shlex.join(paths)}"}
        for path in map(Path, paths):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
    except (OSError, subprocess.TimeoutExpired) as error:
        return {"why": str(error)}
    return {}


def main(action: str, **arguments: Any) -> Any:
    actions: dict[str, Callable[..., Any]] = {"survey": survey, "own_blobs": own_blobs, "remove": remove}
    return actions[action](**arguments)
