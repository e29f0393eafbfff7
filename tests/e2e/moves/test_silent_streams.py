"""Streams whose engine stops sending: keep-alives, and a move that waits for no failure."""

from contextlib import AsyncExitStack

import pytest
import trio

from router.gateway.relay import keep_alive
from tests.support.cluster import start_cluster
from tests.support.sim.engine import Fault
from tests.support.streams import CHAT, MESSAGES, body_for, heard
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def quick_keep_alives(monkeypatch):
    monkeypatch.setattr(keep_alive, "EVERY_SECS", 0.1)


@pytest.fixture
async def streams():
    async with AsyncExitStack() as stack:
        yield stack


async def stalled(streams, cluster, path, *later_faults, **fields):
    """Gives a stream that has stopped after three tokens, and what lets its engine go on."""
    go_on, faults = trio.Event(), cluster.workers[0].engine.faults
    for worker in cluster.workers:
        worker.engine.faults = faults
    faults += [Fault(stall=(3, go_on)), *later_faults]
    opening = cluster.client.open("POST", path, body_for(path, 20) | fields)
    reply = await streams.enter_async_context(opening)
    return await reply.read(events=2), go_on


async def read_until(reply, text):
    while reply.body.count(text) < 2:
        await reply._upstream.fill(1)
        reply.body += reply._upstream.take()


@pytest.mark.parametrize(("path", "sign"), [(CHAT, b": keep-alive"), (MESSAGES, b"event: ping")])
async def test_a_begun_stream_gets_keep_alives_in_a_silence(nursery, streams, path, sign):
    reply, go_on = await stalled(streams, await start_cluster(nursery, "none"), path)
    await read_until(reply, sign)
    go_on.set()
    assert heard(path, (await reply.read()).events).text == " sim" * 20


async def test_a_silence_that_lasts_moves_it_and_keep_alives_fill_the_gap(nursery, streams):
    cluster, begin = (
        await start_cluster(nursery, "none", "none", idle_timeout_secs=0.5),
        trio.Event(),
    )
    reply, _ = await stalled(streams, cluster, CHAT, Fault(hold=begin))
    await eventually(lambda: all(worker.engine.received for worker in cluster.workers))
    reply.body += reply._upstream.take()
    before, reply.body = reply.body, b""
    await read_until(reply, b": keep-alive")
    begin.set()
    await reply.read()
    reply.body = before + reply.body
    assert heard(CHAT, reply.events).text == " sim" * 20
    await cluster.settled()


async def test_a_worker_that_turns_unhealthy_loses_its_streams_at_once(nursery, streams):
    cluster = await start_cluster(nursery, "none", "none")
    reply, _ = await stalled(streams, cluster, CHAT)
    cluster.served(reply).engine.healthy = False
    assert heard(CHAT, (await reply.read()).events).text == " sim" * 20
    await eventually(lambda: cluster.served(reply).engine.in_flight == 0)


@pytest.mark.parametrize("obstacle", [{"tool_choice": "required"}, Fault(status=400)])
async def test_a_stream_that_cannot_move_stays_where_it_is(nursery, streams, obstacle):
    cluster = await start_cluster(nursery, "none", "none")
    faults, fields = ([obstacle], {}) if isinstance(obstacle, Fault) else ([], obstacle)
    reply, go_on = await stalled(streams, cluster, CHAT, *faults, **fields)
    [request] = cluster.daemon.gateway._open
    cluster.daemon.gateway.transports.move(reply.worker, "drain")
    await eventually(lambda: request.moves)
    go_on.set()
    assert heard(CHAT, (await reply.read()).events).text == " sim" * 20
    assert [move.obstacle for move in request.moves] == ["refused" if faults else "grammar"]
    await cluster.settled()
