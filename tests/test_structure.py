"""The shape of the package, and what a user gets who installs it."""

import ast
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from typer.main import get_command

from orchestrator.cli.app import app

ROOT = Path(__file__).parents[1]
LAYERS = (
    {"__init__", "__main__", "cli"},
    {"remote"},
    {"rollout"},
    {"nodes", "engines", "readiness", "diagnosis", "records"},
    {"config"},
)
ONLY_IMPORTER = {"fabric": "nodes/ssh.py", "paramiko": "nodes/ssh.py", "httpx": "readiness/client.py"}
COMMANDS = get_command(app).commands


def imports():
    for path in sorted((ROOT / "orchestrator").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
            for name in names:
                module = f"{node.module}.{name}" if isinstance(node, ast.ImportFrom) else name
                yield path.relative_to(ROOT / "orchestrator"), module.split(".")


def layer(package):
    return next((depth for depth, members in enumerate(LAYERS) if package in members), len(LAYERS))


def test_imports_point_one_way():
    edges = {
        (path.parts[0].removesuffix(".py"), module[1]) for path, module in imports() if module[0] == "orchestrator"
    }
    assert ("cli", "rollout") in edges
    shared = len(LAYERS)
    assert [(a, b) for a, b in edges if a != b and layer(a) >= layer(b) and 0 < layer(b) + layer(a) < 2 * shared] == []


def test_each_transport_library_has_one_importer():
    found = {(module[0], str(path)) for path, module in imports() if module[0] in ONLY_IMPORTER}
    assert found == set(ONLY_IMPORTER.items())


def test_help_imports_nothing_slow():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "orchestrator", "-h"], capture_output=True, text=True
    )
    assert "typer" in done.stderr
    assert not re.findall(r"\| +(pydantic|yaml|paramiko|httpx|jinja2|rich\.console)$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_an_example_and_is_in_the_manual(name):
    assert re.search(rf"Examples?:.*orchestrate {name}\b", COMMANDS[name].help, re.DOTALL)
    assert f"`{name}" in (ROOT / "docs/commands.md").read_text()


def test_completion_knows_recipe_names(tmp_path):
    env = {"_ORCHESTRATE_COMPLETE": "complete_bash", "COMP_WORDS": "orchestrate up qwen35", "COMP_CWORD": "2"}
    command = [sys.executable, "-m", "orchestrator"]
    done = subprocess.run(command, env=os.environ | env, cwd=tmp_path, capture_output=True, text=True)
    assert "qwen35-122b" in done.stdout.split()


def test_links_in_the_docs_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [page.parent / link for page in pages for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())]
    assert links and [link for link in links if not link.exists()] == []


def test_the_wheel_plans_the_flagship_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    words = ["plan", "qwen35-122b", "--offline", "-i", ROOT / "inventories/two-sparks.yaml", "--json"]
    env = {"PYTHONPATH": str(tmp_path / "site"), "HOME": str(tmp_path)}
    script = "import orchestrator.cli as cli; assert '/site/' in cli.__file__; cli.main()"
    done = subprocess.run([sys.executable, "-c", script, *words], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    head, worker = json.loads(done.stdout)["ranks"]
    assert head["command"][:3] == ["vllm", "serve", "Qwen/Qwen3.5-122B-A10B-FP8"]
    assert head["command"][-1] == "30000" and "ray_join.py" in head["files"]
    assert (worker["command"][:2], worker["env"]["VLLM_HOST_IP"]) == (["ray", "start"], "192.168.100.11")


def test_every_test_that_the_security_page_names_exists():
    named = set(re.findall(r"`(test_\w+|\w+_TEST)`", (ROOT / "docs/security.md").read_text()))
    written = {
        name for path in (ROOT / "tests").rglob("*.py") for name in re.findall(r"def (test_\w+)", path.read_text())
    }
    assert named and named - written == set()
