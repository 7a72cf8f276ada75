"""The code offers all that the release did. Never edit data/ to make one of these pass."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import orchestrator
from tests.readiness.simulator import simulate
from tests.released import codes, surface
from tests.released.compare import lost, lost_keys, shape
from tests.released.release import pinned

PACKAGE = Path(orchestrator.__file__).parent


@pytest.fixture(scope="module")
def url():
    with simulate() as server:
        yield server.url


def test_commands_arguments_and_flags():
    released, now = pinned("commands"), surface.commands()
    # It has become a duration. `tests/cli/test_autostart.py` shows that whole seconds from 1 up mean what they did.
    now["autostart"]["--every"] |= {"kind": "int", "least": 1}
    assert lost(released, now) == []
    added = [(name, key) for name in released for key in now[name].keys() - released[name].keys()]
    assert [(name, key) for name, key in added if now[name][key]["required"]] == []


@pytest.mark.parametrize("line", pinned("outcomes"))
def test_exit_code_verdict_and_json_keys(user, url, line):
    released, now = pinned("outcomes")[line], surface.outcome(user, line, url)
    assert lost_keys(released.pop("keys"), now["keys"]) + lost(released, now) == []


@pytest.mark.parametrize("line", ["nothing", "up", "list --nothing", "history -n 0", "schema nothing"])
def test_bad_usage_exits_2(user, line):
    assert user.run(line).exit_code == 2


def test_schemas_keep_every_key_kind_and_value(user):
    def as_sets(schemas):
        return {name: {path: dict.fromkeys(keys[path]) for path in keys} for name, keys in schemas.items()}

    assert lost(as_sets(pinned("schemas")), as_sets(surface.schemas(user))) == []


def test_finding_codes():
    """The codes that are built from parts are among the outcomes."""
    assert set(pinned("codes")) - codes.BUILT_FROM_PARTS - codes.possible_codes(PACKAGE) == set()


def test_python_names():
    assert lost(pinned("exports"), surface.exports()) == []
    with pytest.raises(orchestrator.Refusal):
        orchestrator.probe("127.0.0.1:1", thinking="maybe")


@pytest.mark.parametrize("recipe", pinned("plans"))
def test_plan_and_fingerprint(user, recipe):
    """The fingerprint is among the labels. Variables, labels and Docker's options may be added."""
    released, now = pinned("plans")[recipe], surface.plan(user, recipe)
    options = [rank.pop("docker_options") for rank in released["ranks"]]
    assert lost(released, now) == []
    for wanted, rank in zip(options, now["ranks"], strict=True):
        remaining = iter(rank["docker_options"])
        assert all(word in remaining for word in wanted), (wanted, rank["docker_options"])


def defined(keyword, name):
    """No command prints a fingerprint with pins without nodes. So its code is found by name, wherever it lives."""
    (path,) = (path for path in PACKAGE.rglob("*.py") if re.search(rf"^{keyword} {name}\(", path.read_text(), re.M))
    return getattr(importlib.import_module(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)), name)


def test_fingerprints_with_pins(user):
    spec, fingerprint, released = defined("class", "Spec"), defined("def", "fingerprint"), pinned("fingerprints")
    for case in released["pins"]:
        assert fingerprint(spec(**pinned("defaults")["required"], pins=case["pins"])) == case["fingerprint"]
        assert fingerprint(spec(**pinned("defaults")["whole"] | {"pins": case["pins"]})) == case["fingerprint"]
    for number, expected in released["records"].items():
        assert (
            fingerprint(spec.model_validate_json((user.state / f"records/{number}/spec.json").read_text())) == expected
        )


def test_the_command_that_installed_units_run(tmp_path):
    command = [sys.executable, "-P", "-m", "orchestrator.rollout", "repair"]
    env = {"HOME": str(tmp_path), "PYTHONPATH": str(PACKAGE.parent)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_the_comparisons_allow_more_and_nothing_less():
    released = {"a": [{"b": 1}], "c": None}
    assert lost(released, {"a": [{"b": 1, "new": 2}], "c": None, "new": 3}) == []
    assert lost(released, {"a": [{"b": 2}]}) == ["/c is gone", "/a/0/b was 1, and is 2"]
    assert lost(["x"], ["x", "y"]) != []
    assert lost_keys(shape(released), shape({"a": [{"b": 2, "new": 2}], "c": "text"})) == []
    assert lost_keys(shape(released), shape({"a": [{"d": 1}]})) == ["/c is gone", "/a/[]/b is gone"]
    assert lost_keys(shape(released), shape({"a": [{"b": "1"}], "c": None})) != []
