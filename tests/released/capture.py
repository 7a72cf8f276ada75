"""Makes data/ again from the release: `python -m tests.released.capture [--lab]`.

With --lab, which needs root, the release also fills a new state folder and runs the commands that need nodes.
"""

import json
import shutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from tests.released import codes
from tests.released.release import DATA, SAMPLES, unpack

_WIDTH = 400
REQUIRED_KEYS = {
    "name": "least",
    "recipe": {"version": 1, "engine": "vllm", "model": "a/b", "container": {"image": "i"}}
    | {"process": {}, "ray": {}, "router": {}, "prefill": {"gpus": [0]}, "decode": {"gpus": [1]}}
    | {"ready": {"schemas": [{"json_schema": {}}]}},
    "inventory": {"version": 1, "nodes": [{"name": "here"}]},
}
_WEIGHTS = {"path": "/hub/models--a--b/snapshots/0123abcd", "mounts": ["/hub/models--a--b"]}
PINS = (
    {},
    {"images": {"here": "sha256:" + "1" * 64}},
    {"weights": {"here": _WEIGHTS}},
    {"images": {"here": "sha256:" + "2" * 64}, "revision": "0123abcd", "weights": {"here": _WEIGHTS}},
)


def _compact(value, indent=""):
    line = json.dumps(value)
    if len(line) <= _WIDTH or not value or isinstance(value, str):
        return line
    inner = indent + " "
    if isinstance(value, dict):
        rows, ends = [f"{json.dumps(key)}: {_compact(item, inner)}" for key, item in value.items()], "{}"
    elif isinstance(value[0], dict):
        rows, ends = [_compact(item, inner) for item in value], "[]"
    else:
        return line
    return f"{ends[0]}\n{inner}" + f",\n{inner}".join(rows) + f"\n{indent}{ends[1]}"


def save(name, value):
    (DATA / f"{name}.json").write_text(_compact(value) + "\n")


def capture(release, scratch):
    sys.path.insert(0, str(release))
    import orchestrator
    from orchestrator.config.spec import Spec
    from tests.readiness.simulator import simulate
    from tests.released import surface

    assert Path(orchestrator.__file__).is_relative_to(release)
    fingerprint = import_module("orchestrator.rollout.planner").fingerprint
    for kind in ("recipes", "inventories"):
        shutil.copytree(release / kind, SAMPLES / kind, dirs_exist_ok=True)
    user = surface.User(scratch)
    save("commands", surface.commands())
    save("schemas", surface.schemas(user))
    save("exports", surface.exports())
    save("codes", codes.released_codes(release / "orchestrator"))
    save("plans", {recipe: surface.plan(user, recipe) for recipe in surface.PLANS})
    save("defaults", {"required": REQUIRED_KEYS, "whole": Spec(**REQUIRED_KEYS).model_dump(mode="json")})
    stored = {path.parent.name: json.loads(path.read_text()) for path in sorted(user.state.glob("*/*/spec.json"))}
    pinned = [{"pins": pins, "fingerprint": fingerprint(Spec(**REQUIRED_KEYS, pins=pins))} for pins in PINS]
    save("fingerprints", {"pins": pinned, "records": {name: fingerprint(Spec(**one)) for name, one in stored.items()}})
    with simulate() as server:
        save("outcomes", {line: surface.outcome(user, line, server.url) for line in surface.COMMAND_LINES})
    save("readings", surface.readings(user))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as unpacked, tempfile.TemporaryDirectory() as home:
        unpack(unpacked)
        if "--lab" in sys.argv:
            from tests.released.in_lab import capture_in_lab

            save("keys_on_nodes", capture_in_lab(Path(unpacked)))
        capture(Path(unpacked), Path(home))
