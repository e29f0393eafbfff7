"""A plugin may leave reference cycles. The daemon frees them, even if it had frozen them."""

import gc
import weakref

import pytest
import trio

from router.process import garbage_collection
from tests.support.cluster import start_cluster
from tests.support.waiting import eventually


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def freezing(monkeypatch):
    """As in a large fleet, every full collection freezes its survivors."""
    monkeypatch.setattr(garbage_collection, "_LONG_SECS", 0)
    gc.callbacks.append(freezer := garbage_collection.Freezer())
    yield
    gc.callbacks.remove(freezer)
    gc.unfreeze()


async def test_a_cycle_made_under_load_is_collected(nursery, freezing, monkeypatch):
    peak = [100]
    monkeypatch.setattr(garbage_collection, "_THAW_EVERY_SECS", 0.01)
    monkeypatch.setattr(garbage_collection, "_peak_memory", lambda: peak[0])
    cluster = await start_cluster(nursery, "bridge", engine={"speed": 1})
    cluster.core.keep_up(garbage_collection.MEMORY_UPKEEP)
    body = cluster.client.chat_body("Go on for ever.", max_tokens=100_000)

    async with cluster.client.open("POST", "/v1/chat/completions", body) as stream:
        watcher = weakref.ref(cycle := Cycle())
        await eventually(lambda: not any(each is watcher() for each in gc.get_objects()))
        del cycle
        await trio.sleep(0.5)
        assert watcher(), "a router that does not grow is spared the pause"

        peak[0] = 125
        await eventually(lambda: watcher() is None)
        assert gc.get_freeze_count() > 0
        await stream.read(events=len(stream.events) + 5)
