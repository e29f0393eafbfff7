import gc
import weakref

import pytest

from router import collector


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def freezer():
    gc.callbacks.append(collector.Freezer())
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
    monkeypatch.setattr(collector, "_THAW_EVERY_SECS", 0)
    gc.collect()
    assert one() is None
