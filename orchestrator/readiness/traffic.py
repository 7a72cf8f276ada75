"""How much a server has to do, from its own metrics. It sends no request that generates."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass

from orchestrator.engines.base import Gauges
from orchestrator.model import Value
from orchestrator.readiness.client import Client
from orchestrator.readiness.reply import count_at, dig, list_at
from orchestrator.readiness.server import APIS


class Traffic(Value):
    """None is unknown."""

    running: int | None = None
    waiting: int | None = None
    kv_use: float | None = None
    """From 0 to 1."""
    tokens_per_second: float | None = None
    """Generated, for all requests together."""

    @property
    def under_way(self) -> int:
        return (self.running or 0) + (self.waiting or 0)


@dataclass(frozen=True)
class _Reading:
    traffic: Traffic
    generated: Mapping[str, float]
    """Tokens so far, by replica or by request."""
    taken: float


def read_traffic(url: str, api_key: str | None, timeout: float) -> Traffic:
    """Without the rate, which takes time."""
    return _read(Client(url, api_key), timeout).traffic


def measure_traffic(url: str, api_key: str | None, seconds: float) -> Traffic:
    """Only a server that is at work costs the `seconds`."""
    client = Client(url, api_key)
    before = _read(client, 1)
    if not before.traffic.running:
        return before.traffic.model_copy(update={"tokens_per_second": 0.0 if before.traffic.running == 0 else None})
    time.sleep(seconds)
    after = _read(client, 1)
    if not (before.generated and after.generated):
        return before.traffic
    tokens = sum(max(0, count - before.generated.get(key, 0)) for key, count in after.generated.items())
    return after.traffic.model_copy(update={"tokens_per_second": round(tokens / (after.taken - before.taken), 1)})


def _read(client: Client, timeout: float) -> _Reading:
    reply = client.fetch("/metrics", timeout=timeout)
    metrics = reply.document if isinstance(reply.document, str) and not reply.failure else ""
    # The metrics tell the engine, which under `engine: custom` the recipe does not.
    for gauges in (api.gauges for api in APIS.values() if api.gauges):
        if running := samples(metrics, gauges.running, gauges.replica_label):
            waiting = samples(metrics, gauges.waiting, gauges.replica_label)
            kv_use = [use for name in gauges.kv_use for use in samples(metrics, name, gauges.replica_label).values()]
            traffic = Traffic(
                running=round(sum(running.values())),
                waiting=round(sum(waiting.values())) if waiting else None,
                kv_use=max(kv_use, default=None),
            )
            generated = _generated(client, gauges, metrics, timeout)
            return _Reading(traffic, generated, time.monotonic())
    return _Reading(Traffic(), {}, time.monotonic())


def _generated(client: Client, gauges: Gauges, metrics: str, timeout: float) -> dict[str, float]:
    if not gauges.requests_route:
        return samples(metrics, gauges.generated, gauges.replica_label)
    entries = list_at(client.fetch(gauges.requests_route, timeout=timeout).document)
    return {
        str(dig(entry, gauges.request_id)): count
        for entry in entries
        for path in gauges.request_tokens
        if (count := count_at(entry, *path)) is not None
    }


def samples(metrics: str, selector: str, replica_label: str) -> dict[str, float]:
    """By replica, its largest value: the others repeat it for another rank, or are parts of it.

    `selector` is a metric's name, perhaps with one label as in `tokens{mode="decode"}`.
    """
    name, _, wanted = selector.rstrip("}").partition("{")
    number = r"[0-9]{1,20}(?:\.[0-9]*)?(?:[eE][-+]?[0-9]{1,2})?"
    found: dict[str, float] = {}
    for labels, value in re.findall(rf"(?m)^{re.escape(name)}(\{{.*\}})? +({number})(?: +[0-9]+)?\r?$", metrics):
        if wanted in labels:
            replica = "".join(re.findall(rf'[{{,]{replica_label}="([^"]*)"', labels))
            found[replica] = max(float(value), found.get(replica, 0))
    return found
