"""A seeded random walk of two laptops and two deployments through commands and faults.

After each step, what serves is compared with what the commands so far have asked for.
"""

import json
import os
import random
from dataclasses import dataclass

import pytest

from tests.lab.driving import STATE, Laptop, codes, containers, fresh, head_key, reports, status_with
from tests.lab.rig import wait_for

STEPS, SEED = int(os.environ.get("WALK_STEPS", "60")), int(os.environ.get("WALK_SEED", "1"))
PORTS, RANKS = {"chat": 8000, "small": 8001}, {"chat": 2, "small": 1}
LOOK = f"sh {STATE}/repair.sh python3"


@dataclass
class Serving:
    version: int
    verdict: str = "ready"


class Walk:
    def __init__(self, lab):
        self.lab, self.random = lab, random.Random(SEED)
        self.laptops = [Laptop(lab, name) for name in ("owner", "teammate")]
        self.serving, self.passed, self.good = {}, {}, {}
        self.versions, self.old_keys, self.printed = 0, [], []
        self.listen, self.in_file = "0.0.0.0", dict.fromkeys(self.laptops, "0.0.0.0")
        self.laptops[0]("init spark-a spark-b --listen 0.0.0.0")
        self.laptop, self.name = self.laptops[0], "chat"
        self.upgrade()
        self.laptops[1]("init spark-a spark-b")
        # The timer looks only at boot, so that each step has ended before it is judged.
        self.run("autostart on --every 3600")
        self.look()

    def run(self, line, expect=0):
        self.printed.append(json.dumps(result := self.laptop(line, expect)))
        return result

    def up(self, version, *words, expect=0):
        # Only the first `up` of the small model says --alongside.
        alongside = ["--alongside"] * (self.name == "small" and self.name not in self.serving)
        report = self.run(" ".join(["up", self.name, f"--set env.VERSION={version}", *alongside, *words]), expect)
        if expect == 0:
            self.serving[self.name], self.good[self.name] = Serving(version), version
            self.passed[report["number"]] = (self.name, version)
        assert all(stop["name"].startswith(f"{self.name} ") and stop["reason"] for stop in report["stopped"])
        return report

    def started(self):
        return {name: at for found in self.lab.each(containers) for name, at in found.items()}

    def look(self):
        """Lets the head look until every wanted rank runs, as its timer would."""

        def settled():
            self.lab.head.run(LOOK, timeout=600)
            busy = self.lab.head.run(f"flock -n {STATE}/lock true", check=False).returncode
            return not busy and len(self.started()) == sum(RANKS[name] for name in self.serving)

        wait_for(settled, "the repairs", 300, 0.5)

    def may_change(self, step):
        """Takes the step, and gives the deployments that it is allowed to restart or stop."""
        self.laptop, self.name = self.random.choice(self.laptops), self.random.choice(list(PORTS))
        if self.name not in self.serving and step not in (Walk.upgrade, Walk.power_cut):
            step = Walk.upgrade
        print(step.__name__, self.name, self.laptop.home.name, flush=True)
        return step(self)

    def upgrade(self):
        self.versions += 1
        report = self.up(self.versions)
        assert all("env.VERSION" in stop["reason"] for stop in report["stopped"])
        return [self.name]

    def same_again(self):
        assert not self.up(self.serving[self.name].version)["restarted"]
        return []

    def refused(self):
        assert codes(self.up(0, "--set model=/srv/models/absent", expect=2))
        return []

    def bad_upgrade(self):
        report = self.up(0, "--set env.FAST_CRASH_RANK=0", expect=1)
        assert report["findings"][0]["node"] == "spark-a" and [one["verdict"] for one in report["restores"]] == [
            "ready"
        ]
        assert (
            len(list(self.lab.head.path(f"{STATE}/records/{report['number']:06}/logs").glob("*.log")))
            == RANKS[self.name]
        )
        self.serving[self.name] = Serving(self.good[self.name])
        return [self.name]

    def too_slow(self):
        self.versions += 1
        self.up(self.versions, "--set ready.min_tokens_per_second=1e9", expect=1)
        self.serving[self.name] = Serving(self.versions, "not_ready")
        return [self.name]

    def rollback(self):
        number = self.random.choice([number for number, (name, _) in self.passed.items() if name == self.name])
        self.run(f"rollback {number}")
        self.good[self.name] = self.passed[number][1]
        self.serving[self.name] = Serving(self.good[self.name])
        return [self.name]

    def check(self):
        ready = self.serving[self.name].verdict == "ready"
        report = self.run(f"check {self.name}", expect=0 if ready else 1)
        if ready:
            self.passed[report["number"]] = (self.name, self.serving[self.name].version)
        return []

    def down(self):
        assert self.run(f"down {self.name}")["stopped"] == [self.name]
        del self.serving[self.name]
        return [self.name]

    def rotate_key(self):
        self.old_keys.append(head_key(self.lab))
        assert "key_replaced" in codes(self.up(self.serving[self.name].version, "--rotate-key"), "warning")
        return list(PORTS)

    def open_or_close(self):
        listen = {"0.0.0.0": "127.0.0.1", "127.0.0.1": "0.0.0.0"}[self.in_file[self.laptop]]
        self.laptop.edit(f"listen: {self.in_file[self.laptop]}", f"listen: {listen}")
        self.listen = self.in_file[self.laptop] = listen
        for name in list(self.serving):
            self.name = name
            self.up(self.serving[self.name].version)
        return list(PORTS)

    def kill_rank(self):
        node = self.random.choice(self.lab.nodes[: RANKS[self.name]])
        node.run(f"docker kill orchestrate-{self.name}-{node.name}")
        # A person's `up` and a long enough quiet both reset the count of attempts; the walk cannot wait for the second.
        state = self.lab.head.path(f"{STATE}/state.copy.json")
        if json.loads(state.read_text())["deployments"][self.name]["attempts"]:
            self.up(self.serving[self.name].version)
        else:
            self.look()
            assert node.name in reports(self.lab)[-1]["summary"]
        return [self.name]

    def power_cut(self):
        nodes = self.random.choice([self.lab.nodes, [self.lab.head], [self.lab.worker]])
        for node in nodes:
            node.power_cut()
        for node in nodes:
            node.boot()
        self.look()
        return list(PORTS) if self.lab.head in nodes else ["chat"]

    def damage_state(self):
        self.lab.head.run(f"truncate -s0 {STATE}/state.json")
        return []

    def judge(self):
        lab, key = self.lab, head_key(self.lab)
        healthy = all(one.verdict == "ready" for one in self.serving.values())
        status = self.run("status", expect=0 if healthy else 1)["deployments"]
        assert {one["name"]: (one["state"], one["verdict"]) for one in status} == {
            name: ("running", one.verdict) for name, one in self.serving.items()
        }
        assert len(self.started()) == sum(RANKS[name] for name in self.serving)
        for name, port in PORTS.items():
            if name not in self.serving:
                assert status_with(lab, key, port, lab.head) == "000"
                continue
            version = lab.head.run(f"docker exec orchestrate-{name}-spark-a printenv VERSION").stdout
            assert (int(version), status_with(lab, key, port, lab.head)) == (self.serving[name].version, "200")
            assert status_with(lab, key, port) == ("200" if self.listen == "0.0.0.0" else "000")
            assert all(status_with(lab, old, port, lab.head) == "401" for old in self.old_keys[-2:])
        assert not any(secret in "".join(self.printed) for secret in (key, *self.old_keys))
        search = f"grep -rlF -f- {STATE} --exclude-dir versions"
        for node in lab.nodes if self.old_keys else ():
            assert node.run(search, input="\n".join(self.old_keys), check=False).stdout == ""


KINDS = [
    *(Walk.upgrade, Walk.same_again, Walk.refused, Walk.bad_upgrade, Walk.too_slow, Walk.rollback, Walk.check),
    *(Walk.down, Walk.rotate_key, Walk.open_or_close, Walk.kill_rank, Walk.power_cut, Walk.damage_state),
]


@pytest.mark.slow
def test_the_promises_hold_after_every_step(lab):
    fresh(lab).recipe("small", nodes=1, port=8001, args={"gpu-memory-utilization": 0.1})
    walk = Walk(lab)
    steps = (KINDS * STEPS)[:STEPS]
    walk.random.shuffle(steps)
    for step in steps:
        before = walk.started()
        touched = walk.may_change(step)
        after = walk.started()
        assert all(after.get(name) == at for name, at in before.items() if name.split("-")[1] not in touched)
        walk.judge()
