"""A request's calls to a gRPC worker: retries, aborts, and what one client does to another."""

import pytest
import trio

from router.grpc.client.connection import STREAM_WINDOW
from tests.support.client import document
from tests.support.cluster import start_worker
from tests.support.grpc import either_service, last_request, route, shown, start_grpc_worker
from tests.support.sim.engine import Fault
from tests.support.waiting import eventually


@pytest.mark.parametrize("fault", [Fault(status=503), Fault(status=500), Fault(cut_after_tokens=0)])
async def test_a_retry_has_a_fresh_id(nursery, fault):
    first, second = [await start_grpc_worker(nursery) for _ in range(2)]
    cluster = await route(nursery, first, second, policy="round_robin")
    first.engine.faults.append(fault)

    async def retried():
        reply = await cluster.client.chat("Hello", {"x-request-id": "mine"})
        return not first.engine.faults and reply

    reply = await eventually(retried)
    assert (reply.worker, reply.text) == (second.url, " sim" * 4)
    failed, served = last_request(first), last_request(second)
    assert failed.pop("request_id") != served.pop("request_id")
    assert failed == served


@pytest.mark.parametrize("over_grpc", [False, True])
async def test_a_retry_may_change_its_framework_and_transport(nursery, over_grpc):
    failing = await start_grpc_worker(nursery)
    other = await (start_grpc_worker if over_grpc else start_worker)(nursery, framework="sglang")
    cluster = await route(nursery, failing, other, policy="round_robin")
    failing.engine.faults += [Fault(status=503)] * 100

    async def retried():
        assert (await cluster.client.chat("Hello")).worker == other.url
        return len(failing.engine.faults) < 100

    await eventually(retried)
    assert len(failing.engine.faults) == 99


async def test_a_clients_error_is_not_retried_and_a_cut_stream_ends_with_an_error(nursery):
    worker = await start_grpc_worker(nursery)
    client = (await route(nursery, worker)).client
    worker.engine.faults += Fault(status=400), Fault(cut_after_tokens=2)
    refused = await client.post("/v1/chat/completions", client.chat_body("Hi"))
    assert (refused.status, refused.json["error"]["message"]) == (400, "An injected fault.")
    cut = await client.chat("Hi")
    assert (cut.text, cut.events[-1]["error"]["code"]) == (" sim sim", "worker_failed")
    assert len(worker.engine.received) == 2


@pytest.mark.parametrize("stream", [True, False])
@either_service
async def test_hanging_up_aborts_the_generation(nursery, framework, stream):
    worker = await start_grpc_worker(nursery, framework=framework, speed=1)
    cluster = await route(nursery, worker)
    await cluster.client.chat("Hi", stream=stream)
    async with trio.open_nursery() as asking:
        asking.start_soon(lambda: cluster.client.chat("Hi", stream=stream, max_tokens=100_000))
        await eventually(lambda: worker.engine.in_flight)
        asking.cancel_scope.cancel()
    await cluster.settled()
    id = last_request(worker)["request_id"].encode()
    assert [id in each for each in worker.engine.aborted] == [True] * (framework == "sglang")


async def test_a_batch_that_fills_its_connection_is_aborted_too(nursery, monkeypatch):
    monkeypatch.setattr("router.grpc.client.connection.MAX_CALLS", 3)
    worker = await start_grpc_worker(nursery, framework="sglang", speed=1)
    cluster = await route(nursery, worker)
    body = {"prompt": ["a", "b", "c"], "max_tokens": 100_000}
    async with trio.open_nursery() as asking:
        asking.start_soon(cluster.client.post, "/v1/completions", body)
        await eventually(lambda: len(worker.engine.received) == 3)
        asking.cancel_scope.cancel()
    await cluster.settled()
    await eventually(lambda: len(set(worker.engine.aborted)) == 3)


async def test_a_stream_is_checked_against_the_feed_although_its_client_wants_no_usage(nursery):
    cluster = await route(nursery, await start_grpc_worker(nursery))
    for _ in range(2):
        reply = await cluster.client.chat(document("a", 100), stream_options=None)
        await cluster.settled()
    assert b"usage" not in reply.body

    async def is_counted():
        return (await shown(cluster))[0]["reported_cached_tokens"] == reply.predicted_tokens > 0

    await eventually(is_counted)


@pytest.mark.parametrize("broken", ["_logprob", "_gathered"], ids=["at a token", "at its end"])
async def test_a_fault_in_one_reply_spares_the_others_on_its_connection(
    nursery, monkeypatch, broken
):
    worker = await start_grpc_worker(nursery, speed=2)
    client = (await route(nursery, worker)).client
    monkeypatch.setattr(f"router.grpc.replies.choice.ChatChoice.{broken}", None)
    async with client.open(
        "POST", "/v1/chat/completions", client.chat_body("a", max_tokens=99)
    ) as other:
        body = client.chat_body("b", logprobs=True, stream=False)
        failed = await client.post("/v1/chat/completions", body)
        assert failed.status == 500
        assert (await other.read()).text == " sim" * 99


async def test_a_client_that_does_not_read_stalls_no_other_and_loses_nothing(nursery):
    worker = await start_grpc_worker(nursery, speed=10_000, tokens_per_chunk=64)
    cluster = await route(nursery, worker)
    client, tokens = cluster.client, 6000
    body = client.chat_body("Hi", max_tokens=tokens, logprobs=True, top_logprobs=20)
    async with client.open("POST", "/v1/chat/completions", body) as slow:
        [connection] = (
            cluster.daemon.gateway.transports.to(worker.spec)._channel(worker.url).connections
        )
        [call] = connection.calls.values()
        await eventually(lambda: call.paused and call.owed > STREAM_WINDOW - 1000)
        assert (await client.chat("Hello", max_tokens=500)).text == " sim" * 500
        assert list(connection.calls.values()) == [call] and call.paused
        assert (await slow.read()).text == " sim" * tokens


async def test_a_silent_worker_times_out_and_an_unhealthy_one_leaves(nursery):
    stuck, other = [await start_grpc_worker(nursery) for _ in range(2)]
    cluster = await route(nursery, stuck, other, policy="round_robin", first_byte_timeout_secs=1)
    stuck.engine.faults.append(Fault(hold=trio.Event()))
    assert {(await cluster.client.chat("Hi")).worker for _ in range(2)} >= {other.url}
    assert not stuck.engine.faults
    stuck.engine.healthy = False

    async def has_left():
        return [each["available"] for each in await shown(cluster)] == [False, True]

    await eventually(has_left)


async def test_the_trace_context_goes_along_if_grpc_allows_its_text(nursery):
    cluster = await route(nursery, worker := await start_grpc_worker(nursery))
    await cluster.client.chat("Hello", {"traceparent": "00-ab-cd-01", "baggage": "a=\xff"})
    heard = worker.engine.received[-1].headers
    assert (heard["traceparent"], heard.get("baggage")) == ("00-ab-cd-01", None)
