"""The daemon and a simulated fleet, in this process, on real sockets.

cluster = await start_cluster(nursery, "bridge", "zmq", "none", policy="cache_aware")
reply = await cluster.client.chat(document("a"))
await cluster.settled()
"""

from collections import defaultdict
from functools import partial

from msgspec.structs import replace

from actors.runtime.replies import NoAnswer, ask
from messages.cache import DumpIndex
from messages.config import Config
from messages.load import InspectSelector
from messages.supervision import InspectSupervisor
from router.daemon import serve
from router.sim.sparse_group import _GROUP_MASK
from tests.support.client import Client
from tests.support.sim.engine import RiggedSettings
from tests.support.sim.fleet import RiggedWorker, StoppableTask
from tests.support.waiting import eventually

ENGINE = RiggedSettings(block_size=16, kv_capacity_tokens=131072, speed=10)

# Quick to notice a change, and patient with a busy machine.
CONFIG = Config(
    port=0,
    admin_port=0,
    health_check_interval_secs=0.2,
    load_monitor_interval=0.2,
    tokenize_timeout_secs=10,
)


async def start_worker(nursery, feed="bridge", **engine):
    worker = RiggedWorker(nursery, replace(ENGINE, **engine), feed)
    await worker.start()
    return worker


async def start_cluster(nursery, *feeds, engine=None, **config):
    """One worker for each feed. `engine` overrides ENGINE's fields, and the rest CONFIG's."""
    workers = [await start_worker(nursery, feed, **(engine or {})) for feed in feeds]
    cluster = Cluster(nursery, workers, **config)
    await cluster.start_router()
    await cluster.settled()
    return cluster


def full_attention_blocks(scheduler):
    sparse = scheduler._sparse._held if scheduler._sparse else ()
    return set(scheduler.cache) - {key ^ _GROUP_MASK for key in sparse}


class Cluster:
    def __init__(self, nursery, sim_workers, **config):
        self.workers = sim_workers
        specs = tuple(worker.spec for worker in sim_workers)
        self.config = replace(CONFIG, **{"workers": specs, **config})
        self._nursery = nursery
        self.router = StoppableTask(
            nursery, lambda task_status: serve(self.config, task_status=task_status)
        )

    async def start_router(self):
        self.daemon = await self.router.start()
        self.core = self.daemon.core
        self.client = Client(self._nursery, self.daemon.url)
        made = self.daemon.lifecycle.admin_token.made
        headers = {"authorization": f"Bearer {made}"} if made else {}
        self.admin = Client(self._nursery, self.daemon.admin_url, headers=headers)

    async def restart_router(self):
        await self.router.stop()
        await self.start_router()

    def served(self, reply):
        """The simulated worker that a reply names."""
        return next(worker for worker in self.workers if worker.url == reply.worker)

    def registered(self, worker):
        """The registry's record of a simulated worker."""
        known = [each for each in self.core.fleet.value.workers.values() if each.url == worker.url]
        assert known, f"{worker.url} is not registered"
        return known[0]

    async def actors(self):
        status = await ask(self.core.supervisor, InspectSupervisor)
        return {actor.name: actor for actor in status.actors}

    async def selector_status(self):
        return await ask(self.core.selector, partial(InspectSelector, workers=True))

    async def feed_lost(self, worker):
        """Wait until the router has noticed."""

        async def is_lost():
            state = (await self.selector_status()).workers[self.registered(worker).id]
            return state.load.feed.state != "live"

        await eventually(is_lost)

    async def settled(self, workers=None):
        """Wait until the workers are available, nothing runs, and the index equals their caches."""
        await eventually(partial(self._is_settled, self.workers if workers is None else workers))

    async def _is_settled(self, workers):
        try:
            status = await self.selector_status()
            indexed = await self._indexed()
        except NoAnswer:
            return False
        assert (status.in_flight, status.queued) == (0, 0), status
        for worker in workers:
            record = self.registered(worker)
            state = status.workers.get(record.id)
            assert state and state.available, state
            assert (state.in_flight, state.active_tokens, worker.engine.in_flight) == (0, 0, 0), (
                state
            )
            if worker.feed != "none" and self.core.reads_cache(worker.engine.settings.model):
                assert state.load.feed and state.load.feed.state == "live", state
                for number, rank in enumerate(worker.engine.ranks):
                    different = indexed[record.id, number] ^ full_attention_blocks(rank.scheduler)
                    assert not different, f"{len(different)} blocks differ on {record.url}"
        return True

    async def _indexed(self):
        indexed = defaultdict(set)
        for pools in self.core.fleet.value.models.values():
            if pools.indexer:
                for held in await ask(pools.indexer.queries, partial(DumpIndex, max_blocks=10**7)):
                    if held.tier == "device":
                        indexed[held.worker_id, held.rank].update(held.keys)
        return indexed
