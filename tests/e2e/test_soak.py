"""A short `make soak`: long enough to kill an engine, a bridge and each kind of actor."""

from tests.bench.soak import soak


async def test_a_short_soak(tmp_path):
    # So short a run is still filling its caches and tables.
    run = await soak(1500, tmp_path, max_secs=170, memory_growth=0.15)
    assert run.problems == []
    assert min(run.outcomes[kind] for kind in ("streamed", "not streamed", "hung up")) > 50
    assert run.outcomes["refused, as they must be"] > 10
    actors = {"registry", "selector", "indexer", "load_tracker", "subscriber", "gateway_process"}
    assert run.kills.keys() >= {"engine", "bridge", *actors}
