"""The lab's cables. No namespace has a default route, so nothing in the lab can reach anything outside it."""

import json
from pathlib import Path

from .cache import call

MANAGEMENT = "enP7s7"
CONTROLLER_ADDRESS = "10.77.1.1"
# One cable brings up two interfaces on a Spark; the other port's two stay down.
TWINS = {"enp1s0f1np1": "192.168.100", "enP2p1s0f1np1": "192.168.101"}
UNPLUGGED = ("enp1s0f0np0", "enP2p1s0f0np0")


def namespace(lab, member):
    return f"orchestrate-lab.{lab}.{member}"


def ip(netns, *commands):
    call("ip", "-n", netns, "-batch", "-", input="\n".join(commands) + "\n")


def interfaces(netns):
    return {link["ifname"]: link for link in json.loads(call("ip", "-n", netns, "-json", "address"))}


def create(controller, nodes):
    """Two nodes are cabled directly; any other number through a switch, which lives beside the controller."""
    call("ip", "-batch", "-", input="".join(f"netns add {member.netns}\n" for member in (controller, *nodes)))
    direct = len(nodes) == 2
    hub = ["link set lo up"]
    for number, interface in enumerate([MANAGEMENT] if direct else [MANAGEMENT, *TWINS]):
        hub.append(f"link add switch{number} up type bridge")
        for node in nodes:
            port = f"port{number}-{node.index}"
            hub.append(f"link add {port} mtu 9000 type veth peer name {interface} mtu 1500 netns {node.netns}")
            hub.append(f"link set {port} master switch{number} up")
    hub += ["link set switch0 mtu 1500", f"address add {CONTROLLER_ADDRESS}/24 dev switch0"]
    ip(controller.netns, *hub)
    if direct:
        ip(nodes[0].netns, *(f"link add {twin} type veth peer name {twin} netns {nodes[1].netns}" for twin in TWINS))
    for node in nodes:
        ip(node.netns, "link set lo up", f"link add {UNPLUGGED[0]} type veth peer name {UNPLUGGED[1]}")
        restore(node)


def restore(node):
    """Give a node's interfaces the addresses and the MTU that they start with, and bring them up."""
    wanted = {MANAGEMENT: node.address} | {twin: f"{subnet}.{10 + node.index}" for twin, subnet in TWINS.items()}
    links, commands = interfaces(node.netns), []
    for name, address in wanted.items():
        # NetworkManager leaves addresses that have no route of their own, so the next loss of the link would last.
        held = [one for one in links[name]["addr_info"] if one["family"] == "inet"]
        if [(one["local"], one["prefixlen"], one.get("noprefixroute")) for one in held] != [(address, 24, None)]:
            commands += [f"address del {one['local']}/{one['prefixlen']} dev {name}" for one in reversed(held)]
            commands.append(f"address add {address}/24 dev {name}")
        if links[name].get("qdisc") not in ("noop", "noqueue"):
            call("tc", "-n", node.netns, "qdisc", "del", "dev", name, "root")
        commands.append(f"link set {name} mtu 1500 up")
    ip(node.netns, *commands, "neigh flush all")


def remove(lab):
    for path in Path("/run/netns").glob(namespace(lab, "*")):
        call("ip", "netns", "delete", path.name)
