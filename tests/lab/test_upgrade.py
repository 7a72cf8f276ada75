"""The release deploys a model; this checkout takes over, and a teammate stays behind."""

import pytest

from tests.lab.driving import STATE, answers, containers
from tests.released.compare import lost, lost_keys
from tests.released.in_lab import CRASH, Install, repaired, run_the_other_commands
from tests.released.release import pinned, unpack


@pytest.fixture
def lab(clean_lab):
    clean_lab.inventory()
    clean_lab.recipe("chat")
    return clean_lab


def repair_script(lab):
    return lab.head.path(f"{STATE}/repair.sh").read_text()


def test_upgrade(lab, tmp_path):
    old, new = Install(lab, unpack(tmp_path)), Install(lab)
    old("up chat")
    old("autostart on --every 1")
    released_script = repair_script(lab)

    # Until the new code starts a rollout, the timer runs the release.
    started = lab.each(containers)
    status = new("status")
    assert status["autostart"] and [(one["name"], one["state"]) for one in status["deployments"]] == [
        ("chat", "running")
    ]
    assert new("plan chat")["unchanged"]
    assert lab.each(containers) == started and repair_script(lab) == released_script
    repaired(lab)

    started = lab.each(containers)
    assert not new("check")["restarted"]
    assert not new("up chat")["restarted"]
    assert not new("rollback 1")["restarted"]
    assert lab.each(containers) == started and repair_script(lab) != released_script
    repaired(lab)
    new("autostart on --every 600")

    # The new code restores, and goes back to, what the release recorded.
    assert [restore["verdict"] for restore in new(f"up chat {CRASH}", 1)["restores"]] == ["ready"]
    changed = new("up chat --set args.max-model-len=1024")
    assert new("rollback 1")["restarted"] and answers(lab)

    # The teammate reads all that, and the ranks that the new code launched match their recipe too.
    started = lab.each(containers)
    assert old("status")["deployments"][0]["state"] == "running"
    history = old("history")
    assert history["findings"] == [] and lost(history, new("history")) == []
    assert old(f"report {changed['number']}")["verdict"] == "ready"
    assert old(f"diff 1 {changed['number']}")["settings"]
    assert old(f"logs --rollout {changed['number']}")
    assert [old(line)["restarted"] for line in ("check", "up chat", "rollback 1")] == [False] * 3
    assert lab.each(containers) == started

    run_the_other_commands(new)
    assert lost_keys(pinned("keys_on_nodes"), new.shapes()) == []
