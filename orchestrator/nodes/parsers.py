"""From the raw text of a node's commands and files to facts. A line that makes no sense is passed over."""

import ipaddress
import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from orchestrator.nodes.facts import (
    TICKS_A_SECOND,
    Container,
    Gpu,
    GpuHolder,
    Interface,
    Listener,
    Process,
    RdmaDevice,
    Unit,
)
from orchestrator.text import MIB


def number(text: str) -> int | None:
    """None for `[N/A]`, `Not Supported` and the like."""
    match = re.match(r"\s*([0-9]{1,20})", text)
    return int(match[1]) if match else None


def _mebibytes(text: str) -> int | None:
    return None if (size := number(text)) is None else size * MIB


def _rows(text: str, least: int) -> list[list[str]]:
    rows = ([cell.strip() for cell in line.split(",")] for line in text.splitlines())
    return [row for row in rows if len(row) >= least]


def parse_meminfo(text: str) -> dict[str, int]:
    return {name: int(size) * 1024 for name, size in re.findall(r"^(\w+):\s+([0-9]{1,20}) kB", text, re.MULTILINE)}


def parse_gpus(text: str) -> tuple[Gpu, ...]:
    return tuple(
        Gpu(position, uuid, ", ".join(name), _mebibytes(total), _mebibytes(free))
        for index, uuid, *name, total, free in _rows(text, 5)
        if (position := number(index)) is not None
    )


def parse_holders(text: str) -> tuple[GpuHolder, ...]:
    return tuple(
        GpuHolder(uuid, holder, ", ".join(name), _mebibytes(memory))
        for uuid, pid, *name, memory in _rows(text, 4)
        if (holder := number(pid)) is not None
    )


def parse_interfaces(text: str) -> tuple[Interface, ...]:
    return tuple(
        Interface(
            link["ifname"],
            "LOWER_UP" in link.get("flags", ()),
            link.get("mtu", 0),
            tuple(f"{entry['local']}/{entry['prefixlen']}" for entry in link.get("addr_info", ()) if "local" in entry),
        )
        for link in json.loads(text)
        if "ifname" in link
    )


def parse_rdma_device(raw: Mapping[str, Any]) -> RdmaDevice:
    ipv4_gids = {
        index: str(ipaddress.IPv4Address(int(match[1] + match[2], 16)))
        for index, gid, kind in sorted(raw["gids"])
        if "v2" in kind and (match := re.match(r"(?:0000:){5}ffff:([0-9a-f]{4}):([0-9a-f]{4})", gid))
    }
    netdev = raw["netdevs"][0] if raw["netdevs"] else ""
    return RdmaDevice(raw["name"], netdev, "ACTIVE" in raw["state"], "InfiniBand" in raw["link_layer"], ipv4_gids)


def parse_process(raw: Mapping[str, Any]) -> Process | None:
    # The name in brackets may itself hold spaces and brackets.
    after_name = raw["stat"].rpartition(")")[2].split()
    status = dict(re.findall(r"^(\w+):[ \t]*(.*)$", raw["status"], re.MULTILINE))
    pid = number(raw["stat"])
    if pid is None or len(after_name) < 20:
        return None
    argv = raw["command"].rstrip("\0").split("\0")
    return Process(
        pid=pid,
        parent=number(after_name[1]) or 0,
        uid=number(status.get("Uid", "")) or 0,
        started=number(after_name[19]) or 0,
        # A process that retitled itself has all its words in one.
        argv=tuple(argv[0].split() if len(argv) == 1 else argv),
        cgroup=parse_cgroup(raw["cgroup"]),
        memory=(number(status.get("RssAnon", "")) or 0) * 1024,
        inner_pid=number(status.get("NSpid", "").rpartition("\t")[2]) or pid,
        visible_gpus=raw["devices"][0].partition("=")[2] if raw["devices"] else None,
        stopped=after_name[0] == "T",
        cpu_seconds=sum(number(ticks) or 0 for ticks in after_name[11:13]) / TICKS_A_SECOND,
        folder=raw.get("folder", ""),
        variables=tuple(raw.get("variables", ())),
        script=raw.get("script", ""),
    )


def parse_cgroup(text: str) -> str:
    """The path in the hierarchy that systemd manages, under cgroup v1 or v2."""
    paths = dict(re.findall(r"^\d+:([^:\n]*):(.*)$", text, re.MULTILINE))
    return next((path for name in ("", "name=systemd") if (path := paths.get(name, "/")) != "/"), "")


