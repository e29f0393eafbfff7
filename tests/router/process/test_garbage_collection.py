import gc
import weakref

import pytest
import trio

from router.process import garbage_collection


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def freezer():
    gc.callbacks.append(garbage_collection.Freezer())
    yield
    gc.callbacks.pop()
    gc.unfreeze()


@pytest.mark.parametrize(("long_secs", "frozen"), [(0, True), (3600, False)])
def test_the_survivors_of_a_long_collection_are_frozen(freezer, monkeypatch, long_secs, frozen):
    monkeypatch.setattr(garbage_collection, "_LONG_SECS", long_secs)
    survivor = Cycle()
    gc.collect()
    assert any(each is survivor for each in gc.get_objects()) != frozen


async def test_sweeps_go_on_to_the_old_objects(nursery, autojump_clock, monkeypatch):
    monkeypatch.setattr(garbage_collection, "_LONG_SECS", 0)
    cycle = Cycle()
    one = weakref.ref(cycle)
    gc.collect()
    del cycle
    nursery.start_soon(garbage_collection.sweep_young_objects)
    await trio.sleep(0.01)
    assert one() is None


async def test_young_objects_are_swept_though_their_number_does_not_grow(
    freezer, nursery, autojump_clock
):
    nursery.start_soon(garbage_collection.sweep_young_objects)
    await trio.sleep(0.1)
    gc.disable()
    try:
        one = weakref.ref(Cycle())
        await trio.sleep(60)
    finally:
        gc.enable()
    assert one() is None
