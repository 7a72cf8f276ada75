"""The gateway's process, when it is killed or cannot start, and an engine that is odd on the wire."""

import os
import shutil
import signal
import socket
from pathlib import Path

import httpx
import pytest

import orchestrator
from orchestrator import api
from orchestrator.api import status
from orchestrator.cluster import gateways
from orchestrator.errors import Refusal
from orchestrator.records.state import load_state
from tests.free_ports import free_port
from tests.gateway.setting import until
from tests.head.test_takeover import as_stored_by_a_release
from tests.world import OLD, check, down, unheard


def test_it_comes_back_from_a_plain_kill_while_a_reply_is_under_way(site):
    killed = gateways.active().pid
    with site.connection(words=9000, stream=True):
        until(lambda: site.engine.busy)
        os.kill(killed, signal.SIGTERM)
        until(lambda: (one := gateways.active()) and one.pid != killed)
    assert site.ask().status_code == 200


def test_the_timer_starts_one_that_was_killed_with_its_supervisor_and_no_second(site):
    api.record_autostart(30, "ops", unheard)
    launched = list(site.launched)
    os.killpg(os.getpgid(gateways.active().pid), signal.SIGKILL)
    until(lambda: not gateways.processes())
    assert "does not run" in status(OLD.inventory).gateway
    site.check_health()
    started = gateways.processes()
    site.check_health()
    assert (len(started), gateways.processes(), site.launched) == (1, started, launched)
    assert site.ask().status_code == 200


def test_the_timer_does_not_bring_back_one_that_uninstall_has_stopped(site):
    api.record_autostart(30, "ops", unheard)
    down(everything=True)
    assert gateways.active()
    api.stop_gateway()
    site.check_health()
    assert not gateways.processes()
    # If `uninstall` gets no further, the same inventory opens the same port again.
    site.up()
    assert site.ask().status_code == 200


def test_up_says_why_it_does_not_serve_and_it_takes_its_port_once_that_is_free(site, monkeypatch):
    def why():
        report = site.up()
        assert not report.restarted
        return next(finding.message for finding in report.findings if finding.code == "gateway_down")

    gateways.stop()
    with monkeypatch.context() as broken:
        broken.setattr(site, "program", lambda *_: ["false"])
        assert f"it did not start; see {gateways.folder()}/log" in why()
    with socket.create_server(("127.0.0.1", site.port)):
        assert "Address already in use" in why()
        assert "Address already in use" in status(OLD.inventory).gateway
    until(lambda: status(OLD.inventory).gateway == "serving")
    assert site.ask().status_code == 200


def test_a_gateway_that_moves_leaves_its_old_port(site):
    site.settings["gateway"]["port"] = port = free_port()
    assert not site.up().restarted
    until(lambda: len(gateways.processes()) == 1)
    with pytest.raises(httpx.ConnectError):
        site.ask()
    site.url = f"http://127.0.0.1:{port}"
    assert site.ask().status_code == 200


@pytest.mark.parametrize(
    ("said", "heard"),
    [
        (b"HTTP/1.1 103 Early\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi", (200, "hi")),
        (b"HTTP/1.0 200 OK\r\n\r\nuntil it closes", (200, "until it closes")),
        (b"HTTP/1.1 204 No Content\r\n\r\n", (204, "")),
        (b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\ncut", None),
        (b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n3\r\ncut\r\n", None),
        (b"SSH-2.0\r\n\r\n", (502, "engine_lost")),
        (b"", (502, "engine_lost")),
    ],
)
def test_each_way_to_end_a_reply(site, said, heard):
    site.engine.raw = said
    if heard:
        answer = site.ask(text="x" * 900_000)
        assert answer.status_code == heard[0] and heard[1] in answer.text
        assert [len(body) for *_, body in site.engine.seen if body] == [len(answer.request.content) - 1]
    else:
        with pytest.raises(httpx.RemoteProtocolError):
            site.ask()


def test_an_upgrade_whose_gateway_cannot_start_changes_nothing(site, tmp_path):
    older = shutil.copytree(Path(orchestrator.__file__).parent, tmp_path / "older/orchestrator").parent
    gateways.stop()
    program = site.program
    site.program = lambda *words: ["env", f"PYTHONPATH={older}", *program(*words)]
    assert not site.keep_the_gateway_running()
    as_stored_by_a_release()
    site.program = lambda *words: ["false"]
    with pytest.raises(Refusal, match="gateway"):
        check()
    assert not load_state().owner and site.ask().status_code == 200
