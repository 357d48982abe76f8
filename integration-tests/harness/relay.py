"""Relays the Unix socket in its argument to the TCP address that is the socket's file name."""

import asyncio
import sys
from contextlib import suppress
from pathlib import Path


async def _copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(1 << 18):
            writer.write(data)
            await writer.drain()
    writer.close()


async def _relay(path):
    async def connect(reader, writer):
        try:
            far_reader, far_writer = await asyncio.open_connection(*path.name.split(":"))
        except OSError:
            writer.close()
            return
        await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))

    server = await asyncio.start_unix_server(connect, path)
    print("ready", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_relay(Path(sys.argv[1])))
