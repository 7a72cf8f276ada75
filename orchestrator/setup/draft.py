"""The commented inventory that `init` writes."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.config.document import parse_document
from orchestrator.config.inventory import Gateway, Inventory, Keep
from orchestrator.config.load import inventory_from
from orchestrator.disk import write_atomically
from orchestrator.setup.hosts import Host
from orchestrator.setup.services import Service, listing
from orchestrator.setup.wiring import NETPLAN_FILE, Wiring
from orchestrator.text import printable

TOPOLOGIES = {
    "single": "One node",
    "direct": "Two nodes joined by an RDMA link",
    "switch": "Nodes on one RDMA switch",
    "mesh": "A mesh of RDMA links: ranks meet on the ordinary network, then use every RDMA device",
    "ethernet": "Nodes with no RDMA link between them",
}
_NOT_TEXT = {"null", "true", "false", "yes", "no", "on", "off", "y", "n"}


@dataclass(frozen=True)
class Choices:
    listen: str = "127.0.0.1"
    models: str | None = None
    api_key: str | None = None
    keep: Sequence[Service] = ()
    evict: Sequence[Service] = ()
    earlier: Inventory | None = None
    """Its other settings are carried over."""
    gateway: Gateway | None = None


def render(hosts: Sequence[Host], wiring: Wiring, services: Sequence[Service], choices: Choices) -> str:
    earlier = choices.earlier.model_dump(mode="json", exclude_defaults=True) if choices.earlier else {}
    lines = [_comment(f"{TOPOLOGIES[wiring.topology]}. Written by `orchestrate init`; edit it freely."), "version: 1"]
    if len({host.facts.user for host in hosts}) == 1:
        lines.append(f"user: {_scalar(hosts[0].facts.user)}")
    lines += ["", "# The first node is the head, which runs every rollout."]
    if wiring.netplans:
        lines.append(f"# The link works only once each node has the {NETPLAN_FILE} that `init` printed.")
    lines += ["nodes:", *(line for host in hosts for line in _node(host, wiring))]
    lines += ["", "# A folder of models on the nodes. The Hugging Face cache is searched too."]
    for host in hosts:
        lines += [_comment(f"  {host.name} has {n} in {folder}") for folder, n in host.model_counts.items() if n]
    lines.append(f"models: {_scalar(choices.models)}" if choices.models else "# models: /srv/models")
    lines += ["", "# Who can reach the server: 127.0.0.1 is the head alone, and 0.0.0.0 every network that it is on."]
    lines.append(f"listen: {_scalar(choices.listen)}")
    lines += ["", "# The name of the secret that clients must present, never its value."]
    lines.append(f"api_key: {choices.api_key}" if choices.api_key else "# api_key: SPARK_API_KEY")
    lines += ["", "# One address on the head that holds requests while a model is swapped or repaired."]
    gateway = choices.gateway or Gateway()
    written_as = _flow({"port": gateway.port} | gateway.model_dump(exclude_defaults=True))
    lines.append(f"{'' if choices.gateway else '# '}gateway: {written_as}")
    if services:
        lines += ["", "# Found running:", *(_comment(f"  {service}") for service in services)]
    lines += ["", "# Stopped without asking before every launch; never removed or disabled. `*` and `?` match."]
    lines += _section("evict", listing(choices.evict), earlier.pop("evict", {}))
    lines += ["", "# Never stopped. A model server under neither key is stopped only when it is in the way."]
    lines += _section("keep", listing(choices.keep), earlier.pop("keep", {}))
    written = {line.partition(":")[0] for line in lines} | {"example", "user", "api_key", "gateway"}
    if rest := [f"{key}: {_flow(value)}" for key, value in earlier.items() if key not in written]:
        lines += ["", *rest]
    return "\n".join(lines) + "\n"


def _node(host: Host, wiring: Wiring) -> Iterator[str]:
    facts = host.facts
    about = ", ".join(filter(None, [*dict.fromkeys(gpu.name for gpu in facts.gpus or ()), facts.arch]))
    yield f"  - name: {_scalar(host.name)}  {_comment(about)}"
    yield f"    ssh: {_scalar(host.ssh)}"
    if host.hf_cache:
        yield f"    hf_cache: {_scalar(host.hf_cache)}"
    end = wiring.ends.get(host.name)
    if host.interconnect and not (end and str(end.address.ip) == host.interconnect):
        yield f"    interconnect: {_scalar(host.interconnect)}"
    elif end:
        yield f"    interconnect: {end.address.ip}  {_comment(end.interface.name)}"
    elif wiring.topology != "single":
        yield "    # interconnect: give its address on a network that all the nodes share"


def _flow(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_scalar(key)}: {_flow(inner)}" for key, inner in value.items()) + "}"
    return _scalar(value) if isinstance(value, str) else json.dumps(value)


def _section(key: str, names: Keep, earlier: dict[str, Any]) -> list[str]:
    merged = earlier | {
        kind: list(dict.fromkeys([*earlier.get(kind, ()), *listed])) for kind, listed in names if listed
    }
    entries = [f"  {kind}: {_flow(value)}" for kind, value in merged.items()]
    return [f"{key}:", *entries] if entries else [f"# {key}: {{containers: [], units: [], processes: []}}"]


def _scalar(text: str) -> str:
    plain = re.fullmatch(r"([A-Za-z/]|~/)[\w./@-]*|\d+(\.\d+){3}", text, re.ASCII) and text.lower() not in _NOT_TEXT
    # Unlike JSON, YAML has no surrogate pairs, so a character beyond the basic plane is written as it is.
    return text if plain else '"' + "".join(c if ord(c) > 0xFFFF else json.dumps(c)[1:-1] for c in text) + '"'


def _comment(text: str) -> str:
    return "# " + "".join(character if character.isprintable() else " " for character in printable(text))


def save(path: Path, text: str) -> Inventory:
    """The file appears whole, and only if it loads."""
    inventory = inventory_from(parse_document(text, str(path)))
    if path.is_file() and (old := path.read_bytes()) != text.encode():
        # Its settings were carried over, but not its comments.
        write_atomically(path.with_name(f"{path.name}.bak"), old)
    write_atomically(path, text.encode(), private=False)
    return inventory
