"""The simulated engine beside recordings of real vLLM on hybrid models."""

import math

import pytest

from actors.blockkeys import pack_tokens
from router.sim.scheduler import Job, Scheduler
from router.sim.settings import EngineSettings
from tests.support.hybrid import recorded


def hits(name, **settings):
    """For each request, the simulated and the real cached tokens."""
    scheduler, found = Scheduler(EngineSettings(**settings)), []
    for tokens, cached, _ in recorded(name):
        scheduler.submit(job := Job(pack_tokens(tokens), 1), 1000.0 * len(found))
        scheduler.advance(1000.0 * len(found) + 999)
        assert scheduler.wake_at == math.inf and len(scheduler.cache) <= scheduler.cache.capacity
        found.append((job.cached_tokens, cached))
    return found


# Real vLLM had 330 blocks, for three sparse groups and for windows in mid-prompt too.
@pytest.mark.parametrize(("name", "blocks"), [("window", 10_000), ("window-evict", 220)])
def test_sliding_windows_give_the_same_hits(name, blocks):
    shape = {"window_tokens": 128, "block_size": 32, "kv_capacity_tokens": blocks * 32}
    simulated, real = zip(*hits(name, layers="sliding_window", **shape), strict=True)
    assert simulated == real


def test_mamba_gives_the_same_hits_wherever_vllm_kept_the_end_of_a_prompt():
    found = dict(enumerate(hits("linear", layers="mamba", block_size=640)))
    # The events of the requests before these two show no state at their ends.
    assert (found.pop(2), found.pop(3)) == ((5120, 4480), (6400, 5120))
    assert all(simulated == real for simulated, real in found.values())
