"""What users can see of whichever `orchestrator` is imported. The capture and the tests look through the same code."""

import inspect
import json
import shutil
import subprocess
from contextlib import chdir
from enum import Enum
from pathlib import Path
from typing import get_args

from typer.main import get_command
from typer.testing import CliRunner

import orchestrator
from orchestrator.cli.app import app
from tests.released.compare import printed_json, shape
from tests.released.release import SAMPLES, STATE_ARCHIVE

PLANS = {
    "deepseek-v4-flash-pd": "gpu-host",
    "deepseek-v4-flash": "two-sparks",
    "glm47-flash": "one-spark",
    "gpt-oss-120b": "one-spark",
    "kimi-k25": "gpu-host",
    "muse-glimmer": "one-spark",
    "qwen3-small": "one-spark",
    "qwen35-122b-native": "two-sparks",
    "qwen35-122b-sglang": "two-sparks",
    "qwen35-122b": "two-sparks",
    "qwen38-flash-next": "one-spark",
    "every-key": "every-key",
    "process-ray": "two-sparks",
    "process-llamacpp": "two-sparks",
    "split-over-nodes": "two-sparks",
    "four-nodes": "four-sparks",
}
"""Each sample recipe's inventory."""
COMMAND_LINES = (
    "validate qwen3-small",
    "validate traps",
    "validate ./theirs.yaml",
    "validate qwen3-small --set args.port=1",
    "validate qwen3-small --set version=99",
    "validate qwen35-122b -i one-spark",
    "validate nothing",
    "list",
    "import theirs.yaml",
    "import theirs.yaml -o mine.yaml",
    "import recipes/qwen3-small.yaml",
    "plan every-key --offline -i every-key",
    "plan traps --offline -i one-spark",
    "plan qwen3-small --offline -i nothing",
    "explain crash.log",
    "explain theirs.yaml",
    "explain nothing.log",
    "probe URL --require schema,tools,switch",
    "probe URL --thinking off",
    "probe URL --budget 20:20",
    "probe URL --budget 9:1",
    "history -i here",
    "report 3 -i here",
    "report 99 -i here",
    "report --html -i here",
    "diff 2 3 -i here",
    "logs --rollout 1 -i here",
    "status -i here",
    "attach -i here",
    "cancel -i here",
)
"""Each runs with --json, and contacts nothing but URL, a server on loopback."""


class User:
    """Someone with the sample files, an empty home and a copy of the released state folder."""

    def __init__(self, folder):
        self.work, self.state = Path(shutil.copytree(SAMPLES, folder / "work")), folder / "state"
        self.state.mkdir()
        subprocess.run(["tar", "-xf", STATE_ARCHIVE, "-C", self.state, "--no-same-owner"], check=True)
        unset = dict.fromkeys(("XDG_CONFIG_HOME", "ORCHESTRATE_INVENTORY", "ORCHESTRATE_API_KEY"))
        self.env = {"HOME": str(folder), "ORCHESTRATE_STATE": str(self.state), **unset}

    def run(self, line):
        with chdir(self.work):
            return CliRunner().invoke(app, line.split(), env=self.env, catch_exceptions=False)

    def json(self, line, exit_code=0):
        done = self.run(f"{line} --json")
        assert done.exit_code == exit_code, done.output
        return json.loads(done.stdout)


def outcome(user, line, url):
    done = user.run(f"{line} --json".replace("URL", url))
    printed = printed_json(line.split(), done.stdout)
    fields = printed if isinstance(printed, dict) else {}
    named = {key: fields[key] for key in ("format", "verdict") if key in fields}
    errors = [finding["code"] for finding in fields.get("findings", ()) if finding.get("severity") == "error"]
    return {"exit": done.exit_code, **named, "headline": errors[:1], "keys": shape(printed)}


def commands():
    group = get_command(app)
    context = group.context_class(group, **group.context_settings)
    found = {"orchestrate": group} | {name: group.get_command(context, name) for name in group.list_commands(context)}
    return {name: _parameters(command, context) for name, command in found.items()}


