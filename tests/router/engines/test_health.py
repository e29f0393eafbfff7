"""What a probe learns of an engine's health, and of its restarts."""

import resource

import pytest
import trio

from actors.probe import Asleep, NotAsked, NotReady, ProbeFailed
from tests.router.engines.canned import MODEL, reply
from tests.router.engines.probing import probe_of, real, sglang, vllm
from tests.support.sim.engine import RiggedEngine, RiggedSettings


async def test_a_sleeping_vllm_is_seen_by_every_call(start):
    server, probe = await start(vllm())
    assert (await probe.discover()).context_tokens == 1024
    awake = server.routes["/metrics"]
    server.routes["/metrics"] = awake.replace(b'"awake"} 1.0', b'"awake"} 0.0')
    for call in (probe.check_health, probe.read_load, probe.check_health, probe.discover):
        with pytest.raises(Asleep):
            await call()
    server.routes["/metrics"] = awake
    await probe.read_load()
    server.paths.clear()
    await probe.check_health()
    assert (server.paths, probe.restarts) == (["/health"], 0)


async def test_a_dead_vllm_is_worse_than_unready(start):
    _, probe = await start({"/health": reply(status=503)}, framework="vllm")
    with pytest.raises(ProbeFailed) as failure:
        await probe.check_health()
    assert not isinstance(failure.value, NotReady)


async def test_a_stalled_sglang_must_generate_until_it_does(start):
    server, probe = await start(sglang() | {"/ready": reply(status=503)}, framework="sglang")
    with pytest.raises(NotReady):
        await probe.check_health(stalled=True)
    server.routes |= {"/ready": reply(), "/health": reply(status=503)}
    for stalled in (True, False):
        with pytest.raises(ProbeFailed, match="/health answered 503") as failure:
            await probe.check_health(stalled)
        assert not isinstance(failure.value, NotReady)
    server.routes["/health"] = reply()
    server.paths.clear()
    await probe.check_health()
    await probe.check_health()
    assert server.paths == ["/health", "/ready"]


@pytest.mark.parametrize(
    ("engine", "path", "old", "new", "call"),
    [
        ("vllm", "/metrics", b"seconds 1.79816", b"seconds 1.79817", "read_load"),
        ("vllm", "/metrics", b"seconds 1.79816", b"seconds 1.79817", "check_health"),
        ("llamacpp", "/metrics", b"total 3278", b"total 0012", "read_load"),
        ("llamacpp", "/props", b"<__media_4m", b"<__media_zz", "discover"),
    ],
)
async def test_a_restart_between_two_calls_counts_once(start, engine, path, old, new, call):
    server, probe = await start(vllm() if engine == "vllm" else real(engine, props="props"))
    await probe.discover()
    await getattr(probe, call)()
    assert probe.restarts == 0
    server.routes[path] = server.routes[path].replace(old, new)
    await getattr(probe, call)()
    assert probe.restarts == 1
    await probe.discover()
    await probe.read_load()
    assert probe.restarts == 1


@pytest.mark.parametrize(
    ("engine", "path", "old", "new"),
    [
        ("vllm", "/metrics", b"seconds 1.79816", b"seconds 1.79817"),
        ("llamacpp", "/props", b"<__media_4m", b"<__media_zz"),
    ],
)
async def test_another_router_sees_whether_it_is_the_same_process(start, engine, path, old, new):
    server, probe = await start(vllm() if engine == "vllm" else real(engine, props="props"))
    process = (await probe.discover()).process
    assert process and (await probe_of(server.url).discover()).process == process
    server.routes[path] = server.routes[path].replace(old, new)
    assert (await probe_of(server.url).discover()).process not in (None, process)


async def test_an_engine_that_ends_and_returns_counts_once():
    engine = RiggedEngine(RiggedSettings(events=False))
    async with trio.open_nursery() as nursery:
        await nursery.start(engine.serve)
        probe = probe_of(engine.url)
        await probe.discover()
        nursery.cancel_scope.cancel()
    for _ in range(2):
        with pytest.raises(ProbeFailed):
            await probe.check_health()
    async with trio.open_nursery() as nursery:
        await nursery.start(engine.serve)
        await probe.discover()
        engine.asleep = True
        with pytest.raises(Asleep):
            await probe.read_load()
        nursery.cancel_scope.cancel()
    assert probe.restarts == 1


async def test_the_routers_own_shortage_is_not_the_workers(start):
    _, probe = await start(vllm(), models=(MODEL,))
    await probe.discover()

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        for call in (probe.discover, probe.check_health, probe.read_load):
            with pytest.raises(NotAsked):
                await call()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert probe.restarts == 0
