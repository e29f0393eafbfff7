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


def test_many_survivors_are_frozen_and_their_cycles_freed_by_a_later_thaw(freezer, monkeypatch):
    cycles = [Cycle() for _ in range(30_000)]
    one = weakref.ref(cycles[0])
    gc.collect()
    del cycles
    gc.collect()
    assert one() is not None and len(gc.get_objects()) < 20_000
    monkeypatch.setattr(garbage_collection, "_COUNT_EVERY_SECS", 0)
    gc.collect()
    assert one() is None


def test_no_thaw_follows_until_the_frozen_have_doubled(freezer, monkeypatch):
    monkeypatch.setattr(garbage_collection, "_COUNT_EVERY_SECS", 0)
    cycles = [Cycle()]
    one = weakref.ref(cycles[0])
    gc.collect()
    gc.collect()
    lived = gc.get_freeze_count()
    del cycles
    for _ in range(lived // 30_000 + 2):  # frozen too, but then freed
        passing = [[] for _ in range(30_000)]
        gc.collect()
    assert one() is not None
    passing = [[] for _ in range(2 * lived)]
    gc.collect()
    gc.collect()
    assert passing and one() is None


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
