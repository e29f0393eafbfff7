"""Retries, deadlines, clients that leave, and draining."""

import json

import pytest
import trio

from messages.config import Config
from messages.fleet import WorkerFacts
from router.gateway.dispatch.dispatcher import backoff_secs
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
from tests.router.gateway.scripts import in_turn, outcomes
from tests.router.http.sockets import read_to_end, read_until, until


async def cuts(exchange):
    pass


async def cuts_a_body(exchange):
    exchange.start(200, {})
    await exchange.send(b"{")


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        (replies(500), "declined"),
        (replies(429), "declined"),
        (replies(503), "declined"),
        (cuts, "failed"),
        (cuts_a_body, "declined"),
        (streams(b"", end=False), "declined"),
        (streams(TOKEN[:20], end=False), "declined"),
        (streams(b'data: {"error":{"code":503}}\n\n' + DONE), "declined"),
    ],
)
async def test_a_fault_before_the_first_byte_fails_over_without_a_pause(fault, outcome):
    script = in_turn(fault, streams(TOKEN, DONE))
    workers = Worker(script), Worker(script)
    pauses = {"retry_initial_backoff_ms": 1e6, "retry_max_backoff_ms": 1e6, "retry_budget": 0}
    async with running(*workers, **pauses) as rig:
        assert (await rig.post(stream=True)).body == TOKEN + DONE
        assert outcomes(rig) == [outcome, "ok"]
    [first], [second] = (worker.requests for worker in workers)
    assert first.body == second.body
    assert first.headers["x-request-id"] != second.headers["x-request-id"]


async def test_a_killed_worker_loses_no_request():
    doomed, other = Worker(), Worker()
    async with running(doomed, other) as rig:
        await rig.post()
        await rig.post()
        doomed.alive.cancel()
        assert {(await rig.post()).status for _ in range(6)} == {200}
        assert rig.metric("retries_total", reason="connection") >= 1
        other.alive.cancel()
        assert (await rig.post()).status in (502, 503)
        await rig.until_idle()


async def test_a_lone_worker_is_tried_again_and_its_last_error_relayed():
    worker = Worker(in_turn(*(replies(503, b"busy %d" % n) for n in range(3))))
    async with running(worker, retry_max_retries=3) as rig:
        response = await rig.post()
        await rig.until_idle()
    assert (response.status, response.body) == (503, b"busy 2")


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/embeddings"])
async def test_a_pool_of_two_frameworks_fails_over(path):
    dead, well = (
        Worker(facts=WorkerFacts(models=("m",), framework=name)) for name in ("vllm", "sglang")
    )
    async with running(dead, well) as rig:
        dead.alive.cancel()
        assert [(await rig.post(path)).status for _ in range(8)] == [200] * 8


@pytest.mark.parametrize(("path", "model"), [("/generate", "m"), (CHAT, "tuned")])
async def test_what_frameworks_read_differently_is_retried_within_one(path, model):
    facts = {"models": ("m",), "adapters": {"tuned": "m"}}
    workers = [
        Worker(replies(500), facts=WorkerFacts(framework=name, **facts))
        for name in ("vllm", "sglang")
    ]
    async with running(*workers, retry_max_retries=2) as rig:
        assert (await rig.post(path, model=model)).status == 500
    assert sorted(len(worker.requests) for worker in workers) == [0, 2]


async def test_sampling_defaults_fill_gaps_and_are_not_inherited():
    first = Worker(replies(503), sampling_defaults={"top_k": 1, "seed": 1})
    second = Worker(replies(503), sampling_defaults={"top_p": 0.5})
    async with running(first, second, retry_max_retries=2) as rig:
        await rig.post(seed=7)
    assert json.loads(first.requests[0].body) == {"model": "m", "seed": 7, "top_k": 1}
    assert json.loads(second.requests[0].body) == {"model": "m", "seed": 7, "top_p": 0.5}


async def test_a_default_output_limit_yields_to_the_clients_under_any_name():
    worker = Worker(sampling_defaults={"max_tokens": 1})
    async with running(worker) as rig:
        await rig.post(max_completion_tokens=7)
    assert json.loads(worker.requests[0].body) == {"model": "m", "max_completion_tokens": 7}


async def test_a_body_with_a_byte_order_mark_passes():
    worker, body = Worker(), b'\xef\xbb\xbf{"model": "m"}'
    async with running(worker) as rig:
        assert (await rig.fetch("POST", CHAT, body)).status == 200
    assert worker.requests[0].body == body


@pytest.mark.parametrize("status", [400, 429, 503])
async def test_declined_requests_leave_the_breaker_closed(status):
    worker = Worker(replies(status))
    async with running(worker, retry_max_retries=1) as rig:
        assert {(await rig.post()).status for _ in range(50)} == {status}
        worker.script = replies()
        assert (await rig.post()).status == 200


def test_backoff_grows_to_its_limit_with_jitter():
    steady = Config(retry_jitter_factor=0)
    assert [backoff_secs(steady, n) for n in (1, 2, 10**6)] == [0.05, 0.075, 2]
    pauses = {backoff_secs(Config(), 1) for _ in range(20)}
    assert len(pauses) > 1
    assert all(0.04 <= pause <= 0.06 for pause in pauses)


