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

    failed = new(f"up chat {CRASH}", 1)
    assert [restore["verdict"] for restore in failed["restores"]] == ["ready"]

    # The teammate reads all that, and the ranks that the new code launched match their recipe too.
    started = lab.each(containers)
    assert old("status")["deployments"][0]["state"] == "running"
    history = old("history")
    assert history["findings"] == [] and lost(history, new("history")) == []
    assert old(f"report {failed['number']}")["verdict"] == "failed"
    assert old(f"diff 1 {failed['number']}")["settings"]
    assert old(f"logs --rollout {failed['number']}")
    assert [old(line)["restarted"] for line in ("check", "up chat", "rollback 1")] == [False] * 3
    assert lab.each(containers) == started

    # An engine that the release does not know.
    lab.recipe("own", "llamacpp", engine="custom", command="llama-server -m {model} --host {host} --port {port}")
    number = new("up own")["number"]
    started = lab.each(containers)
    assert [(one["name"], one["state"]) for one in old("status")["deployments"]] == [("own", "running")]
    assert old("history")["findings"] == [] and old("report")["engine"] == "custom" and old("logs -n 3")
    for line in ("check", f"diff 1 {number}", f"rollback {number}"):
        (refusal,) = old(line, 2)["findings"]
        assert (refusal["code"], refusal["fix"]) == ("newer_format", "Upgrade orchestrate."), refusal
    assert lab.each(containers) == started
    assert old("up chat --set args.max-model-len=1024")["stopped"]

    assert new("rollback 1")["restarted"] and answers(lab)
    run_the_other_commands(new)
    assert lost_keys(pinned("keys_on_nodes"), new.shapes()) == []
