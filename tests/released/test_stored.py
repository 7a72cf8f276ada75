"""The state folder that the release filled in the lab opens whole."""

import html
import json

import pytest

from tests.released import surface
from tests.released.compare import lost
from tests.released.release import pinned

ROLLOUTS = {row["number"]: row for row in pinned("readings")["history"]["rollouts"]}


def folder_of(user, number):
    return user.state / f"records/{number:06}"


def test_the_folder_holds_each_kind_of_rollout():
    kinds = {(row["trigger"], row["verdict"]) for row in ROLLOUTS.values()}
    assert kinds == {("up", "failed"), *((one, "ready") for one in ("up", "restore", "check", "rollback", "repair"))}


def test_history_status_and_diff_say_the_same_and_change_nothing(user):
    def contents():
        return {path: path.read_bytes() for path in user.state.rglob("*.json")}

    before = contents()
    assert lost(pinned("readings"), surface.readings(user)) == []
    assert lost(before, contents()) == []
    for line, wanted in (("history", "repair"), ("status", "small"), ("diff 1 2", "max-model-len")):
        shown = user.run(f"{line} -i here")
        assert wanted in shown.stdout and shown.stderr == ""


@pytest.mark.parametrize("number", ROLLOUTS)
def test_a_report_in_each_form(user, number):
    stored = json.loads((folder_of(user, number) / "report.json").read_text())
    assert lost(stored, user.json(f"report {number} -i here")) == []
    wanted = [stored["deployment"], stored["user"], *(finding["code"] for finding in stored["findings"])]
    for form in ("", "--markdown", "--html"):
        shown = user.run(f"report {number} -i here {form}")
        text = html.unescape(shown.stdout).replace("\\", "")
        assert shown.exit_code == 0 and [word for word in wanted if word not in text] == [], form


def test_every_saved_log_line_is_shown(user):
    logs = sorted(user.state.glob("records/*/logs/*.log"))
    assert len(logs) > len(ROLLOUTS)
    for path in logs:
        shown = user.run(f"logs --rollout {int(path.parents[1].name)} -i here --json")
        rows = [json.loads(line) for line in shown.stdout.splitlines()]
        assert [row["line"] for row in rows if row["rank"] == path.stem] == path.read_text().splitlines()


def test_recipe_and_inventory_keys_keep_their_defaults(user):
    """`diff` compares a spec with only the required keys, and one with each default that the release gave."""
    released = pinned("defaults")
    for number, spec in ((1, released["required"]), (2, released["whole"])):
        (folder_of(user, number) / "spec.json").write_text(json.dumps(spec))
    assert user.json("diff 1 2 -i here")["settings"] == []


@pytest.mark.parametrize(("file", "line"), [("state.json", "status"), ("records/000001/report.json", "report 1")])
def test_a_newer_format_is_refused(user, file, line):
    path = user.state / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    (finding,) = user.json(f"{line} -i here", 2)["findings"]
    assert finding["code"] == "newer_format" and "Upgrade" in finding["fix"]
