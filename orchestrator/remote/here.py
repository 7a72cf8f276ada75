"""The nodes as seen from the machine where the command was typed."""

import getpass
import ipaddress
import socket
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from orchestrator.config.inventory import Destination, Inventory, Node
from orchestrator.nodes.local import LocalShell
from orchestrator.nodes.openssh import SshSettings, known_keys, resolve
from orchestrator.nodes.shell import Shell
from orchestrator.text import authority

_CONNECT_SECONDS = 2


def shell_from_here(inventory: Inventory, node: Node, connect_timeout: float | None = None) -> Shell:
    """The caller closes it."""
    return shell_to(node.name, inventory.destination(node), connect_timeout)


def shell_to(name: str, destination: Destination | None, connect_timeout: float | None = None) -> Shell:
    if destination is None:
        return LocalShell(name)
    settings = resolve(destination)
    if settings.user == getpass.getuser() and is_this_machine(settings):
        return LocalShell(name)
    from orchestrator.nodes.ssh import SshShell

    return SshShell(name, replace(settings, connect_timeout=connect_timeout or settings.connect_timeout))


def is_this_machine(settings: SshSettings) -> bool:
    """An address of ours is not enough: a port may be forwarded, and a laptop may get a node's address elsewhere."""
    if sys.platform != "linux" or settings.proxy or not (address := _own_address(settings.hostname)):
        return False
    if settings.port != 22 and ipaddress.ip_address(address).is_loopback:
        return False
    if trusted := known_keys(settings).trusted:
        return bool(trusted & _own_host_keys())
    # A node seldom has its own key on record, whereas a laptop has the node's, unless it keeps none at all.
    has_our_name = settings.hostname.split(".")[0].lower() in (socket.gethostname().split(".")[0].lower(), "localhost")
    return settings.port == 22 and (has_our_name or not settings.accepts_new_keys)


def _own_address(host: str) -> str | None:
    """Connecting a datagram socket sends nothing, and shows which address the kernel would send from."""
    with suppress(OSError, ValueError):
        family, kind, _, _, target = socket.getaddrinfo(host, 22, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            if probe.getsockname()[0] == target[0] or ipaddress.ip_address(target[0]).is_loopback:
                return str(target[0])
    return None


def _own_host_keys() -> set[tuple[str, ...]]:
    with suppress(OSError):
        return {tuple(file.read_text().split()[:2]) for file in Path("/etc/ssh").glob("ssh_host_*_key.pub")}
    return set()


def endpoint_from_here(inventory: Inventory, node: Node | str, port: int) -> tuple[str, bool]:
    """The server's URL, without a path, as this machine would use it, and whether a TCP connection succeeds."""
    node = next(one for one in inventory.nodes if node in (one, one.name))
    settings = resolve(destination) if (destination := inventory.destination(node)) else None
    elsewhere = settings.hostname if settings and not is_this_machine(settings) else None
    host = inventory.server_host(elsewhere)
    # Whatever answers at an address of this machine is not that node.
    if elsewhere and _own_address(host):
        return _url(inventory.server_host(node.name), port), False
    with suppress(OSError), socket.create_connection((host, port), _CONNECT_SECONDS):
        return _url(host, port), True
    return _url(host, port), False


def _url(host: str, port: int) -> str:
    return f"http://{authority(host.replace('%', '%25'), port)}"
