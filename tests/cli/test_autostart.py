import json

import pytest

from orchestrator.cli import autostart
from orchestrator.records.lock import take_lock
from tests.config.support import cli


@pytest.mark.parametrize("switch", ["on", "off"])
def test_during_a_rollout_autostart_refuses_before_it_changes_anything(tmp_path, monkeypatch, switch):
    monkeypatch.setenv("ORCHESTRATE_STATE", str(tmp_path))
    (tmp_path / "here.yaml").write_text("version: 1\nnodes: [{name: here}]\n")
    as_root = []
    monkeypatch.setattr(autostart, "run_as_root", lambda *change: as_root.append(change))
    with take_lock("ops", "rolling out chat"):
        result = cli("autostart", switch, "-i", tmp_path / "here.yaml", "--yes", "--json")
    assert (result.exit_code, json.loads(result.stdout)["findings"][0]["code"], as_root) == (2, "busy", [])
