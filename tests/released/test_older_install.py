"""A teammate's older install, or the one that the timer runs, reads what this code stores."""

import subprocess
import sys
from datetime import UTC, datetime

import pytest

from orchestrator.records.store import Request, create_record
from tests.hosts import spec_for
from tests.released.release import unpack

READ = """
from orchestrator.errors import Refusal
from orchestrator.records.store import Record
try:
    print(Record(1).job().user, Record(1).spec().name)
except Refusal as refusal:
    print(refusal.code, refusal.fix)
"""
EVERY_SECTION = {"ray": {}, "process": {}, "container": {"image": "i"}, "router": {}, "prefill": {"gpus": [0]}}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    unpack(folder)
    return folder


@pytest.mark.parametrize(
    ("recipe", "read"),
    [
        (EVERY_SECTION, "ops chat"),
        ({"engine": "custom"}, "newer_format Upgrade orchestrate."),
        ({"command": ["serve"]}, "newer_format Upgrade orchestrate."),
    ],
    ids=["no new key", "a new value", "a new key"],
)
def test_it_opens_a_record_or_asks_to_be_upgraded(release, tmp_path, monkeypatch, recipe, read):
    monkeypatch.setenv("ORCHESTRATE_STATE", str(tmp_path))
    spec = spec_for(**recipe)
    record = create_record(Request(trigger="up", user="ops", started=datetime.now(UTC)), spec, {})
    assert record.spec().recipe == spec.recipe
    done = subprocess.run([sys.executable, "-c", READ], cwd=release, capture_output=True, text=True, timeout=60)
    assert done.stdout.strip() == read, done.stderr
