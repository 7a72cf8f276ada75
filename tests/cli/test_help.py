import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

from orchestrator.cli.app import app

ROOT = Path(__file__).parents[2]
COMMANDS = get_command(app).commands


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
