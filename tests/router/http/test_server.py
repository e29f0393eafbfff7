import pytest
import trio

from actors.runtime.snapshots import Published
from messages.config import Config
from router.http.server import HttpServer
from tests.router.http.sockets import connect, listen, read_to_end, read_until, until

pytestmark = pytest.mark.usefixtures("either_reader")

POST = b"POST /echo HTTP/1.1\r\nhost: x\r\n"
LAST = POST + b"connection: close\r\n"
CHUNKED = b"transfer-encoding: chunked\r\n\r\n"


async def echo(exchange):
    body = await exchange.read_body()
    if exchange.path == "/crash":
        raise RuntimeError("a bug")
    if exchange.path == "/stream":
        exchange.start(200, {})
        await exchange.send(body)
        await exchange.end(b"!")
    else:
        await exchange.respond(200, {"x-names": " ".join(exchange.headers)}, b"<%b>" % body)


async def start(nursery, handler=echo, **settings):
    server = HttpServer(handler, Published(Config(**settings)))
    listeners, server.port = await listen()
    nursery.start_soon(server.serve, listeners)
    return server


async def talk(server, data):
    return await read_to_end(await connect(server.port, data))


async def test_pipelined_requests_are_answered_in_order(nursery):
    server = await start(nursery)
    requests = [POST + b"content-length: 4\r\n\r\n%04d" % n for n in range(3000)]
    stream = await connect(server.port)
    nursery.start_soon(stream.send_all, b"".join(requests) + LAST + b"\r\n")
    replies = (await read_to_end(stream)).split(b"<")[1:]
    assert [reply[:4] for reply in replies[:-1]] == [b"%04d" % n for n in range(3000)]


@pytest.mark.parametrize("size", [2, 200_000])
@pytest.mark.parametrize("sent_with_the_first", [5, -2, -1])
async def test_a_pipelined_request_may_arrive_during_the_one_before(
    nursery, size, sent_with_the_first
):
    begun, release = trio.Event(), trio.Event()

    async def slow_echo(exchange):
        begun.set()
        await release.wait()
        await echo(exchange)

    server = await start(nursery, slow_echo, client_body_timeout_secs=5)
    second = LAST + b"content-length: %d\r\n\r\nbb" % size
    stream = await connect(server.port, (POST + b"\r\n") * 2 + second[:sent_with_the_first])
    await begun.wait()
    nursery.start_soon(stream.send_all, second[sent_with_the_first:] + b"b" * (size - 2))
    await until(lambda: any(connection._ahead for connection in server._connections))
    release.set()
    replies = await read_to_end(stream)
    assert replies.count(b"HTTP/1.1 200 ") == 3 and replies.endswith(b"<%b>" % (b"b" * size))


async def test_a_chunked_upload_arrives_whole_byte_by_byte_without_its_trailers(nursery):
    stream = await connect((await start(nursery)).port)
    for byte in LAST + CHUNKED + b"2;a=b\r\nhe\r\n3\r\nllo\r\n0\r\nx-late: 1\r\n\r\n":
        await stream.send_all(bytes([byte]))
        await trio.sleep(0.001)
    reply = await read_to_end(stream)
    assert reply.endswith(b"<hello>")
    assert b"x-late" not in reply