@pytest.mark.parametrize("end", [True, False])
async def test_a_stream_that_stops_early_ends_in_an_error_event(end):
    script = streams(TOKEN, TOKEN[:20], end=end)
    workers = Worker(script), Worker(script)
    async with running(*workers) as rig:
        body = (await rig.post(stream=True)).body
        assert (outcomes(rig), len(rig.blamed)) == (["declined"], 1)
        assert rig.metric("broken_responses_total", reason="worker_failed") == 1
    assert json.loads(body.removeprefix(TOKEN + b"data: "))["error"]["code"] == "worker_failed"
    assert sum(len(worker.requests) for worker in workers) == 1


async def test_a_large_body_that_breaks_is_cut():
    async def script(exchange):
        exchange.start(200, {})
        await exchange.send(bytes(3_000_000))

    async with running(Worker(script)) as rig:
        reply = await read_to_end(await rig.open())
        assert (outcomes(rig), rig.blamed) == (["declined"], [(1, False)])
    assert reply.startswith(b"HTTP/1.1 200 ")
    assert not reply.endswith(b"0\r\n\r\n")


async def test_each_deadline_catches_its_own_silence():
    async def slow_but_steady(exchange):
        exchange.start(200, {"content-type": "text/event-stream"})
        for _ in range(60):
            await exchange.send(TOKEN)
            await trio.sleep(0.02)
        await exchange.end(DONE)

    worker = Worker(hangs)
    async with running(worker, first_byte_timeout_secs=0.7, idle_timeout_secs=0.7) as rig:
        assert error_code(await rig.post(stream=True)) == (504, "worker_timeout")
        assert len(worker.requests) == 1
        worker.script = streams(TOKEN, trio.Event())
        assert b"worker_timeout" in (await rig.post(stream=True)).body
        worker.script = slow_but_steady
        assert (await rig.post(stream=True)).body == TOKEN * 60 + DONE
    async with running(Worker(hangs), request_timeout_secs=0.1) as rig:
        assert error_code(await rig.post()) == (504, "request_timeout")
        await rig.until_idle()
        assert (outcomes(rig), rig.blamed) == (["declined"], [(1, False)])


@pytest.mark.parametrize("started", [False, True])
async def test_clients_that_leave_free_their_workers(started):
    script = streams(TOKEN, trio.Event()) if started else hangs
    workers = [Worker(script) for _ in range(4)]
    async with running(*workers) as rig:
        clients = [await rig.open(stream=started) for _ in range(100)]
        await until(lambda: [worker.running for worker in workers] == [25] * 4)
        for client in clients:
            if started:
                await read_until(client, TOKEN)
            await client.aclose()
        await until(lambda: not any(worker.running for worker in workers))
        await rig.until_idle()
        assert outcomes(rig) == ["cancelled"] * 100
        await until(lambda: rig.metric("open_connections") == 0)


async def test_slots_last_until_the_body_ends_and_the_queue_is_bounded():
    finish = trio.Event()
    worker = Worker(streams(TOKEN, finish, DONE))
    async with running(worker, max_concurrent_requests=2, queue_size=2) as rig:
        clients = [await rig.open(stream=True) for _ in range(4)]
        await rig.until_selector(lambda status: (status.in_flight, status.queued) == (2, 2))
        refused = await rig.post(stream=True)
        assert error_code(refused) == (429, "queue_full")
        assert refused.headers["retry-after"] == "1"
        finish.set()
        for client in clients:
            assert DONE in await read_to_end(client)


async def test_draining_refuses_new_and_queued_work_and_lets_a_stream_finish():
    finish = trio.Event()
    async with running(Worker(streams(TOKEN, finish, DONE)), max_concurrent_requests=1) as rig:
        client = await rig.open(stream=True)
        await read_until(client, TOKEN)
        queued = await rig.open()
        await rig.until_selector(lambda status: status.queued == 1)
        with trio.fail_after(20):
            async with trio.open_nursery() as draining:
                draining.start_soon(rig.gateway.drain)
                assert b"shutting_down" in await read_to_end(queued)
                assert (await rig.fetch("GET", "/readiness")).status == 503
                assert error_code(await rig.post()) == (503, "shutting_down")
                finish.set()
        assert DONE in await read_to_end(client)


async def test_handing_over_closes_idle_connections_and_refuses_nothing():
    async with running(Worker()) as rig:
        await rig.post()
        assert rig.metric("open_connections") == 1
        await rig.gateway.hand_over()
        await until(lambda: rig.metric("open_connections") == 0)
        late = await rig.post()
        assert (late.status, late.headers["connection"]) == (200, "close")


async def test_the_end_of_the_grace_period_tells_each_client():
    worker = Worker(in_turn(streams(TOKEN, trio.Event()), hangs))
    async with running(worker, shutdown_grace_period_secs=0.05) as rig:
        streaming = await rig.open(stream=True)
        await read_until(streaming, TOKEN)
        waiting = await rig.open()
        await until(lambda: worker.running == 2)
        await rig.gateway.drain()
    assert (await read_to_end(streaming)).endswith(b'"shutting_down"}}\n\n\r\n0\r\n\r\n')
    assert (await read_to_end(waiting)).startswith(b"HTTP/1.1 503 ")
