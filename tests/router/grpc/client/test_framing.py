"""The client's reading of bytes, however they are cut and whatever they are."""

from collections import deque
from itertools import pairwise

import pytest
import trio
import trio.testing
from h2.config import H2Configuration
from h2.connection import H2Connection
from hypothesis import given, settings
from hypothesis import strategies as st

from router.grpc.client.connection import QUIET_SECS, Connection
from router.grpc.client.wire import Code, Status, Unframer, framed
from router.http.client import HttpError

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
REQUEST = [(b":method", b"POST"), (b":scheme", b"http"), (b":authority", b"a"), (b":path", b"/m")]
HEAD = [(":status", "200"), ("content-type", "application/grpc")]
messages = st.lists(st.binary(max_size=40), max_size=6)
_far_ends = deque(maxlen=1)  # of the latest connection, which would end without it
cuts = st.lists(st.integers(0, 400), max_size=12)


def pieces(data, places):
    places = sorted({0, len(data), *(place for place in places if place < len(data))})
    return [data[start:end] for start, end in pairwise(places)]


class Collected:
    def __init__(self):
        self.messages, self.ends = [], []

    def received(self, messages):
        assert not self.ends
        self.messages += messages

    def ended(self, end):
        self.ends.append(end)


async def call_to_a_script():
    """The connection, what its one call receives, and an h2 server that has the request."""
    ours, theirs = map(trio.SocketStream, trio.socket.socketpair())
    connection, collected = Connection(ours, lambda _: None), Collected()
    server = H2Connection(H2Configuration(client_side=False))
    server.initiate_connection()
    connection.received(server.data_to_send())
    connection.call(REQUEST, b"request", collected)
    await trio.testing.wait_all_tasks_blocked()
    server.receive_data(bytes(await theirs.receive_some()))
    _far_ends.append(theirs)
    return connection, collected, server


def answer(server, sent, places, padding=None):
    server.send_headers(1, HEAD)
    for data in pieces(b"".join(map(framed, sent)), places):
        server.send_data(1, data, pad_length=padding)
    server.send_headers(1, [("grpc-status", "0")], end_stream=True)
    return server.data_to_send()


@seeded
@given(messages, cuts, cuts, st.sampled_from([None, 0, 7]))
async def test_frames_and_reads_may_cut_messages_anywhere(sent, frames, reads, padding):
    connection, collected, server = await call_to_a_script()
    for data in pieces(answer(server, sent, frames, padding), reads):
        connection.received(data)
    assert collected.messages == sent
    assert [end.code for end in collected.ends] == [Code.OK]


@seeded
@given(messages, st.dictionaries(st.integers(0, 120), st.integers(0, 255), max_size=4), st.binary())
async def test_spoiled_bytes_end_a_call_once_and_raise_nothing(sent, spoiled, junk):
    connection, collected, server = await call_to_a_script()
    data = bytearray(answer(server, sent, [9]))
    for place, byte in spoiled.items():
        data[place % len(data)] = byte
    connection.received(bytes(data) + junk)
    connection.ended(None)
    [end] = collected.ends
    assert isinstance(end, Status | HttpError) and not connection.calls


@seeded
@given(st.lists(st.binary(max_size=30)))
def test_any_bytes_are_messages_or_an_error_and_little_is_held(chunks):
    unframer, found = Unframer(max_bytes=32), []
    try:
        for chunk in chunks:
            found += unframer.feed(chunk)
    except HttpError:
        return
    assert b"".join(map(framed, found)) + unframer.held == b"".join(chunks)
    assert len(unframer.held) < 5 + 32


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (lambda h2: h2.send_headers(1, [(":status", "502")]), "HTTP 502, not gRPC"),
        (lambda h2: h2.send_headers(1, HEAD, end_stream=True), "without a gRPC status"),
        (lambda h2: (h2.send_headers(1, HEAD), h2.end_stream(1)), "without a gRPC status"),
        (lambda h2: (h2.send_headers(1, HEAD), h2.send_data(1, b"\1\0\0\0\0")), "compressed"),
        (lambda h2: h2.reset_stream(1, 2), "was reset"),
        (lambda h2: h2.reset_stream(1, 7), "did not take the call"),
        (lambda h2: h2.close_connection(last_stream_id=0), "did not take the call"),
    ],
)
async def test_each_wrong_end_is_named(script, cause):
    connection, collected, server = await call_to_a_script()
    script(server)
    connection.received(server.data_to_send())
    [end] = collected.ends
    assert cause in str(end)


async def test_a_host_that_answers_no_ping_is_given_up(autojump_clock):
    _, collected, _ = await call_to_a_script()
    await trio.sleep(1.9 * QUIET_SECS)
    assert not collected.ends
    await trio.sleep(0.2 * QUIET_SECS)
    assert "answered no ping" in str(collected.ends)


async def test_an_unanswered_call_that_nobody_waits_on_gives_up_its_place(autojump_clock):
    connection, collected, server = await call_to_a_script()
    server.send_headers(1, HEAD)

    async def stream_for(secs):
        for _ in range(int(secs)):
            server.send_data(1, framed(b"token"))
            connection.received(server.data_to_send())
            connection.read_at = trio.current_time()
            await trio.sleep(1)

    await stream_for(QUIET_SECS / 2)
    connection.tell(REQUEST, b"abort")
    await stream_for(0.9 * QUIET_SECS)
    assert list(connection.calls) == [1, 3]
    await stream_for(1.2 * QUIET_SECS)
    assert list(connection.calls) == [1] and not collected.ends
