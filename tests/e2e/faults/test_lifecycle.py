"""Clients that leave, workers that stall or are removed, and the counts afterwards."""

import pytest
import trio
from structlog.testing import capture_logs

from router.http.upstream import Upstream
from router.sim.tokenizer import OUTPUT_TEXT
from tests.support.client import document
from tests.support.cluster import start_cluster
from tests.support.faults import CHAT, holding, metric, received, view
from tests.support.sim.engine import Fault, RiggedEngine
from tests.support.waiting import eventually


@pytest.fixture
def stalled(monkeypatch):
    """Simulated engines never answer the paths in this dict, whose values count the requests."""
    paths = {}
    handle = RiggedEngine._handle

    async def handle_or_stall(engine, exchange):
        if exchange.path in paths:
            paths[exchange.path] += 1
            await exchange.read_body()
            await trio.sleep_forever()
        await handle(engine, exchange)

    monkeypatch.setattr(RiggedEngine, "_handle", handle_or_stall)
    return paths


def endless(cluster, stream=True):
    return cluster.client.chat_body("Go on.", stream, max_tokens=100_000)


@pytest.mark.parametrize("close_raises", [False, True])
async def test_200_aborts_leave_every_count_at_zero(nursery, monkeypatch, close_raises):
    engine = {"speed": 1, "kv_capacity_tokens": 2**25, "tokens_per_chunk": 50}
    cluster = await start_cluster(nursery, "none", "none", engine=engine)
    ours = {worker.url for worker in cluster.workers}
    close, raised, streaming = Upstream.close, [], []

    def close_and_raise(upstream):
        mid_request = not upstream.closed and not upstream.complete
        close(upstream)
        if mid_request and upstream.origin in ours:
            raised.append(upstream)
            raise OSError("the close failed")

    async def wait_for_ever(stream):
        async with cluster.client.open("POST", CHAT, endless(cluster, stream)) as reply:
            streaming.append(await reply.read(events=1))
            await trio.sleep_forever()

    # Rendering 200 tracebacks would take most of the test's time.
    with monkeypatch.context() as patch, capture_logs():
        async with trio.open_nursery() as clients:
            for number in range(200):
                clients.start_soon(wait_for_ever, number % 2 == 0)
            await eventually(lambda: (len(streaming), sum(received(cluster))) == (100, 200))
            assert (await cluster.selector_status()).in_flight == 200
            if close_raises:
                patch.setattr(Upstream, "close", close_and_raise)
            clients.cancel_scope.cancel()
        await cluster.settled()
    assert len(raised) >= 200 * close_raises
    assert sum(received(cluster)) == 200  # none was retried
    assert await metric(cluster, "breakers", state="closed") == 2
    await cluster.client.chat("Still there?")


async def test_two_run_two_wait_until_their_deadline_and_two_are_refused(nursery):
    limits = {"max_concurrent_requests": 2, "queue_size": 2, "queue_timeout_secs": 2}
    cluster = await start_cluster(nursery, "none", **limits)
    refusals = []

    async def be_refused():
        reply = await cluster.client.post(CHAT, endless(cluster))
        assert "retry-after" in reply.headers
        refusals.append(reply.json["error"]["code"])

    async with holding(cluster) as send:
        await send(["a", "b"])
        async with trio.open_nursery() as others:
            for _ in range(4):
                others.start_soon(be_refused)
    assert refusals == ["queue_full"] * 2 + ["queue_timeout"] * 2
    await cluster.settled()


async def test_a_connection_that_dies_as_it_is_reused_costs_the_worker_nothing(nursery):
    cluster = await start_cluster(
        nursery, "none", cb_failure_threshold=1, retry_max_retries=1, health_check_interval_secs=60
    )
    await cluster.client.chat("Open a connection.")
    cluster.workers[0].engine.faults.append(Fault(cut_after_tokens=0))
    await cluster.client.chat("Use it again.")
    assert received(cluster) == [3]
    assert (await view(cluster, cluster.workers[0]))["breaker"] == "closed"
    assert await metric(cluster, "retries_total") == 0


async def test_slow_probes_eject_a_worker_only_once_no_token_flows(nursery, stalled):
    timing = {"health_check_timeout_secs": 0.4, "health_check_interval_secs": 0.05}
    cluster = await start_cluster(nursery, "none", engine={"speed": 1}, **timing)

    async def status_is(status):
        return (await view(cluster, cluster.workers[0]))["status"] == status

    async with cluster.client.open("POST", CHAT, endless(cluster)) as stream:
        await stream.read(events=3)
        stalled["/health"] = 0
        await eventually(lambda: stalled["/health"] > 6)
        assert await status_is("ready")
    await eventually(lambda: status_is("unhealthy"))
    stalled.clear()
    await eventually(lambda: status_is("ready"))


async def test_a_hung_tokenizer_holds_up_no_other_request(nursery, stalled):
    cluster = await start_cluster(nursery, "zmq", tokenize_timeout_secs=2)
    stalled["/tokenize"] = 0
    async with trio.open_nursery() as slow:
        slow.start_soon(cluster.client.chat, document("long", 30_000))
        await eventually(lambda: stalled["/tokenize"])
        ids = {"model": "sim", "prompt": [1, 2, 3], "max_tokens": 3, "stream": True}
        assert (await cluster.client.post("/v1/completions", ids)).status == 200
        assert (await cluster.client.get("/health")).status == 200
    assert [each.path for each in cluster.workers[0].engine.received] == ["/v1/completions", CHAT]
    again = await cluster.client.chat(document("long", 30_000))
    assert again.predicted_tokens == pytest.approx(again.cached_tokens, rel=0.1)


async def test_a_worker_is_removed_mid_stream_and_added_back(nursery):
    cluster = await start_cluster(nursery, "zmq", engine={"ranks": 2, "speed": 1})
    [worker] = cluster.workers
    body = cluster.client.chat_body(document("a"), max_tokens=200)
    async with (
        cluster.client.open("POST", CHAT, body) as first,
        cluster.client.open("POST", CHAT, body | {"cache_salt": "b"}) as second,
    ):
        assert {request.rank for request in worker.engine.received} == {0, 1}
        path = f"/workers/{cluster.registered(worker).id}"
        assert (await cluster.admin.request("DELETE", path)).json["in_flight"] == 2
        assert (await cluster.client.post(CHAT, body)).status == 503
        assert received(cluster) == [2]
        assert (await cluster.admin.post("/workers", {"url": worker.url})).status == 201
        for stream in (first, second):
            assert (await stream.read()).text == OUTPUT_TEXT * 200
    await cluster.settled()
    reply = await cluster.client.chat(document("a"))
    assert reply.predicted_tokens == reply.cached_tokens >= 4000


async def test_trace_context_reaches_every_attempt(nursery):
    cluster = await start_cluster(nursery, "none")
    [worker] = cluster.workers
    context = {
        "traceparent": "00-5e1f0c3a9b7d42e68a10c4f2d9e3b7a1-3c9d1e7f5a2b4c60-01",
        "tracestate": "one=1,two=2",
        "baggage": "team=search",
    }
    worker.engine.faults.append(Fault(status=503))
    await cluster.client.chat("Hello", context)
    assert [context.items() <= each.headers.items() for each in worker.engine.received] == [1, 1]
