"""Loopback servers and raw clients."""

from contextlib import suppress

import trio


async def listen():
    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    return listeners, listeners[0].socket.getsockname()[1]


async def connect(port, data=b""):
    stream = await trio.open_tcp_stream("127.0.0.1", port)
    await stream.send_all(data)
    return stream


async def read_until(stream, marker):
    data = b""
    with trio.fail_after(20):
        while marker not in data:
            more = await stream.receive_some()
            assert more, f"closed after {data!r}"
            data += more
    return data


async def read_to_end(stream):
    data = bytearray()
    with trio.fail_after(20), suppress(trio.BrokenResourceError):
        async with stream:
            async for more in stream:
                data += more
    return bytes(data)


async def until(condition):
    with trio.fail_after(20):
        while not condition():
            await trio.sleep(0.005)


async def raw_server(nursery, script):
    """Runs `script(stream)` for each connection, and returns the port."""

    async def serve(stream):
        with suppress(trio.BrokenResourceError):
            await script(stream)

    listeners, port = await listen()
    await nursery.start(trio.serve_listeners, serve, listeners)
    return port
