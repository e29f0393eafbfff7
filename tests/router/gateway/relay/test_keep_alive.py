"""A stream that waits long gets its head and keep-alives, and then content or an error event."""

import json
import math
import ssl
from contextlib import asynccontextmanager

import anthropic
import openai
import pytest
import trio
import trustme
from structlog.testing import capture_logs

from actors.attempt import Attempt, Caller
from messages.config import Config
from messages.routing import Finished, Queued, Refusal, Route
from router.gateway.deadline import Deadline
from router.gateway.relay import keep_alive
from router.gateway.relay.errors import ErrorsToClient
from router.gateway.request import OpenRequest
from router.http.exchange import Exchange, RequestHead
from router.sim.tokenizer import OUTPUT_TEXT
from tests.router.gateway.rig import (
    CHAT,
    DONE,
    TOKEN,
    Worker,
    error_code,
    hangs,
    replies,
    running,
    streams,
)
from tests.router.http.sockets import read_to_end, read_until, until
from tests.support.cluster import start_cluster
from tests.support.official import official_client

ALIVE = b": keep-alive\n\n"
TOO_LONG = b'{"error":{"message":"The prompt is too long.","code":400}}'


@pytest.fixture
def soon(monkeypatch):
    monkeypatch.setattr(keep_alive, "AFTER_SECS", 0.05)
    monkeypatch.setattr(keep_alive, "EVERY_SECS", 0.05)


class Hold:
    """Stands before the selector, and keeps requests waiting until the test says otherwise."""

    def __init__(self, core, is_held=True):
        self.routes, self._offer, self._is_held = [], core.selector.offer, is_held
        self._core, core.selector.offer = core, self._take

    def _take(self, message):
        if not isinstance(message, Route):
            return self._offer(message)
        self.routes.append(message)
        message.reply.send_nowait(Queued(60, self._is_held))
        return True

    def release(self):
        self._core.selector.offer = self._offer
        self._offer(self.routes.pop())


@asynccontextmanager
async def kept_alive(*workers, **settings):
    async with running(*workers, **settings) as rig:
        hold = Hold(rig.core)
        async with await rig.open(stream=True) as client:
            rig.head = await read_until(client, ALIVE)
            yield rig, hold, client


def error_of(stream):
    [event] = [line for line in stream.splitlines() if line.startswith(b"data:")]
    assert stream.endswith(b"0\r\n\r\n")
    return json.loads(event[5:])["error"]


@pytest.mark.parametrize("is_held", [True, False])
@pytest.mark.parametrize("in_queue", [True, False])
@pytest.mark.parametrize("streamed", [True, False])
async def test_who_gets_keep_alives_and_when(autojump_clock, is_held, in_queue, streamed):
    class Link:
        def write(self, data):
            return not written.append(trio.current_time())

    written = []
    exchange = Exchange(Link(), trio.CancelScope(), None, RequestHead(path=CHAT))
    request = OpenRequest(exchange, Attempt(Caller(None, None)))
    request.streamed = streamed
    async with ErrorsToClient(request):
        with Deadline(request, Config(keep_alive_in_queue=in_queue)):
            request.attempt.on_wait(Queued(120, is_held))
            await trio.sleep(55)
    await trio.sleep(100)
    expected = [30, 40, 50] if streamed and (is_held or in_queue) else []
    assert [math.floor(at + 0.01) for at in written] == expected


async def test_keep_alives_go_on_through_a_retry_until_content_comes(soon):
    ready = trio.Event()
    workers = Worker(replies(503)), Worker(streams(b"", ready, TOKEN, DONE))
    async with kept_alive(*workers) as (rig, hold, client):
        assert rig.head.startswith(b"HTTP/1.1 200") and b"x-request-id" in rig.head
        assert b"text/event-stream" in rig.head and b"x-warmroute" not in rig.head
        hold.release()
        await until(lambda: workers[1].running)
        for _ in range(3):
            await read_until(client, ALIVE)
        ready.set()
        rest = await read_to_end(client)
        assert b"HTTP" not in rest and DONE in rest and ALIVE not in rest.partition(TOKEN)[2]
        assert [each.outcome for each in rig.told(Finished)] == ["declined", "ok"]


@pytest.mark.parametrize(
    ("script", "code", "words"),
    [
        (replies(400, TOO_LONG), "worker_error", "The prompt is too long."),
        (replies(500, b"The prompt broke it"), "worker_error", "The prompt broke it"),
        (replies(200), "worker_failed", "did not answer with a stream"),
        (streams(end=False), "worker_failed", "failed"),
        (streams(b"data: %b\n\n" % TOO_LONG), 400, "The prompt is too long."),
    ],
)
async def test_a_workers_failure_comes_as_an_error_event(soon, script, code, words):
    with capture_logs() as lines:
        async with kept_alive(Worker(script), retry_max_retries=1) as (rig, hold, client):
            hold.release()
            error = error_of(await read_to_end(client))
            await rig.until_idle()
    assert error["code"] == code and words in error["message"]
    assert any(line["event"] in ("request failed", "request refused") for line in lines)
    assert "The prompt" not in repr(lines)


