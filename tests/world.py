"""The real runner, records and repair over a made-up node."""

import itertools
import os
from contextlib import nullcontext
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from orchestrator import preflight, readiness, staging
from orchestrator.config.spec import Pins
from orchestrator.findings import Finding
from orchestrator.nodes import gather
from orchestrator.nodes.cluster import Cluster
from orchestrator.nodes.facts import LABEL, Instance
from orchestrator.nodes.local import LocalShell
from orchestrator.operations import submit
from orchestrator.records import state
from orchestrator.records.lock import Lock
from orchestrator.records.state import load_state
from orchestrator.records.store import Record, Request, create_record
from orchestrator.recovery import repair, triage
from orchestrator.rollout import evict, phases
from orchestrator.rollout.control import Control
from orchestrator.rollout.verify import Outcome
from orchestrator.rollout.worker import carry_out
from tests.hosts import Host, spec_for

OLD = spec_for("chat", model="/old", addresses=[None], inventory={"evict": {"page_cache": False}})


def asked(trigger, **options):
    return Request(trigger=trigger, user="ops", started=datetime.now(UTC), **options)


class Killed(BaseException):
    pass


class World(LocalShell):
    """A node that only keeps a list of its ranks."""

    def __init__(self):
        super().__init__("a")
        self.ranks, self.launched, self.boot, self.steps_left = {}, [], "first", None
        self.broken, self.looks, self.booting = {"/bad"}, [], False

    def step(self):
        if self.steps_left == 0:
            self.steps_left = None
            raise Killed
        self.steps_left = self.steps_left and self.steps_left - 1

    def facts(self, *_):
        return Host().facts(
            instances=tuple(self.ranks.values()), boot_id=self.boot, booting=self.booting and self.looks[-1] == "full"
        )

    def call(self, script, *, jobs=(), argv=(), brief=False, **_):
        if script == "facts":
            self.looks.append("brief" if brief else "full")
        for job in jobs:
            self.step()
            del self.ranks[job[0][1][-1]]
        if script == "start":
            self.step()
            labels = dict(word.removeprefix(LABEL).split("=") for word in argv if word.startswith(LABEL))
            name, number, ports = argv[argv.index("--name") + 1], int(labels["rollout"]), (int(labels["ports"]),)
            identity = (labels["deployment"], "a", number, labels["fingerprint"])
            assert name not in self.ranks
            self.ranks[name] = Instance("a", "docker", name, *identity, (0,), ports, True)
            self.launched.append(Record(number).spec().recipe.model)
        return {"status": 0} if script == "start" else []

    def probe_server(self, context):
        self.step()
        if context.spec.recipe.model in self.broken:
            return Outcome("failed", [Finding(code="garbage_output", severity="error", message="Garbage.")])
        return Outcome("ready")

    def up(self, name="chat", model="/old", port=8000, **request):
        spec = OLD.model_copy(
            update={"name": name, "recipe": OLD.recipe.model_copy(update={"model": model, "port": port})}
        )
        with Lock.try_take() as lock:
            record = create_record(asked("up", **request), spec, {})
            return carry_out(record, lock, Control())

    def start(self, lock, request, spec, secrets, doing):
        """In place of a detached runner."""
        return carry_out(create_record(request, spec, secrets), lock, Control()).number

    def end_ranks(self, *, reboot=False):
        self.ranks = {name: replace(rank, running=False, exit_code=255) for name, rank in self.ranks.items()}
        self.boot += "+" * reboot

    def settle(self):
        """Looks until one changes nothing, and gives the models that then serve."""
        for _ in range(10):
            before = load_state(), dict(self.ranks)
            repair.main()
            if (load_state(), self.ranks) == before:
                return sorted(Record(rank.rollout).spec().recipe.model for rank in self.ranks.values() if rank.running)
        raise AssertionError(f"Repairs never end: {self.launched}")


@pytest.fixture
def worlds(tmp_path, monkeypatch):
    numbers, save, decide = itertools.count(), state.save, triage.decide
    pulse = readiness.Pulse(reachable=True, generated=True, refused=False, activity="1")

    def new():
        world = World()
        monkeypatch.setenv("ORCHESTRATE_STATE", str(tmp_path / str(next(numbers))))
        for module, name, stand_in in (
            (Cluster, "__getitem__", lambda *_: world),
            (gather, "read_facts", world.facts),
            (state, "save", lambda *what: (world.step(), save(*what))),
            (phases, "await_server", lambda _: None),
            (phases, "probe_server", world.probe_server),
            (phases, "Watch", lambda context, *_, **__: nullcontext(context)),
            (evict, "read_log_within", lambda *_: ()),
            (preflight, "check_nodes", lambda *_: []),
            (preflight, "check_launch", lambda *_, **__: []),
            (staging, "stage", lambda *_, **__: staging.Staged(Pins())),
            (staging, "protect_images", lambda *_: None),
            (staging, "preview", lambda *_: staging.Staged(Pins())),
            (readiness, "take_pulse", lambda *_: pulse),
            (repair, "listen_for_signals", lambda control: None),
            (triage, "decide", lambda deployment, look, hang_after, _: decide(deployment, look, hang_after, every=0)),
            (submit, "_start", world.start),
            (os, "fsync", lambda _: None),
        ):
            monkeypatch.setattr(module, name, stand_in)
        assert world.up().verdict == "ready"
        return world

    return new
