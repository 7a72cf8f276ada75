"""From a node's `interconnect` address to its interface and RDMA devices. Nodes may be cabled on different ports."""

import ipaddress
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from orchestrator.config.inventory import Node
from orchestrator.nodes.facts import Facts, RdmaDevice


@dataclass(frozen=True)
class Link:
    interface: str
    rdma_devices: tuple[str, ...] = ()
    mesh: bool = False


def links(nodes: Sequence[Node], facts: Mapping[str, Facts]) -> dict[str, Link]:
    found = {node.name: _link(node.interconnect or "", facts[node.name], len(nodes)) for node in nodes}
    # NCCL pairs devices by position, so a twin that only one node can use is of no use.
    usable = min(len(link.rdma_devices) for link in found.values())
    shared = [
        set.intersection(*(_subnets(facts[name], link.rdma_devices[position]) for name, link in found.items()))
        for position in range(usable)
    ]
    # Nor is one in a subnet of its own, unless the first devices are too, as in a mesh or a routed fabric.
    routed = any(link.mesh for link in found.values()) or not any(shared[:1])
    positions = [position for position in range(usable) if routed or shared[position]]
    return {
        name: Link(link.interface, tuple(link.rdma_devices[at] for at in positions), link.mesh and usable > 0)
        for name, link in found.items()
    }


def _subnets(facts: Facts, device: str) -> set[ipaddress.IPv4Network]:
    netdev = next(found.netdev for found in facts.rdma if found.name == device)
    return {subnet for found in facts.interfaces or () if found.name == netdev for subnet in found.subnets}


def _link(address: str, facts: Facts, node_count: int) -> Link:
    if address.startswith("127."):
        return Link("lo")
    interface = facts.interface_with(address)
    if interface is None:
        return Link(f"<the interface that has {address}>")
    usable = [device for device in facts.rdma if device.active and (device.ipv4_gids or device.infiniband)]
    if not facts.rdma_files or not usable:
        return Link(interface.name)
    own = next((device for device in usable if device.netdev == interface.name), None)
    # In a mesh no fast subnet reaches every node, so `interconnect` is on another network.
    mesh = own is None and node_count > 2 and len({physical_port(device) for device in usable}) > 1
    if not mesh:
        usable = [device for device in usable if physical_port(device) == physical_port(own or usable[0])]
    ordered = sorted(usable, key=lambda device: (device != own, "P" in device.name, device.name))
    return Link(interface.name, tuple(device.name for device in ordered), mesh)


def physical_port(device: RdmaDevice) -> str:
    """One cable brings up two devices, one on each PCIe link. They share the PCI function in their names."""
    match = re.search(r"f(\d+)(?:np\d+)?$", device.netdev)
    return match[1] if match else ""
