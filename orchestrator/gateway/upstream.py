"""The way to each engine: straight on the head, and through SSH to a worker's loopback."""

import asyncio
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from subprocess import DEVNULL, PIPE

import httpx

from orchestrator.disk import state_dir
from orchestrator.gateway.routes import Place, Route
from orchestrator.text import MIB, authority

Response = httpx.Response
Broken = httpx.TransportError
NotReached = (httpx.ConnectError, httpx.ConnectTimeout)
_CONNECT_SECONDS = 10
_LONGEST_FETCH = 8 * MIB
_SSH_OPTIONS = (
    *("BatchMode=yes", "ExitOnForwardFailure=yes", "StreamLocalBindUnlink=yes", "ControlPath=none"),
    *("ServerAliveInterval=5", f"ConnectTimeout={_CONNECT_SECONDS}"),
)
# It ends with its input, and so with the gateway.
_ON_THE_WORKER = "cat /proc/sys/kernel/random/boot_id -"

if not find_spec("sniffio"):
    # httpcore tries to import it several times in each request, and each try would search the disk.
    sys.modules["sniffio"] = None  # type: ignore[assignment]


def _transport(socket: str | None = None) -> httpx.AsyncHTTPTransport:
    """A connection for each request: one that an engine closes while idle would fail a request that it never saw."""
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    # There is no TLS to verify, and loading the certificates costs memory.
    return httpx.AsyncHTTPTransport(verify=False, limits=limits, uds=socket)


class Upstream:
    def __init__(self) -> None:
        self._local = _transport()
        self._tunnels: dict[Place, tuple[asyncio.subprocess.Process, str]] = {}
        self._opening = asyncio.Lock()

    async def send(
        self, route: Route, method: str, target: bytes, headers: list[tuple[bytes, bytes]], content: bytes
    ) -> Response:
        """Returns with the headers. There is no limit on reading: a prefill can be silent for many minutes."""
        place = route.place
        assert place
        transport = _transport(await self._tunnel(place)) if place.ssh else self._local
        key = [(b"authorization", f"Bearer {route.key}".encode(errors="replace"))] if route.key else []
        request = httpx.Request(
            method,
            f"http://{authority(place.host, place.port)}",
            headers=[*headers, *key, (b"accept-encoding", b"identity")],
            content=content,
            extensions={"timeout": {"connect": _CONNECT_SECONDS}, "target": target},
        )
        return await transport.handle_async_request(request)

    async def fetch(self, route: Route, path: str, deadline: float = 3) -> tuple[int, bytes] | None:
        """None if the engine gives no answer."""
        with suppress(Broken, TimeoutError):
            async with asyncio.timeout(deadline):
                response = await self.send(route, "GET", path.encode(), [], b"")
                return response.status_code, await read(response)
        return None

    async def _tunnel(self, place: Place) -> str:
        """A socket in the gateway's folder, where no other user can reach it."""
        async with self._opening:
            if place not in self._tunnels or self._tunnels[place][0].returncode is not None:
                socket = f"./{os.getpid()}-{place.node[:40]}-{place.port}.tunnel"
                self._tunnels[place] = await _open_tunnel(place, socket), socket
            return self._tunnels[place][1]

    def close_all_but(self, places: Iterable[Place | None]) -> None:
        for place in self._tunnels.keys() - set(places):
            process, _ = self._tunnels.pop(place)
            assert process.stdin
            process.stdin.close()


async def read(response: Response) -> bytes:
    content = bytearray()
    try:
        async for chunk in response.aiter_raw():
            content += chunk
            if len(content) > _LONGEST_FETCH:
                break
    finally:
        await response.aclose()
    return bytes(content)


def _login(place: Place) -> list[str]:
    to = place.ssh
    assert to
    if (route := state_dir() / "ssh" / f"{place.node}.conf").exists():
        return ["-F", str(route), "--", place.node]
    return [*(["-p", str(to.port)] if to.port else []), *(["-l", to.user] if to.user else []), "--", to.host]


async def _open_tunnel(place: Place, socket: str) -> asyncio.subprocess.Process:
    options = [f"-o{option}" for option in _SSH_OPTIONS]
    words = ["-T", *options, "-L", f"{socket}:{authority(place.host, place.port)}", *_login(place), _ON_THE_WORKER]
    try:
        process = await asyncio.create_subprocess_exec("ssh", *words, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
    except OSError as error:
        raise httpx.ConnectError(str(error)) from None
    assert process.stdout
    opened = False
    try:
        with suppress(TimeoutError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            async with asyncio.timeout(_CONNECT_SECONDS):
                await process.stdout.readuntil(f"{place.boot_id}\n".encode())
                opened = True
    finally:
        if not opened and process.returncode is None:
            process.terminate()
    if not opened:
        raise httpx.ConnectError(f"{place.node} does not answer, or has rebooted")
    return process