def parse_listeners(text: str) -> tuple[Listener, ...]:
    """Reads `ss -Hltnpe`, which names the cgroup even of a socket whose process it may not see."""
    listeners = []
    for line in text.splitlines():
        if match := re.match(r"LISTEN\s+\d+\s+\d+\s+\[?(\S*?)\]?(?:%\S+)?:([0-9]{1,5})\s", line):
            pids = tuple(sorted({int(pid) for pid in re.findall(r"pid=([0-9]{1,10})", line)}))
            cgroup = re.search(r"cgroup:(/\S*)", line)
            listeners.append(Listener(int(match[2]), match[1], pids, cgroup[1] if cgroup else ""))
    return tuple(listeners)


def parse_proc_listeners(text: str) -> tuple[Listener, ...]:
    """Reads `/proc/net/tcp`, for a node without `ss`."""
    ports = re.findall(r"^\s*\d+: [0-9A-F]+:([0-9A-F]{4}) [0-9A-F]+:0000 0A ", text, re.MULTILINE)
    return tuple(Listener(int(port, 16), "*") for port in ports)


def parse_containers(text: str) -> tuple[Container, ...]:
    return tuple(map(_container, json.loads(text)))


def _container(raw: Mapping[str, Any]) -> Container:
    config, host, state = raw["Config"], raw["HostConfig"], raw["State"]
    host_network = host.get("NetworkMode") == "host"
    # On the host's network Docker keeps the bindings, but ignores them.
    bindings = [b for port in (host.get("PortBindings") or {}).values() for b in port or () if not host_network]
    return Container(
        id=raw["Id"],
        name=raw["Name"].lstrip("/"),
        image=config.get("Image", ""),
        status=state["Status"],
        pid=state.get("Pid", 0),
        exit_code=state.get("ExitCode", 0),
        command=(raw.get("Path", ""), *(raw.get("Args") or ())),
        labels=config.get("Labels") or {},
        removed_on_stop=bool(host.get("AutoRemove")),
        gpus=_container_gpus(host, dict(entry.split("=", 1) for entry in config.get("Env") or ())),
        host_network=host_network,
        published_ports=tuple(filter(None, (number(binding.get("HostPort", "")) for binding in bindings))),
        ended=datetime.fromisoformat(state["FinishedAt"]).timestamp() if state.get("FinishedAt") else None,
        gpus_by_hook=_gpus_by_hook(host),
    )


def _gpus_by_hook(host: Mapping[str, Any]) -> bool:
    requested = any(request.get("Driver") != "cdi" for request in host.get("DeviceRequests") or ())
    named = any(device.get("PathOnHost") == "/dev/nvidiactl" for device in host.get("Devices") or ())
    return (requested or host.get("Runtime") == "nvidia") and not named and not host.get("Privileged")


def _container_gpus(host: Mapping[str, Any], environment: Mapping[str, str]) -> str:
    granted = ""
    for request in host.get("DeviceRequests") or ():
        chosen = [device.rpartition("=")[2] for device in request.get("DeviceIDs") or ()]
        granted = ",".join(chosen or map(str, range(request.get("Count") or 0))) or "all"
    if not granted and host.get("Runtime") == "nvidia":
        granted = environment.get("NVIDIA_VISIBLE_DEVICES", "")
    devices = [device.get("PathOnHost", "") for device in host.get("Devices") or ()]
    if not granted and (host.get("Privileged") or any("nvidia" in device for device in devices)):
        granted = "all"
    return environment.get("CUDA_VISIBLE_DEVICES", granted) if granted == "all" else granted


def parse_units(text: str, *, of_user: bool) -> tuple[Unit, ...]:
    """Reads `systemctl show`. A unit that may be on its way to a restart counts as running."""
    units = []
    for block in text.split("\n\n"):
        unit = dict(line.partition("=")[::2] for line in block.splitlines())
        if unit.get("Id") and unit.get("ActiveState") in ("active", "reloading", "activating", "deactivating"):
            words = " ; ".join(re.findall(r"argv\[\]=(.*?) ; ignore_errors=", block, re.DOTALL)).split()
            cgroup, transient = unit.get("ControlGroup", ""), unit.get("Transient") == "yes"
            settled, folder = unit["ActiveState"] == "active", unit.get("WorkingDirectory", "").lstrip("!-")
            units.append(Unit(unit["Id"], cgroup, tuple(words), of_user, transient, settled, folder))
    return tuple(units)
