"""The way to each engine: straight on the head, and through SSH to a worker's loopback.

It speaks HTTP with h11, as uvicorn does. The layers that httpx puts on that cost as much CPU as all the rest.
"""

import asyncio
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from subprocess import DEVNULL, PIPE

import h11

from orchestrator.disk import state_dir
from orchestrator.gateway.routes import Place, Route
from orchestrator.text import MIB, authority

_AT_A_TIME = 256 * 1024
_CONNECT_SECONDS = 10
_LONGEST_FETCH = 8 * MIB
_SSH_OPTIONS = (
    *("BatchMode=yes", "ExitOnForwardFailure=yes", "StreamLocalBindUnlink=yes", "ControlPath=none"),
    *("ServerAliveInterval=5", f"ConnectTimeout={_CONNECT_SECONDS}"),
)
# It ends with its input, and so with the gateway.
_ON_THE_WORKER = "cat /proc/sys/kernel/random/boot_id -"


class Broken(Exception):
    """The connection ended before the reply did, or what came was not HTTP."""


class NotReached(Broken):
    """Nothing was sent."""


class Call:
    """One request on a connection of its own: one that an engine closed while idle would fail a request unseen."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer, self._http = reader, writer, h11.Connection(h11.CLIENT)
        self.status = 0
        self.headers: Sequence[tuple[bytes, bytes]] = ()

    async def ask(
        self, method: str, target: bytes, headers: list[tuple[bytes, bytes]], content: Sequence[memoryview]
    ) -> None:
        """Returns with the headers. There is no limit on reading: a prefill can be silent for many minutes."""
        size = sum(map(len, content))
        length = [(b"content-length", b"%d" % size)] if size or method not in ("GET", "HEAD") else []
        try:
            self._writer.write(self._http.send(h11.Request(method=method, target=target, headers=headers + length)))
            # In steps, so that a large body is never copied whole. An engine may refuse it before it has all come.
            with suppress(OSError):
                for piece in content:
                    for start in range(0, len(piece), _AT_A_TIME):
                        self._writer.write(piece[start : start + _AT_A_TIME])
                        await self._writer.drain()
            while not isinstance(event := self._http.next_event(), h11.Response):
                if event is h11.NEED_DATA:
                    self._http.receive_data(await self._reader.read(_AT_A_TIME))
        except (OSError, h11.ProtocolError) as error:
            raise Broken from error
        self.status, self.headers = event.status_code, event.headers

    async def read(self) -> bytes:
        """All of the body that has come, as soon as any has. Empty at its end."""
        content = bytearray()
        try:
            while self._http.their_state is h11.SEND_BODY:
                if isinstance(event := self._http.next_event(), h11.Data):
                    content += event.data
                elif content:
                    break
                elif event is h11.NEED_DATA:
                    self._http.receive_data(await self._reader.read(_AT_A_TIME))
        except (OSError, h11.ProtocolError) as error:
            raise Broken from error
        return bytes(content)

    async def read_all(self) -> bytes:
        content = bytearray()
        while len(content) <= _LONGEST_FETCH and (chunk := await self.read()):
            content += chunk
        return bytes(content)

    def close(self) -> None:
        """This is what cancels a request in the engine."""
        self._writer.transport.abort()


class Upstream:
    def __init__(self) -> None:
        self._tunnels: dict[Place, tuple[asyncio.subprocess.Process, str]] = {}
        # By node, so that one that is gone delays no other.
        self._opening: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def send(
        self,
        route: Route,
        method: str,
        target: bytes,
        headers: Sequence[tuple[bytes, bytes]] = (),
        content: Sequence[memoryview] = (),
    ) -> Call:
        place = route.place
        assert place
        own = [(b"host", authority(place.host, place.port).encode()), (b"accept-encoding", b"identity")]
        own += [(b"authorization", f"Bearer {route.key}".encode(errors="replace"))] if route.key else []
        call = await self._connect(place)
        try:
            await call.ask(method, target, [*own, *headers], content)
        except BaseException:
            call.close()
            raise
        return call

    async def fetch(self, route: Route, path: str, deadline: float = 3) -> tuple[int, bytes] | None:
        """None if the engine gives no answer."""
        with suppress(Broken, TimeoutError):
            async with asyncio.timeout(deadline):
                with closing(await self.send(route, "GET", path.encode())) as call:
                    return call.status, await call.read_all()
        return None

    async def _connect(self, place: Place) -> Call:
        try:
            if place.ssh:
                return Call(*await asyncio.open_unix_connection(await self._tunnel(place)))
            async with asyncio.timeout(_CONNECT_SECONDS):
                return Call(*await asyncio.open_connection(place.host, place.port))
        except OSError as error:
            raise NotReached from error

    async def _tunnel(self, place: Place) -> str:
        """A socket in the gateway's folder, where no other user can reach it."""
        async with self._opening[place.node]:
            if place not in self._tunnels or self._tunnels[place][0].returncode is not None:
                socket = f"./{os.getpid()}-{place.node[:40]}-{place.port}.tunnel"
                self._tunnels[place] = await _open_tunnel(place, socket), socket
            return self._tunnels[place][1]

    def close_all_but(self, places: Iterable[Place | None]) -> None:
        for place in self._tunnels.keys() - set(places):
            process, _ = self._tunnels.pop(place)
            assert process.stdin
            process.stdin.close()


def _login(place: Place) -> list[str]:
    to = place.ssh
    assert to
    if (route := state_dir() / "ssh" / f"{place.node}.conf").exists():
        return ["-F", str(route), "--", place.node]
    return [*(["-p", str(to.port)] if to.port else []), *(["-l", to.user] if to.user else []), "--", to.host]


async def _open_tunnel(place: Place, socket: str) -> asyncio.subprocess.Process:
    options = [f"-o{option}" for option in _SSH_OPTIONS]
    words = ["-T", *options, "-L", f"{socket}:{authority(place.host, place.port)}", *_login(place), _ON_THE_WORKER]
    process = await asyncio.create_subprocess_exec("ssh", *words, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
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
        raise NotReached(f"{place.node} does not answer, or has rebooted")
    return process
