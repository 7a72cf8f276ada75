"""A slow link in user space, for kernels without netem: `relay.py ROUND_TRIP_SECONDS PORT:HOST...` leads to sshd."""

import asyncio
import sys
from contextlib import suppress
from functools import partial


async def carry(source, sink, delay):
    loop = asyncio.get_running_loop()
    with suppress(OSError):
        while data := await source.read(1 << 16):
            loop.call_later(delay, sink.write, data)
    loop.call_later(delay, sink.close)


async def serve(host, round_trip, near_reader, near_writer):
    await asyncio.sleep(round_trip * 1.5)  # TCP's handshake.
    far_reader, far_writer = await asyncio.open_connection(host, 22)
    await asyncio.gather(carry(near_reader, far_writer, round_trip / 2), carry(far_reader, near_writer, round_trip / 2))


async def main(round_trip, routes):
    for port, host in (route.split(":") for route in routes):
        await asyncio.start_server(partial(serve, host, round_trip), "127.0.0.1", int(port))
    print("relaying", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(float(sys.argv[1]), sys.argv[2:]))
