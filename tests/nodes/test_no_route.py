import errno
import socket
import sys

import pytest

from orchestrator.nodes.openssh import SshSettings
from orchestrator.nodes.shell import NoAnswer
from orchestrator.nodes.ssh import SshShell


@pytest.mark.parametrize(
    ("platform", "number", "blamed"),
    [("darwin", errno.EHOSTUNREACH, True), ("darwin", errno.ECONNREFUSED, False), ("linux", errno.EHOSTUNREACH, False)],
)
def test_no_route_on_a_mac_points_to_the_local_network_permission(monkeypatch, platform, number, blamed):
    def blocked(*_):
        raise OSError(number, "No route to host")

    monkeypatch.setattr(socket, "create_connection", blocked)
    monkeypatch.setattr(sys, "platform", platform)
    with pytest.raises(NoAnswer) as raised:
        SshShell("a", SshSettings("a", "127.0.0.1", 1, "ops", "a")).start(["true"])
    assert ("Privacy & Security, Local Network" in raised.value.fix) == blamed
