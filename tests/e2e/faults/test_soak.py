"""A short `make soak`: long enough for each kind of kill, upgrade and stop."""

import pytest

from tests.bench.soak.handovers import WAYS, hand_over
from tests.bench.soak.kills import soak
from tests.support.store import needs_redis


async def test_a_short_soak(tmp_path):
    # So short a run is still filling its caches and tables.
    run = await soak(1500, tmp_path, max_secs=170, memory_growth=0.15)
    assert run.problems == []
    assert min(run.outcomes[kind] for kind in ("streamed", "not streamed", "hung up")) > 50
    assert run.outcomes["refused, as they must be"] > 10
    actors = {"registry", "selector", "indexer", "load_tracker", "subscriber", "gateway_process"}
    assert run.kills.keys() >= {"engine", "bridge", *actors}


@pytest.mark.parametrize("gateway_processes", [1, 2])
@pytest.mark.parametrize(
    "way", [pytest.param(way, marks=needs_redis if "reuse-port" in way else ()) for way in WAYS]
)
async def test_upgrades_and_stops_under_load_cut_nothing(tmp_path, way, gateway_processes):
    run = await hand_over(way, gateway_processes, 2, tmp_path)
    assert run.problems == []
    assert run.outcomes["streams"] >= run.figures["streams open at a signal"] >= 2
