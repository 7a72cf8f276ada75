"""The `probe` command, the Python API, and the page of findings."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import orchestrator
from orchestrator.cli.app import app
from orchestrator.readiness.advice import ADVICE
from tests.readiness.simulator import Said, simulate


def probe(*words, **env):
    return CliRunner().invoke(app, ["probe", *words], env={"ORCHESTRATE_API_KEY": None, **env})


@pytest.mark.parametrize(
    ("words", "code", "verdict"),
    [
        (["--require", "schema,tools", "--require", "switch", "--timeout", "1m"], 0, "ready"),
        (["--thinking", "off"], 1, "not_ready"),
        (["--budget", "20:20"], 3, "inconclusive"),
        (["--budget", "9:1"], 2, "refused"),
        (["--require", "speed"], 2, "refused"),
        (["--thinking", "maybe"], 2, "refused"),
        (["--timeout", "0"], 2, "refused"),
        (["--api-key-env", "NOT_SET_ANYWHERE"], 2, "refused"),
    ],
)
def test_exit_codes(words, code, verdict):
    with simulate() as server:
        result = probe(server.url.removeprefix("http://") + "/v1/", "--json", *words)
    printed = json.loads(result.stdout)
    assert (result.exit_code, printed["format"], printed["verdict"]) == (code, 1, verdict)


def test_the_key_comes_from_the_environment():
    with simulate(key="s3cret") as server:
        assert probe(server.url).exit_code == 1
        assert probe(server.url, ORCHESTRATE_API_KEY="s3cret").exit_code == 0
        assert probe(server.url, "--api-key-env", "OTHER", OTHER="s3cret\n").exit_code == 0
        refused = probe(server.url, ORCHESTRATE_API_KEY="s3cret\nX: y")
    assert (refused.exit_code, "s3cret" in refused.output) == (2, False)


def test_model_output_stays_text_in_the_terminal():
    with simulate(lambda asked, said: Said("[bold]no[/bold] \x1b[2J")) as server:
        result = probe(server.url)
    assert "[bold]no[/bold]" in result.stdout
    assert "\x1b" not in result.stdout


def test_the_api_is_exported_lazily():
    script = "import sys, orchestrator; sys.exit(bool({'pydantic', 'httpx'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0
    assert [getattr(orchestrator, name).__name__ for name in orchestrator.__all__] == orchestrator.__all__
    with pytest.raises(orchestrator.Refusal, match="colour"):
        orchestrator.probe("localhost:1", colour="red")


def test_every_code_is_documented():
    page = (Path(__file__).parents[2] / "docs/findings.md").read_text()
    assert set(ADVICE) <= set(re.findall(r"^\| `(\w+)`", page, re.MULTILINE))
