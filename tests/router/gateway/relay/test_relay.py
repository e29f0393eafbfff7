"""Streams through real sockets: promptness, backpressure, TLS, splits and memory."""

import random
import ssl
import tracemalloc

import pytest
import trio
import trustme

from messages.routing import Finished, FirstToken, ResponseStored, Usage
from router.http import link
from tests.router.gateway.rig import (
    CHAT,
    DONE,
    SSE,
    TOKEN,
    Worker,
    error_code,
    running,
    streams,
)
from tests.router.http.sockets import connect, read_to_end, read_until, until

USAGE = b'data: {"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":2}}\n\n'


@pytest.fixture(params=["epoll", "tasks", "tls"])
def transport(request, monkeypatch, tmp_path):
    """A server's TLS context or None, and the settings that trust it."""
    if request.param == "tasks":
        monkeypatch.setattr(link, "USE_EPOLL", False)
    if request.param != "tls":
        return None, {}
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return context, {"ca_cert_path": str(tmp_path / "ca.pem")}


async def open_stream(rig, path=CHAT, body=b'{"stream":true}'):
    return await rig.client.open("POST", rig.url + path, {}, body, trio.current_time() + 30)


async def test_each_event_is_relayed_before_the_next_exists(transport):
    tls, settings = transport
    gates = [trio.Event(), trio.Event()]
    worker = Worker(streams(TOKEN, gates[0], USAGE, gates[1], DONE), tls=tls)
    async with running(worker, tls=tls, **settings) as rig:
        response = await open_stream(rig)
        assert response.headers["x-accel-buffering"] == "no"
        for event, gate in zip((TOKEN, USAGE), gates, strict=True):
            await response.fill(len(event))
            assert response.take() == event
            gate.set()
        await response.fill(1000)
        assert response.take() == DONE
        assert len(rig.told(FirstToken)) == 1
        assert [(each.outcome, each.usage) for each in rig.told(Finished)] == [
            ("ok", Usage(9, None, 2))
        ]
        assert rig.metric("time_to_first_token_seconds_count", model="m", key="") == 1


async def test_a_slow_client_slows_the_worker_and_loses_nothing(transport):
    tls, settings = transport
    events, sent = 1000, []

    def event(number):
        return b"data: %060000d\n\n" % number

    async def flood(exchange):
        exchange.start(200, SSE)
        for number in range(events):
            await exchange.send(event(number))
            sent.append(number)
        await exchange.end(DONE)

    async with running(Worker(flood, tls=tls), tls=tls, **settings) as rig:
        response = await open_stream(rig)
        before = -1
        while before < (before := len(sent)):
            await trio.sleep(0.1)
        assert len(sent) < events
        await response.fill(2**30)
        assert response.take() == b"".join(map(event, range(events))) + DONE


async def test_a_whole_response_ends_with_the_alert_that_says_so():
    authority, served = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(served)
    authority.configure_trust(trusting := ssl.create_default_context())
    async with running(Worker(streams(TOKEN, DONE)), tls=served) as rig:
        port = int(rig.url.rpartition(":")[2])
        client = await trio.open_ssl_over_tcp_stream("127.0.0.1", port, ssl_context=trusting)
        head = f"POST {CHAT} HTTP/1.0\r\ncontent-length: 15\r\n\r\n"
        await client.send_all(head.encode() + b'{"stream":true}')
        received = b"".join([part async for part in client])  # raises if it is merely closed
        await client.transport_stream.aclose()
    assert received.endswith(TOKEN + DONE)


async def test_a_worker_with_an_unknown_certificate_is_not_trusted():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    async with running(Worker(tls=context), retry_max_retries=1) as rig:
        response = await rig.post()
    assert error_code(response) == (502, "worker_failed")
    assert b"certificate verify failed" in response.body


async def test_a_background_streams_preamble_is_sent_at_once_and_is_no_token():
    created = b'data: {"type":"response.created","response":{"id":"resp_1"}}\n\n'
    delta = b'data: {"type":"response.output_text.delta","delta":"a"}\n\n'
    gate = trio.Event()
    async with running(Worker(streams(created, gate, delta))) as rig:
        response = await open_stream(rig, "/v1/responses", b'{"stream":true,"background":true}')
        assert [stored.response_id for stored in rig.told(ResponseStored)] == ["resp_1"]
        assert not rig.told(FirstToken)
        gate.set()
        await response.fill(10_000)
        assert len(rig.told(FirstToken)) == 1
    assert response.take().startswith(created + delta + b"event: error\ndata: ")


async def test_a_client_that_leaves_after_the_last_event_has_succeeded():
    async with running(Worker(streams(TOKEN, DONE, trio.Event()))) as rig:
        async with await rig.open(stream=True) as client:
            await read_until(client, DONE)
        await until(lambda: rig.told(Finished))
        assert rig.told(Finished)[0].outcome == "ok"


async def test_any_split_of_the_bytes_relays_alike():
    chance = random.Random(1)
    body = b'{"model":"m","stream":true}'
    request = b"POST %b HTTP/1.0\r\ncontent-length: %d\r\n\r\n%b" % (CHAT.encode(), len(body), body)
    events = [TOKEN, b": ping\r\n\r\n", TOKEN, USAGE, DONE]
    reply = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n"
    reply += b"connection: close\r\n\r\n"
    reply += b"".join(b"%x\r\n%b\r\n" % (len(event), event) for event in [*events, b""])

    async def send_in_pieces(stream, data):
        cuts = sorted(chance.sample(range(1, len(data)), chance.randrange(12)))
        for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
            await stream.send_all(data[start:end])
            await trio.sleep(0.001)

    worker = Worker(lambda exchange: send_in_pieces(exchange._link.stream, reply))
    async with running(worker) as rig:
        for _ in range(60):
            client = await connect(rig.port)
            await send_in_pieces(client, request)
            assert (await read_to_end(client)).partition(b"\r\n\r\n")[2] == b"".join(events)
        reports = [(each.outcome, each.usage) for each in rig.told(Finished)]
    assert reports == [("ok", Usage(9, None, 2))] * 60
    assert {seen.body for seen in worker.requests} == {body}


@pytest.mark.parametrize("megabytes", [0, 9])
async def test_open_streams_hold_little_beyond_the_budget_for_moves(megabytes):
    worker = Worker(streams(TOKEN, trio.Event()), keeps_bodies=False)
    async with running(worker, move_memory_mb=megabytes) as rig:
        clients = []
        tracemalloc.start()
        try:
            for _ in range(20):
                clients.append(await rig.open(stream=True, prompt="a" * 2_000_000))
                await read_until(clients[-1], TOKEN)
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        for client in clients:
            await client.aclose()
    # The client's and the worker's sides are included.
    assert held < megabytes * 2**20 + 100_000 * len(clients)


async def test_a_50_megabyte_request_passes():
    worker = Worker(keeps_bodies=False)
    async with running(worker) as rig:
        assert (await rig.post(image="a" * 50_000_000)).status == 200
    assert worker.requests[0].body > 50_000_000


async def test_streams_stay_whole_when_they_are_read_in_rounds(monkeypatch):
    for name in ("_BUSY_LINKS", "_BUSY_READS", "_COUNTING_SECS"):
        monkeypatch.setattr(link, name, 0)
    async with running(Worker(streams(*[TOKEN] * 50, DONE))) as rig:
        for _ in range(3):
            assert (await rig.post(stream=True)).body == TOKEN * 50 + DONE