def _parameters(command, context):
    """Each flag by each of its spellings, and each argument by its place."""
    found, place = {}, 0
    for parameter in command.get_params(context):
        described = _parameter(parameter)
        if parameter.param_type_name == "argument":
            place += 1
            found[f"argument {place}"] = described
        else:
            found |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], described)
    return found


def _parameter(parameter):
    default, kind = parameter.default, parameter.type_descriptor.annotation
    kind = next(iter(get_args(kind)), kind)
    choices = list(kind) if issubclass(kind, Enum) else []
    described = {
        "kind": "choice" if choices else kind.__name__,
        "default": default if isinstance(default, bool | int | str) else None,
        "required": parameter.required,
        "many": parameter.multiple or parameter.nargs != 1,
    }
    extras = {
        "variable": parameter.envvar,
        "least": parameter.min,
        "choices": dict.fromkeys(map(str, choices), True),
    }
    return described | {key: value for key, value in extras.items() if value}


def schema_keys(schema):
    """Each key's path, with the kinds and the named values that it may hold."""
    found = {}

    def visit(node, path):
        if "$ref" in node:
            return visit(schema["$defs"][node["$ref"].rpartition("/")[2]], path)
        kinds = node.get("type", [])
        values = [*node.get("enum", ()), *([node["const"]] if "const" in node else ())]
        allowed = found.setdefault(path or ".", set())
        allowed.update([kinds] if isinstance(kinds, str) else kinds, (f"={value}" for value in values))
        for form in (*node.get("anyOf", ()), *node.get("oneOf", ())):
            visit(form, path)
        for name, inner in node.get("properties", {}).items():
            visit(inner, f"{path}.{name}")
        for keyword, step in (("items", "[]"), ("additionalProperties", ".*")):
            if isinstance(node.get(keyword), dict):
                visit(node[keyword], path + step)
        return None

    visit(schema, "")
    return {path: sorted(allowed) for path, allowed in found.items()}


def schemas(user):
    printed = {kind: json.loads(user.run(f"schema {kind}").stdout) for kind in ("recipe", "inventory", "report")}
    models = {name: getattr(orchestrator, name).model_json_schema() for name in ("Finding", "Readiness")}
    return {name: schema_keys(schema) for name, schema in (printed | models).items()}


def exports():
    refusal = orchestrator.Refusal("message", "fix", code="code", node="node")
    finding = orchestrator.Finding(code="code", severity="info", message="message")
    readiness = orchestrator.Readiness(verdict="ready", url="url")
    return {
        "names": {name: callable(getattr(orchestrator, name)) for name in orchestrator.__all__},
        "probe": {
            name: [one.kind.name, "a function" if inspect.isfunction(one.default) else repr(one.default)]
            for name, one in inspect.signature(orchestrator.probe).parameters.items()
        },
        "Refusal": {name: getattr(refusal, name) for name in ("message", "fix", "code", "node", "exit_code")},
        "Finding": finding.model_dump(mode="json"),
        "Readiness": readiness.model_dump(mode="json") | {"ready": readiness.ready},
    }


def plan(user, recipe):
    """Without the generated scripts, and without `run`, which repeats the rest."""
    planned = user.json(f"plan {recipe} --offline -i {PLANS[recipe]}")
    ranks = [{key: rank[key] for key in rank if key not in ("files", "run", "folders")} for rank in planned["ranks"]]
    return {key: planned[key] for key in ("deployment", "endpoint", "mods", "before", "after")} | {"ranks": ranks}


def readings(user):
    """What the commands make of the stored state."""
    numbers = sorted(int(folder.name) for folder in (user.state / "records").iterdir())
    return {
        "history": user.json("history -i here"),
        # The stored nodes are not in this inventory, so their ranks are unknown.
        "status": {key: user.json("status -i here", 3)[key] for key in ("deployments", "autostart", "in_progress")},
        **{f"diff {n} {n + 1}": user.json(f"diff {n} {n + 1} -i here") for n in numbers[:-1]},
    }
