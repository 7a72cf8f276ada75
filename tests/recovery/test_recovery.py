"""The real runner, records and repair over a made-up node, with the runner killed before each change."""

import itertools
import os
from contextlib import nullcontext, suppress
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
from orchestrator.operations.down import down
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


class Killed(BaseException):
    pass


class World(LocalShell):
    """A node that only keeps a list of its ranks."""

    def __init__(self):
        super().__init__("a")
        self.ranks, self.launched, self.boot, self.steps_left = {}, [], "first", None
        self.broken = {"/bad"}

    def step(self):
        if self.steps_left == 0:
            self.steps_left = None
            raise Killed
        self.steps_left = self.steps_left and self.steps_left - 1

    def facts(self, *_):
        return Host().facts(instances=tuple(self.ranks.values()), boot_id=self.boot)

    def call(self, script, *, jobs=(), argv=(), **_):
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
            record = create_record(Request(trigger="up", user="ops", started=datetime.now(UTC), **request), spec, {})
            return carry_out(record, lock, Control())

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
            (readiness, "take_pulse", lambda *_: pulse),
            (repair, "listen_for_signals", lambda control: None),
            (triage, "decide", lambda deployment, look, hang_after, _: decide(deployment, look, hang_after, every=0)),
            (os, "fsync", lambda _: None),
        ):
            monkeypatch.setattr(module, name, stand_in)
        assert world.up().verdict == "ready"
        return world

    return new


def killed_at_each_step(worlds, action):
    for steps in itertools.count():
        world = worlds()
        with suppress(Killed):
            action(world, steps)
        finished, world.steps_left = world.steps_left is not None, None
        yield world
        if finished:
            assert steps > 3
            return


@pytest.mark.parametrize(
    ("name", "model", "reboot"),
    [("chat", "/new", True), ("other", "/new", False), ("chat", "/bad", False), ("other", "/bad", True)],
)
def test_a_runner_killed_at_any_step_ends_with_one_good_model(worlds, name, model, reboot):
    def upgrade(world, steps):
        world.steps_left = steps
        world.up(name, model)

    for world in killed_at_each_step(worlds, upgrade):
        attended, passed = len(world.launched), Record(load_state().of(name).last_good or 1).spec().recipe.model
        if reboot:
            world.end_ranks(reboot=True)
        assert world.settle() in (["/old"], ["/new"])
        assert world.launched[attended:] in ([], [passed])
        (wanted,), (rank,) = load_state().wanted, world.ranks.values()
        assert (wanted, load_state().of(wanted).verdict) == (rank.deployment, "ready")


def test_two_models_that_a_failure_displaced_both_come_back(worlds):
    def upgrade(world, steps):
        world.up("small", "/small", 8001, alongside=True)
        world.steps_left = steps
        world.up("other", "/bad")

    for world in killed_at_each_step(worlds, upgrade):
        assert (world.settle(), sorted(load_state().wanted)) == (["/old", "/small"], ["chat", "small"])


def test_a_second_up_restarts_nothing_and_both_outcomes_of_a_failure_are_reported(worlds):
    world = worlds()
    assert not world.up().restarted
    report = world.up("other", "/bad")
    assert (report.verdict, [(one.deployment, one.verdict) for one in report.restores]) == (
        "failed",
        [("chat", "ready")],
    )
    assert world.launched == ["/old", "/bad", "/old"]


def test_a_failure_left_for_debugging_keeps_the_way_back(worlds):
    world = worlds()
    world.up("other", "/bad", restore_on_failure=False)
    assert world.settle() == ["/bad"]
    assert [one.deployment for one in world.up("third", "/bad").restores] == ["chat"]
    assert (world.settle(), load_state().wanted) == (["/old"], ["chat"])


def test_a_reboot_brings_back_what_was_up_and_not_what_was_down(worlds):
    world = worlds()
    world.up("small", "/small", 8001, alongside=True)
    world.end_ranks(reboot=True)
    assert world.settle() == ["/old", "/small"]
    down(OLD.inventory, "chat", False, "ops")
    world.end_ranks(reboot=True)
    assert world.settle() == ["/small"]


def test_a_crash_loop_parks_after_three_launches_until_a_person_starts_it(worlds):
    world = worlds()
    world.broken.add("/old")
    world.end_ranks()
    assert (world.settle(), len(world.launched)) == ([], 4)
    assert "parked after 3" in load_state().of("chat").parked
    world.broken.clear()
    assert world.up().verdict == "ready" and not load_state().of("chat").parked
