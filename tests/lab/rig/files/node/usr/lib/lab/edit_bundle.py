"""Makes a container meant for a Spark run in the lab, by editing what Docker hands to runc."""

import json
import os
import resource
import stat
import sys
from pathlib import Path


def lower_limits(process):
    """A sandboxed root may not raise a hard limit, and runc gives up when it cannot."""
    for limit in process.get("rlimits", []):
        most = resource.getrlimit(getattr(resource, limit["type"]))[1]
        if most != resource.RLIM_INFINITY:
            limit.update(hard=min(limit["hard"], most), soft=min(limit["soft"], most))


def bind(source, destination):
    return {"type": "bind", "source": source, "destination": destination, "options": ["bind", "ro"]}


def engine_mount(engine, hidden, container):
    """The engine's folder with a writable layer on top, as if it were part of the image: mods can edit it."""
    upper, work = container / "engine", container / "engine-work"
    if not upper.exists():
        upper.mkdir()
        work.mkdir()
        for path in (path for pattern in hidden for path in engine.glob(pattern)):
            whiteout = upper / path.relative_to(engine)
            whiteout.parent.mkdir(parents=True, exist_ok=True)
            os.mknod(whiteout, stat.S_IFCHR)
    options = [f"lowerdir={engine}", f"upperdir={upper}", f"workdir={work}"]
    return {"type": "overlay", "source": "overlay", "destination": str(engine), "options": options}


def edit_container(config, container_id):
    lower_limits(config["process"])
    env = dict(entry.partition("=")[::2] for entry in config["process"]["env"])
    config["mounts"].append(bind("/lab/hardware/meminfo", "/proc/meminfo"))
    if "LAB_ENGINE" in env:
        container = Path("/var/lib/docker/containers", container_id)
        # First, so that a file mounted over one of the engine's stays on top.
        config["mounts"].insert(0, engine_mount(Path(env["LAB_ENGINE"]), env.get("LAB_HIDE", "").split(), container))
    if "NVIDIA_VISIBLE_DEVICES" in env:
        config["mounts"] += [bind(path, path) for path in ("/usr/bin/nvidia-smi", "/lab/hardware")]
        visible = f"{env['NVIDIA_VISIBLE_DEVICES']}\n{env.get('CUDA_VISIBLE_DEVICES', '')}\n"
        Path("/run/lab/gpus", container_id).write_text(visible)


def main(words):
    os.umask(0o022)
    creating = "--bundle" in words
    if creating:
        path = Path(words[words.index("--bundle") + 1], "config.json")
    else:
        path = Path(words[words.index("--process") + 1])
    document = json.loads(path.read_text())
    if creating:
        edit_container(document, words[-1])
    else:
        lower_limits(document)
    path.write_text(json.dumps(document))


main(sys.argv[1:])