async def test_a_client_that_expects_100_continue_gets_it(nursery):
    head = LAST + b"expect: 100-continue\r\ncontent-length: 2\r\n\r\n"
    stream = await connect((await start(nursery)).port, head)
    assert await read_until(stream, b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    await stream.send_all(b"hi")
    assert (await read_to_end(stream)).endswith(b"<hi>")


async def test_http_1_0_gets_a_stream_without_chunks(nursery):
    reply = await talk(await start(nursery), b"POST /stream HTTP/1.0\r\ncontent-length: 1\r\n\r\na")
    assert reply.endswith(b"connection: close\r\n\r\na!")


async def test_an_offer_to_upgrade_is_ignored(nursery):
    offer = POST + b"connection: Upgrade\r\nupgrade: h2c\r\ncontent-length: 2\r\n\r\nhi"
    reply = await talk(await start(nursery), offer + LAST + b"\r\n")
    assert b"<hi>" in reply
    assert reply.endswith(b"<>")


async def test_head_gets_no_body(nursery):
    reply = await talk(await start(nursery), LAST.replace(b"POST", b"HEAD") + b"\r\n")
    assert b"content-length: 2\r\n" in reply
    assert reply.endswith(b"\r\n\r\n")


REFUSED = {
    "length and chunks": (400, POST + b"content-length: 5\r\n" + CHUNKED + b"0\r\n\r\n"),
    "two lengths": (400, POST + b"content-length: 1\r\ncontent-length: 2\r\n\r\nab"),
    "signed length": (400, POST + b"content-length: +1\r\n\r\na"),
    "other coding": (400, POST + b"transfer-encoding: gzip, chunked\r\n\r\n0\r\n\r\n"),
    "chunks in 1.0": (400, b"POST / HTTP/1.0\r\n" + CHUNKED + b"0\r\n\r\n"),
    "bad chunk size": (400, POST + CHUNKED + b"zz\r\n"),
    "bare line feed": (400, POST + b"a: b\nc: d\r\n\r\n"),
    "folded header": (400, POST + b"a: b\r\n c\r\n\r\n"),
    "space before colon": (400, POST + b"content-length : 1\r\n\r\na"),
    "no host": (400, b"GET / HTTP/1.1\r\n\r\n"),
    "two hosts": (400, POST + b"host: y\r\n\r\n"),
    "tunnel": (400, b"CONNECT localhost:1 HTTP/1.1\r\nhost: x\r\n\r\n"),
    "not http": (400, b"\x16\x03\x01\x02\x00"),
    "version": (505, b"GET / HTTP/2.0\r\nhost: x\r\n\r\n"),
    "many headers": (431, POST + b"a: b\r\n" * 400 + b"\r\n"),
    "endless header": (431, POST + b"a: " + b"b" * 200_000),
    "endless target": (431, b"GET /" + b"a" * 200_000),
    "stated size": (413, POST + b"content-length: 500000\r\n\r\n" + b"a" * 500_000),
    "chunked size": (413, POST + CHUNKED + b"40\r\n%b\r\n" % (b"a" * 64) * 2),
}


@pytest.mark.parametrize("case", REFUSED)
async def test_a_bad_request_is_refused_and_harms_no_other(nursery, case):
    status, request = REFUSED[case]
    server = await start(nursery, max_head_size=1000, max_payload_size=100)
    bystander = await connect(server.port, LAST + b"content-length: 2\r\n\r\no")
    reply = await talk(server, request)
    assert reply.startswith(b"HTTP/1.1 %d " % status)
    assert reply.count(b"HTTP/1.1 %d " % status) == reply.count(b'{"error":{"message":') == 1
    await bystander.send_all(b"k")
    assert (await read_to_end(bystander)).endswith(b"<ok>")
    await until(lambda: server.open_connections == 0)


@pytest.mark.parametrize("request_", [b"POST /ec", POST + b"content-length: 2\r\n\r\na"])
async def test_a_slow_sender_gets_408(nursery, request_):
    server = await start(nursery, client_head_timeout_secs=0.3, client_body_timeout_secs=0.1)
    assert (await talk(server, request_)).startswith(b"HTTP/1.1 408 ")


async def test_a_refused_upload_is_read_for_as_long_as_it_keeps_coming(nursery, monkeypatch):
    monkeypatch.setattr("router.http.server._LINGER_SECS", 0.5)
    server = await start(nursery, max_payload_size=10)
    stream = await connect(server.port, POST + b"content-length: 50\r\n\r\n")
    for _ in range(50):
        await stream.send_all(b"a")
        await trio.sleep(0.02)
    assert (await read_to_end(stream)).startswith(b"HTTP/1.1 413 ")
    await until(lambda: server.open_connections == 0)


async def test_an_idle_connection_is_closed_quietly(nursery):
    server = await start(nursery, client_keep_alive_secs=0.1)
    assert (await talk(server, POST + b"\r\n")).endswith(b"<>")


async def test_connections_over_the_limit_are_refused(nursery):
    server = await start(nursery, max_connections=1)
    async with await connect(server.port):
        await until(lambda: server.open_connections == 1)
        assert b"too_many_connections" in await talk(server, LAST + b"\r\n")
    await until(lambda: server.open_connections == 0)
    assert (await talk(server, LAST + b"\r\n")).endswith(b"<>")


async def test_a_crash_in_the_handler_is_a_500(nursery):
    reply = await talk(
        await start(nursery), POST.replace(b"echo", b"crash") + b"\r\n" + LAST + b"\r\n"
    )
    assert reply.startswith(b"HTTP/1.1 500 ")
    assert reply.endswith(b"<>")


async def test_leaving_cancels_the_handler_even_behind_a_pipelined_request(nursery):
    running = []

    async def hang(exchange):
        running.append(exchange)
        try:
            await trio.sleep_forever()
        finally:
            running.pop()

    async with await connect((await start(nursery, hang)).port, POST + b"\r\n") as stream:
        await until(lambda: running)
        await stream.send_all(POST + b"\r\n")
    await until(lambda: not running)


async def test_a_client_that_stops_reading_is_dropped(nursery):
    async def flood(exchange):
        exchange.start(200, {})
        for _ in range(4096):
            await exchange.send(bytes(65536))

    server = await start(nursery, flood, idle_timeout_secs=0.1)
    async with await connect(server.port, POST + b"\r\n") as stream:
        await stream.receive_some(1)
        await until(lambda: server.open_connections == 0)
