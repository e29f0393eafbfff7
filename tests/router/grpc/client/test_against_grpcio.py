"""Our client against Google's server, which shares none of our code."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

import grpc
import pytest
import trio
import trio.testing
import trustme

from actors.runtime.snapshots import Published
from messages.config import Config
from router.grpc.client.channel import CallFailed, Channel
from router.grpc.client.connection import STREAM_WINDOW
from router.grpc.client.wire import MAX_MESSAGE_BYTES, Code
from router.http.client import HttpClient, HttpError
from tests.support.waiting import eventually


class Server:
    def __init__(self, options=(), credentials=None):
        self.flooded = 0
        self.cancelled, self.go_on = threading.Event(), threading.Event()
        methods = {
            name: grpc.unary_stream_rpc_method_handler(getattr(self, name))
            for name in ("echo", "fail", "flood", "large", "two_parts", "key")
        }
        self.server = grpc.server(
            ThreadPoolExecutor(16),
            [grpc.method_handlers_generic_handler("t", methods)],
            options=[("grpc.max_receive_message_length", -1), *options],
        )
        if credentials:
            self.url = (
                f"grpcs://127.0.0.1:{self.server.add_secure_port('127.0.0.1:0', credentials)}"
            )
        else:
            self.url = f"grpc://127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def echo(self, request, context):
        yield request

    def key(self, request, context):
        yield dict(context.invocation_metadata())["authorization"].encode()

    def fail(self, request, context):
        if request:
            yield request
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, "naïve: 100% wrong")

    def flood(self, request, context):
        context.add_callback(self.cancelled.set)
        while True:
            self.flooded += 1
            yield bytes(1024)

    def large(self, request, context):
        yield bytes(MAX_MESSAGE_BYTES + 1)

    def two_parts(self, request, context):
        yield b"first"
        self.go_on.wait(30)
        yield b"second"


@pytest.fixture
async def connect():
    started = []

    def start(options=(), credentials=None, **config):
        server = Server(options, credentials)
        started.append((server, Channel(HttpClient(Published(Config(**config))), server.url)))
        return started[-1]

    yield start
    for server, channel in started:
        channel.close()
        server.go_on.set()
        server.server.stop(0).wait()


def replies(channel, method, request=b""):
    return channel.replies(f"/t/{method}", request, None, trio.current_time() + 30)


async def test_messages_of_any_size_share_one_connection(connect):
    _, channel = connect()

    async def echo(message):
        assert await channel.ask("/t/echo", message, None, 30) == message

    async with trio.open_nursery() as nursery:
        for size in (0, 1, 16379, 16380, STREAM_WINDOW, 6_000_000):
            nursery.start_soon(echo, (bytes(range(251)) * (size // 251 + 1))[:size])
    assert len(channel.connections) == 1
    assert await channel.ask("/t/key", b"", "secret", 30) == b"Bearer secret"


@pytest.mark.parametrize("first", [b"", b"a message"])
async def test_a_status_comes_before_or_after_messages(connect, first):
    _, channel = connect()
    seen = []
    with pytest.raises(CallFailed, match="INVALID_ARGUMENT: naïve: 100% wrong"):
        async with replies(channel, "fail", first) as messages:
            async for message in messages:
                seen.append(message)
    assert b"".join(seen) == first
    with pytest.raises(CallFailed) as failure:
        await channel.ask("/t/absent", b"", None, 30)
    assert failure.value.code == Code.UNIMPLEMENTED


async def test_an_unread_call_stalls_itself_alone_and_leaving_cancels_it(connect):
    server, channel = connect()
    async with replies(channel, "flood") as unread:
        await eventually(lambda: unread.call.paused)
        for _ in range(50):
            assert await channel.ask("/t/echo", b"x" * 9000, None, 30)
        assert len(channel.connections) == 1
        assert server.flooded < 4 * STREAM_WINDOW / 1024
        for _ in range(1000):
            await anext(unread)
    await eventually(server.cancelled.is_set)
    assert await channel.ask("/t/echo", b"on", None, 30) == b"on"


async def test_a_message_over_the_bound_fails_its_call_alone(connect):
    _, channel = connect()
    with pytest.raises(HttpError, match="a message is over"):
        await channel.ask("/t/large", b"", None, 30)
    [connection] = channel.connections
    assert await channel.ask("/t/echo", b"on", None, 30) == b"on"
    assert list(channel.connections) == [connection]


async def test_calls_beyond_the_stream_limit_get_another_connection(connect):
    _, channel = connect([("grpc.max_concurrent_streams", 2)])
    async with AsyncExitStack() as stack:
        for _ in range(5):
            call = await stack.enter_async_context(replies(channel, "two_parts"))
            assert await anext(call) == b"first"
        assert [len(each.calls) for each in channel.connections] == [2, 2, 1]


async def test_after_goaway_open_calls_finish_and_new_ones_connect_anew(connect):
    server, channel = connect([("grpc.max_connection_age_ms", 200)])
    async with replies(channel, "two_parts") as call:
        assert await anext(call) == b"first"
        [old] = channel.connections
        await eventually(lambda: old.retiring)
        assert await channel.ask("/t/echo", b"new", None, 30) == b"new"
        assert list(old.calls.values()) == [call.call]
        server.go_on.set()
        assert [message async for message in call] == [b"second"]
    assert old.closed


async def test_a_server_that_stops_fails_its_calls(connect):
    server, channel = connect()
    with pytest.raises((HttpError, CallFailed)):
        async with replies(channel, "two_parts") as call:
            await anext(call)
            server.server.stop(0)
            await anext(call)


async def test_calls_that_wait_for_a_connection_share_its_failure():
    dialled = []

    class Unreachable:
        async def dial(self, *where):
            dialled.append(where)
            await trio.testing.wait_all_tasks_blocked()
            raise HttpError("timed out connecting")

    async def ask():
        with pytest.raises(HttpError, match="timed out connecting"):
            await channel.ask("/t/echo", b"", None, 30)

    channel = Channel(Unreachable(), "grpc://127.0.0.1:1")
    async with trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(ask)
    assert len(dialled) == 1


async def test_tls_needs_a_trusted_certificate(connect, tmp_path):
    authority = trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    pair = leaf.private_key_pem.bytes(), leaf.cert_chain_pems[0].bytes()
    credentials = grpc.ssl_server_credentials([pair])
    _, channel = connect((), credentials, ca_cert_path=str(tmp_path / "ca.pem"))
    assert await channel.ask("/t/echo", bytes(300_000), None, 30) == bytes(300_000)
    with pytest.raises(HttpError, match="certificate"):
        await connect((), credentials)[1].ask("/t/echo", b"", None, 30)
