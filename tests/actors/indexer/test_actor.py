from contextlib import asynccontextmanager

import pytest
import trio
from structlog.testing import capture_logs
from trio.testing import wait_all_tasks_blocked

from actors.indexer import run_indexer
from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import ask
from actors.runtime.snapshots import Published
from messages.cache import CacheEvents, DumpIndex, InspectIndex, Resynchronise, Stored
from messages.config import Config
from messages.fleet import Fleet
from messages.routing import Leg, Request, Route, Routed
from tests.actors.indexer.builders import columns, fleet_of, keys_of, prompt_of, routed, worker

KEYS = keys_of(range(6))


class Rig:
    def __init__(self, workers, **settings):
        self.queries, self.events, self.selector = Mailbox(64), Mailbox(64), Mailbox(64)
        self.fleet = Published(fleet_of(workers))
        self.config = Published(Config(**settings))

    async def run(self):
        await run_indexer("m", self.queries, self.events, self.fleet, self.config, self.selector)

    @asynccontextmanager
    async def running(self):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.run)
            await wait_all_tasks_blocked()
            yield self
            nursery.cancel_scope.cancel()

    async def store(self, worker_id, keys, incarnation=0, rank=0):
        await self.events.send(CacheEvents(worker_id, incarnation, [Stored(rank, "device", keys)]))
        await wait_all_tasks_blocked()

    async def overlaps(self, keys):
        request = Request(id="r", model="m", prompt=prompt_of(keys))
        self.queries.offer(Route(1, request, Leg(), trio.open_memory_channel(1)[0]))
        return (await self.selector.receive()).overlaps

    async def held(self, keys, column="device"):
        return columns(await self.overlaps(keys))[column]

    async def status(self):
        return await ask(self.queries, InspectIndex)


async def test_a_route_reaches_the_selector_with_a_column_entry_for_each_target():
    async with Rig([worker(1, ranks=2), worker(2)]).running() as rig:
        await rig.store(1, KEYS[:4], rank=1)
        rig.queries.offer(routed(2, KEYS[:2]))
        overlaps = await rig.overlaps(KEYS)
        assert overlaps.targets is rig.fleet.value.models["m"].targets
        assert overlaps.device.tolist() == [0, 4, 0]
        assert overlaps.approximate.tolist() == [0, 0, 2]


async def test_messages_about_strangers_are_ignored():
    async with Rig([worker(1, incarnation=3)]).running() as rig:
        await rig.store(9, KEYS, incarnation=3)
        await rig.store(1, KEYS, incarnation=2)
        await rig.store(1, KEYS, incarnation=3, rank=1)
        rig.queries.offer(routed(1, KEYS))
        status = await rig.status()
        assert (status.applied_blocks, status.estimated_bytes) == (0, 0)


async def test_a_new_incarnation_holds_nothing_at_once():
    async with Rig([worker(1), worker(2)]).running() as rig:
        await rig.store(1, KEYS)
        await rig.store(2, KEYS[:2])
        rig.fleet.publish(fleet_of([worker(2), worker(1, incarnation=1)]))
        assert await rig.held(KEYS) == [2, 0]


async def test_an_idle_indexer_purges_a_worker_that_left(autojump_clock):
    async with Rig([worker(1), worker(2)]).running() as rig:
        await rig.store(1, keys_of(range(20_000)))
        rig.fleet.publish(fleet_of([worker(2)]))
        await trio.sleep(2)
        assert (await rig.status()).estimated_bytes == 0


async def test_entries_outlast_a_moment_without_the_model():
    async with Rig([worker(1)]).running() as rig:
        await rig.store(1, KEYS)
        rig.fleet.publish(Fleet())
        assert await rig.overlaps(KEYS) is None
        rig.fleet.publish(fleet_of([worker(1)]))
        assert await rig.held(KEYS) == [6]


async def test_queries_are_answered_in_the_middle_of_a_long_batch():
    keys = keys_of(range(50_000))
    async with Rig([worker(1)]).running() as rig:
        await rig.events.send(CacheEvents(1, 0, [Stored(0, "device", keys)]))
        await trio.lowlevel.checkpoint()
        assert 0 < (await rig.held(keys))[0] < 25_000
        await wait_all_tasks_blocked()
        assert await rig.held(keys) == [50_000]


async def test_an_idle_indexer_sets_no_timer(autojump_clock):
    async with Rig([worker(1, capacity=100)]).running() as rig:
        await rig.store(1, KEYS)
        rig.queries.offer(routed(1, KEYS))
        await wait_all_tasks_blocked()
        assert trio.lowlevel.current_statistics().seconds_to_next_deadline == float("inf")


async def test_models_share_the_budget_and_shedding_is_logged_sparingly(autojump_clock):
    async with Rig([worker(1)], index_memory_mb=2).running() as rig:
        rig.fleet.publish(fleet_of([worker(1)], models=("m", "other")))
        with capture_logs() as logs:
            for root in range(10):
                await rig.store(1, keys_of(range(4000), root))
        status = await rig.status()
        assert status.estimated_bytes <= status.budget_bytes == 2**20
        assert status.shed_blocks == 40_000 - status.exact_blocks
        assert [(entry["log_level"], entry["model"]) for entry in logs] == [("warning", "m")]


async def test_what_the_selector_sheds_is_counted_and_logged_too():
    async with Rig([worker(1)]).running() as rig:
        with capture_logs() as logs:
            rig.queries.offer(Routed([], shed_blocks=7))
            await wait_all_tasks_blocked()
        assert (await rig.status()).shed_blocks == 7
        assert [(entry["log_level"], entry["shed_blocks"]) for entry in logs] == [("warning", 7)]


async def test_a_dump_lists_holdings_up_to_its_limit():
    async with Rig([worker(1), worker(2)]).running() as rig:
        await rig.store(1, KEYS)
        rig.queries.offer(routed(2, KEYS[:2]))
        whole = await ask(rig.queries, lambda reply: DumpIndex(reply, 100))
        assert [(held.worker_id, held.tier, set(held.keys)) for held in whole] == [
            (1, "device", set(KEYS)),
            (2, "approximate", set(KEYS[:2])),
        ]
        part = await ask(rig.queries, lambda reply: DumpIndex(reply, 4))
        assert sum(len(held.keys) for held in part) == 4


async def test_only_a_restart_that_lost_events_asks_for_snapshots():
    subscriber = Mailbox(8)
    rig = Rig([worker(1, ranks=2, subscriber=subscriber), worker(2)])
    await rig.store(1, KEYS)
    async with rig.running():
        assert await rig.held(KEYS) == [6, 0, 0]
    assert subscriber.depth == 0
    async with rig.running():
        assert list(subscriber.pending()) == [Resynchronise()]


async def test_an_unknown_message_crashes_the_actor():
    rig = Rig([worker(1)])
    rig.queries.offer("nonsense")
    with pytest.RaisesGroup(pytest.RaisesExc(AssertionError, match="nonsense")):
        await rig.run()
