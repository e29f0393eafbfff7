"""Whose fault an error is, and how far a failing request travels."""

import errno
from types import SimpleNamespace

import pytest
import trio

from messages.fleet import WorkerFacts
from tests.router.gateway.rig import DONE, TOKEN, Worker, hangs, replies, running, streams
from tests.router.gateway.scripts import event, in_turn, outcomes
from tests.router.http.sockets import read_to_end

SGLANG = WorkerFacts(models=("m",), framework="sglang")
TOO_LONG = "The input (9 tokens) exceeds the maximum allowed length (8 tokens)."


def failing_stream(path, kind, message):
    """As SGLang sends it: the opening events, and the error a moment later."""
    if path == "/v1/messages":
        opening = event("message_start", message={})
        rest = event("error", error={"type": kind, "message": message}) + event("message_stop")
    else:
        response = {"id": "resp_1", "error": None, "instructions": "a" * 100_000}
        opening = event("response.created", response=response)
        opening += event("response.in_progress", response=response)
        error = {"code": "server_error", "message": message}
        rest = event("response.failed", response=response | {"error": error})

    async def script(exchange):
        await streams(opening, end=False)(exchange)
        await trio.sleep(0.01)
        await exchange.end(rest)

    return script, opening + rest


def sent(workers):
    return sum(len(worker.requests) for worker in workers)


async def test_a_request_that_two_workers_fail_blames_neither_and_goes_no_further():
    workers = [Worker(replies(500)) for _ in range(4)]
    async with running(*workers) as rig:
        for _ in range(20):
            response = await rig.post()
            assert response.status == 500
            assert "x-warmroute-cached-tokens" not in response.headers
        assert (sent(workers), rig.blamed) == (40, [])
        assert "failed" not in outcomes(rig)


@pytest.mark.parametrize("status", [500, 502, 504])
async def test_a_worker_that_fails_what_another_serves_is_ejected(status):
    broken = Worker(replies(status))
    async with running(broken, Worker()) as rig:
        assert {(await rig.post()).status for _ in range(30)} == {200}
        assert rig.blamed == [(1, True)] * len(broken.requests)
        await rig.until_selector(lambda status: status.available_workers == 1)


async def test_two_broken_workers_cannot_keep_vouching_for_each_other():
    workers = Worker(replies(500), labels={"near": ""}), Worker(replies(500), labels={"near": ""})
    near = {"x-warmroute-prefer-labels": "near;weight=100"}
    async with running(*workers, Worker(), policy="fastest") as rig:
        statuses = [(await rig.post(headers=near)).status for _ in range(20)]
        assert statuses == [500] + [200] * 19
        await rig.until_selector(lambda status: status.available_workers == 1)


async def test_without_retries_a_worker_is_suspected():
    async with running(Worker(replies(500)), retry_max_retries=1) as rig:
        assert ((await rig.post()).status, rig.blamed) == (500, [(1, False)])


async def test_a_second_worker_that_calls_the_request_bad_clears_the_first():
    script = in_turn(replies(500), replies(400))
    async with running(Worker(script), Worker(script)) as rig:
        assert ((await rig.post()).status, rig.blamed) == (400, [])


@pytest.mark.parametrize("before", [b"", TOKEN])
async def test_an_error_event_is_relayed_alone_and_counts_once(before):
    events = before + b'data: {"error":{"message":"oom","code":500}}\n\n' + DONE
    async with running(Worker(streams(events)), retry_max_retries=1) as rig:
        assert (await rig.post(stream=True)).body == events
        assert (outcomes(rig), rig.blamed) == (["declined"], [(1, False)])


async def test_an_engines_misreported_bad_request_is_relayed_as_it_is():
    body = b'{"error":{"code":500,"message":"Failed to parse tool call arguments as JSON"}}'
    facts = WorkerFacts(models=("m",), framework="llamacpp")
    workers = [Worker(replies(500, body), facts=facts) for _ in range(2)]
    async with running(*workers) as rig:
        response = await rig.post()
        assert (response.status, response.body, sent(workers), rig.blamed) == (500, body, 1, [])


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses"])
async def test_twenty_over_long_streams_blame_nobody(path):
    script, events = failing_stream(path, "invalid_request_error", TOO_LONG)
    workers = [Worker(script, facts=SGLANG) for _ in range(2)]
    async with running(*workers) as rig:
        for _ in range(20):
            response = await rig.post(path, stream=True)
            assert response.body == events
            assert "x-warmroute-cached-tokens" not in response.headers
        assert (sent(workers), rig.blamed, set(outcomes(rig))) == (20, [], {"declined"})


@pytest.mark.parametrize(
    ("path", "last"), [("/v1/messages", "message_stop"), ("/v1/responses", "response.completed")]
)
async def test_overload_behind_opening_events_is_retried(path, last):
    full, _ = failing_stream(path, "overloaded_error", "The request queue is full.")
    script = in_turn(full, streams(event(last)))
    async with running(Worker(script, facts=SGLANG), Worker(script, facts=SGLANG)) as rig:
        assert ((await rig.post(path, stream=True)).body, rig.blamed) == (event(last), [])


@pytest.mark.parametrize(
    ("script", "status", "first"),
    [(hangs, 504, "failed"), (streams(event("message_start"), end=False), 502, "declined")],
)
async def test_a_request_that_fails_everywhere_counts_against_one_at_most(script, status, first):
    workers = [Worker(script) for _ in range(3)]
    async with running(*workers, first_byte_timeout_secs=0.3, retry_max_retries=3) as rig:
        assert (await rig.post("/v1/messages", stream=True)).status == status
        assert (outcomes(rig)[:3], rig.blamed) == ([first, "declined", "declined"], [])


async def test_the_routers_lack_of_descriptors_is_charged_to_nobody(monkeypatch):
    async def exhausted(*place):
        raise OSError(errno.EMFILE, "Too many open files")

    async with running(Worker(), Worker()) as rig:
        monkeypatch.setattr("router.http.client.trio", SimpleNamespace(**vars(trio)))
        monkeypatch.setattr("router.http.client.trio.open_tcp_stream", exhausted)
        reply = await read_to_end(await rig.open())
        assert reply.startswith(b"HTTP/1.1 503 ") and b"router_unavailable" in reply
        assert (outcomes(rig), rig.blamed) == (["cancelled"], [])


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("before", [b"", TOKEN])
async def test_requests_that_make_any_engine_break_off_leave_the_others_served(size, before):
    async def script(exchange):
        await (streams(before, end=False) if b"poison" in exchange.body else replies())(exchange)

    async with running(*(Worker(script) for _ in range(size))) as rig:
        for _ in range(12 * size):
            assert b"worker_failed" in (await rig.post(stream=True, poison=1)).body
        assert (await rig.post()).status == 200


async def test_a_worker_that_breaks_off_what_another_serves_is_ejected():
    broken = [Worker(streams(b"", end=False)) for _ in range(2)]
    async with running(*broken, Worker(streams(TOKEN, DONE))) as rig:
        assert {(await rig.post(stream=True)).status for _ in range(20)} == {200}
        await rig.until_selector(lambda status: status.available_workers == 1)


async def test_a_client_cannot_eject_a_worker_by_confining_bad_requests_to_it():
    workers = Worker(replies(500), labels={"big": ""}), Worker(replies(500))
    async with running(*workers) as rig:
        for _ in range(12):
            assert (await rig.post(headers={"x-warmroute-require-labels": "big"})).status == 500
        assert (sent(workers[:1]), rig.blamed) == (24, [])
