"""The head holds the key and the settings in force, whoever types and whatever is replayed."""

import pytest

from orchestrator.disk import state_dir
from orchestrator.errors import Refusal
from orchestrator.operations import settle, submit
from orchestrator.operations.status import status
from orchestrator.records.store import Record
from orchestrator.records.team import key_file
from tests.world import asked, inventory_with

OPEN = {"listen": "0.0.0.0"}
KEYED = OPEN | {"api_key": "KEY"}
CLOSED = {"listen": "127.0.0.1", "api_key": "KEY"}
TEAMMATE = {"user": "mate", "sender": "mate:1"}


def codes(report):
    return {finding.code for finding in report.findings} - {"exposed_without_key"}


def files_holding(text):
    return [path for path in state_dir().rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


@pytest.mark.parametrize(("key", "warned"), [(None, set()), ("their-own", {"key_differs"})])
def test_a_teammate_restarts_nothing_and_needs_no_key(worlds, key, warned):
    world = worlds(inventory=KEYED, key="first-key")
    report = world.up(inventory=KEYED, key=key, **TEAMMATE)
    assert (report.verdict, report.restarted, codes(report)) == ("ready", False, warned)
    world.up(model="/new", inventory=KEYED, key=key, **TEAMMATE)
    assert world.access() == ("0.0.0.0", "first-key") and not files_holding("their-own")


@pytest.mark.parametrize("model", ["/new", "/slow", "/bad"], ids=["ready", "not ready", "failed"])
def test_a_replaced_key_never_comes_back(worlds, model):
    world = worlds(inventory=KEYED, key="first-key")
    world.up("small", "/small", 8001, inventory=KEYED, alongside=True)
    report = world.up(model=model, inventory=KEYED, key="second-key", rotate_key=True)
    said = [finding.message for finding in report.findings if finding.code == "key_replaced"]
    assert "cuts off" in said[0] and "chat, small" in said[0] and said[1].startswith("small was restarted")

    def keys():
        return {world.access(name)[1] for name in ("chat", "small")}

    assert keys() == {"second-key"} == {key_file().read_text()} and not files_holding("first-key")
    world.end_ranks(reboot=True)
    world.settle()
    assert keys() == {"second-key"}
    submit.start_rollback(1, inventory_with(**KEYED), {"KEY": "first-key"}, asked("rollback", **TEAMMATE))
    assert (world.settle(), keys()) == (["/old", "/small"], {"second-key"})
    with pytest.raises(Refusal, match="is or was in use"):
        world.up(inventory=KEYED, key="first-key", rotate_key=True)


def test_a_closed_server_stays_closed_through_a_restore_a_reboot_and_a_teammates_old_file(worlds):
    world = worlds(inventory=OPEN)
    assert settle.join(inventory_with(), False, asked("up", **TEAMMATE)).listen == "0.0.0.0"
    assert world.up(model="/bad", inventory=CLOSED, key="first-key").restores[0].verdict == "ready"
    assert world.access() == ("127.0.0.1", "first-key")
    world.end_ranks(reboot=True)
    world.settle()
    for who in (TEAMMATE, TEAMMATE, {"user": "stranger", "sender": "stranger:1"}):
        report = world.up(inventory=OPEN, **who)
        assert (report.restarted, codes(report)) == (False, {"inventory_differs"})
    assert world.access() == ("127.0.0.1", "first-key")
    report = world.up(inventory=OPEN, apply_inventory=True, **TEAMMATE)
    assert report.stopped[0].reason == "restarted for a change in listen, the API key"
    assert world.access() == ("0.0.0.0", "") and not files_holding("first-key")


def test_a_teammates_edit_counts_and_leaves_the_rest(worlds):
    world = worlds(inventory=OPEN)
    world.up(inventory=OPEN, **TEAMMATE)
    world.up(inventory=CLOSED, key="first-key")
    report = world.up(inventory=OPEN | {"keep": {"units": ["mine"]}}, **TEAMMATE)
    in_force = Record(report.number).spec().inventory
    assert (in_force.keep.units, in_force.listen, report.restarted) == (("mine",), "127.0.0.1", False)


def test_a_neighbour_with_the_old_access_is_named_with_a_command_that_cures_it(worlds):
    world = worlds(inventory=OPEN)
    world.up("small", "/small", 8001, inventory=OPEN, alongside=True)
    report = world.up(inventory=CLOSED, key="first-key")
    assert [f.fix.split("`")[1] for f in report.findings if f.code == "access_outdated"] == ["orchestrate rollback 2"]
    assert "asks for no API key" in status(inventory_with()).deployments[1].detail
    submit.start_rollback(2, inventory_with(**CLOSED), {}, asked("rollback"))
    assert world.access("small") == ("127.0.0.1", "first-key") and world.settle() == ["/old", "/small"]


@pytest.mark.parametrize("lost", ["api-key", "team.json"])
def test_the_records_stand_in_for_a_damaged_file(worlds, lost):
    world = worlds(inventory=KEYED, key="first-key")
    (state_dir() / "secrets" / lost).write_text("")
    assert not world.up(inventory=KEYED, key="their-own", **TEAMMATE).restarted
    assert key_file().read_text() == "first-key"


def test_a_refused_rotation_changes_no_key(worlds):
    world = worlds(inventory=KEYED, key="first-key")
    world.up("small", "/small", 8001, inventory=KEYED, alongside=True)
    assert world.up(inventory=KEYED, key="second-key", rotate_key=True, adopt_only=True).verdict == "refused"
    world.end_ranks()
    world.settle()
    assert world.access()[1] == world.access("small")[1] == key_file().read_text() == "first-key"