async def test_our_own_refusal_comes_as_an_error_event(soon):
    async with kept_alive(Worker()) as (rig, hold, client):
        hold.routes[0].reply.send_nowait(Refusal("queue_timeout", "It waited too long."))
        assert error_of(await read_to_end(client))["code"] == "queue_timeout"
        assert rig.metric("broken_responses_total", reason="queue_timeout") == 1


async def test_a_drain_ends_it_with_an_error_event(soon):
    async with kept_alive(Worker(), shutdown_grace_period_secs=0.01) as (rig, _, client):
        await rig.gateway.drain()
        assert error_of(await read_to_end(client))["code"] == "shutting_down"


@pytest.mark.parametrize(
    ("script", "last"), [(streams(TOKEN, DONE), DONE), (hangs, b"request_timeout")]
)
async def test_a_hold_uses_up_no_other_deadline(soon, script, last):
    limits = {"request_timeout_secs": 0.4, "first_byte_timeout_secs": 9 if script is hangs else 0.4}
    async with kept_alive(Worker(script), **limits) as (_, hold, client):
        for _ in range(6):  # a tenth of a second each
            assert b"error" not in await read_until(client, ALIVE)
        hold.release()
        assert last in await read_to_end(client)


async def test_any_other_wait_keeps_its_status(soon):
    async with running(Worker(), request_timeout_secs=0.3) as rig:
        Hold(rig.core, is_held=False)
        assert error_code(await rig.post(stream=True)) == (504, "request_timeout")


async def test_a_client_that_leaves_is_dropped(soon):
    settings = {"max_concurrent_requests": 1, "keep_alive_in_queue": True}
    async with running(worker := Worker(hangs), **settings) as rig, await rig.open():
        await until(lambda: worker.running)
        async with await rig.open(stream=True) as client:
            await read_until(client, ALIVE)
        await rig.until_selector(lambda status: status.queued == 0)
        assert len(worker.requests) == 1


async def test_over_tls(soon, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    async with running(Worker(streams(TOKEN, DONE)), tls=context, ca_cert_path=str(ca)) as rig:
        hold = Hold(rig.core)
        response = await rig.client.open("POST", rig.url + CHAT, {}, b'{"stream":true}', math.inf)
        await response.fill(1)
        hold.release()
        await response.fill(2**20)
        assert response.take().replace(ALIVE, b"") == TOKEN + DONE
        response.release()


@pytest.mark.parametrize(
    ("path", "headers", "first"),
    [
        (
            "/v1/responses",
            {"originator": "codex_exec"},
            b'event: keepalive\ndata: {"type":"keepalive"}\n\n',
        ),
        ("/v1/responses", {"user-agent": "OpenAI/JS 6.45.0", "thread-id": "a"}, ALIVE),
        ("/v1/messages", {}, b'event: ping\ndata: {"type":"ping"}\n\n'),
    ],
)
async def test_each_client_gets_the_form_that_it_takes(soon, path, headers, first):
    async with running(Worker(replies(400, TOO_LONG))) as rig:
        hold = Hold(rig.core)
        response = await rig.client.open(
            "POST", rig.url + path, headers, b'{"stream":true}', math.inf
        )
        hold.release()
        await response.fill(2**20)
        stream = response.take()
        response.release()
    assert stream.startswith(first)
    assert (b'"invalid_prompt"' in stream) is (path == "/v1/responses")  # or Codex would repeat it


def chat(url, tokens):
    asked = {"model": "sim", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": tokens}
    with official_client(url) as client, client.chat.completions.stream(**asked) as stream:
        return "".join(event.delta for event in stream if event.type == "content.delta")


def responses(url, tokens):
    asked = {"model": "sim", "input": "Hi", "max_output_tokens": tokens}
    with official_client(url) as client:
        first, *rest = client.responses.create(**asked, stream=True)
    assert first.type == "response.created"  # or `responses.stream` would raise
    return "".join(each.delta for each in rest if each.type == "response.output_text.delta")


def messages(url, tokens):
    asked = {"model": "sim", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": tokens}
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    client = anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0, http_client=direct)
    with client, client.messages.stream(**asked) as stream:
        return stream.get_final_text()


@pytest.mark.parametrize("call", [chat, responses, messages])
async def test_the_official_sdks_take_keep_alives_and_late_errors(nursery, soon, call):
    cluster = await start_cluster(nursery, "none")

    async def held(tokens):
        hold = Hold(cluster.core)

        async def release():
            await until(
                lambda: any(each.stream_keep_alive for each in cluster.daemon.gateway._open)
            )
            hold.release()

        nursery.start_soon(release)
        return await trio.to_thread.run_sync(call, cluster.daemon.url, tokens)

    assert await held(3) == OUTPUT_TEXT * 3
    with pytest.raises((openai.APIError, anthropic.APIError), match="maximum context length"):
        await held(10**7)
