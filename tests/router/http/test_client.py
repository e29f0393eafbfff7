import pytest
import trio

from actors.runtime.snapshots import Published
from messages.config import Config
from router.http import client as client_module
from router.http.client import HttpClient, HttpError, HttpTimeout
from tests.router.http.sockets import listen, raw_server, read_to_end, read_until, until

pytestmark = pytest.mark.usefixtures("either_reader")

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"


def new_client(nursery, **settings):
    client = HttpClient(Published(Config(**settings)))
    nursery.start_soon(client.run)
    return client


async def scripted(nursery, *replies):
    """Each connection gives these replies to its requests, and then closes."""
    connections = []

    async def script(stream):
        connections.append(stream)
        for reply in replies:
            if not await stream.receive_some():
                return
            await stream.send_all(reply)

    return f"http://127.0.0.1:{await raw_server(nursery, script)}", connections


@pytest.mark.parametrize(
    "reply",
    [
        OK,
        b"HTTP/1.1 100 Continue\r\n\r\n" + OK,
        b"HTTP/1.0 200 OK\r\n\r\nok",
        b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\no\r\n1\r\nk\r\n0\r\n\r\n",
    ],
)
async def test_every_framing_is_read(nursery, reply):
    url, _ = await scripted(nursery, reply)
    response = await new_client(nursery).fetch("GET", url, timeout=20)
    assert (response.status, response.body) == (200, b"ok")


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (b"", "closed before"),
        (OK[:-1], "closed before"),
        (b"SSH-2.0\r\n", "not valid HTTP"),
        (b"HTTP/1.1 200 OK\r\na: " + b"b" * 400_000, "head is too large"),
        (b"HTTP/1.1 200 OK\r\n\r\n" + b"b" * 400_000, "over 1000 bytes"),
    ],
    ids=range(5),
)
async def test_a_bad_response_names_its_fault(nursery, reply, cause):
    url, connections = await scripted(nursery, reply)
    with pytest.raises(HttpError, match=cause):
        await new_client(nursery).fetch("GET", url, timeout=20, max_bytes=1000)
    assert len(connections) == 1


async def test_a_reused_connection_that_dies_unheard_is_replaced(nursery):
    url, connections = await scripted(nursery, OK, OK, b"")
    client = new_client(nursery, upstream_pool_idle_timeout_secs=60)
    for expected in (1, 1, 2):
        assert (await client.fetch("POST", url, body=b"a", timeout=20)).body == b"ok"
        assert len(connections) == expected


async def test_a_reused_connection_that_has_answered_in_part_is_not(nursery):
    url, connections = await scripted(nursery, OK, b"HTTP/1.1 2")
    client = new_client(nursery, upstream_pool_idle_timeout_secs=60)
    await client.fetch("GET", url, timeout=20)
    with pytest.raises(HttpError):
        await client.fetch("GET", url, timeout=20)
    assert len(connections) == 1


async def test_a_response_that_nobody_asked_for_reaches_nobody(nursery):
    url, _ = await scripted(nursery, OK + OK.replace(b"ok", b"no"), b"")
    client = new_client(nursery)
    for _ in range(2):
        assert (await client.fetch("GET", url, timeout=20)).body == b"ok"


@pytest.mark.parametrize(("idle_secs", "closes"), [(600, 2), (0.2, 4)])
async def test_the_pool_is_bounded_and_expires(nursery, monkeypatch, idle_secs, closes):
    monkeypatch.setattr(client_module, "_MAX_IDLE_CONNECTIONS", 2)
    client = new_client(nursery, upstream_pool_idle_timeout_secs=idle_secs)
    closed = []

    async def script(stream):
        await read_until(stream, b"\r\n\r\n")
        await stream.send_all(OK)
        closed.append(await read_to_end(stream))

    for _ in range(4):
        await client.fetch(
            "GET", f"http://127.0.0.1:{await raw_server(nursery, script)}", timeout=20
        )
    await until(lambda: len(closed) == closes)


async def test_silence_times_out(nursery):
    port = await raw_server(nursery, read_to_end)
    with pytest.raises(HttpTimeout):
        await new_client(nursery).fetch("GET", f"http://127.0.0.1:{port}", timeout=0.1)


async def test_requests_that_cannot_be_made_raise_the_same_error(nursery):
    listeners, port = await listen()
    await listeners[0].aclose()
    client, url = new_client(nursery), f"http://127.0.0.1:{port}"
    with pytest.raises(HttpError, match="refused"):
        await client.fetch("GET", url, timeout=20)
    with pytest.raises(HttpError, match="line break"):
        await client.fetch("GET", url, headers={"a": "b\r\nc: d"}, timeout=20)
    for bad in ("127.0.0.1", "http://127.0.0.1:port", url + "/a b"):
        with pytest.raises(HttpError, match="cannot be sent"):
            await client.fetch("GET", bad, timeout=20)


async def test_cancelled_requests_close_their_connections(nursery):
    opened, closed = [], []

    async def script(stream):
        opened.append(await stream.receive_some())
        closed.append(await read_to_end(stream))

    client, url = new_client(nursery), f"http://127.0.0.1:{await raw_server(nursery, script)}"
    async with trio.open_nursery() as storm:
        for _ in range(50):
            storm.start_soon(lambda: client.fetch("GET", url, timeout=20))
        await until(lambda: len(opened) == 50)
        storm.cancel_scope.cancel()
    await until(lambda: len(closed) == 50)
