"""A real vLLM whose core is stopped by a signal, with the default waits: `make test-vllm`."""

import os
import signal

import pytest
import trio

from messages.config import Config, WorkerSpec
from tests.real.engines.servers import MODEL, TEXT_MODEL, core_of, vllm_and_bridge, vllm_over_grpc
from tests.support.cluster import Cluster, start_worker
from tests.support.waiting import eventually

pytestmark = [pytest.mark.opt_in("WARMROUTE_TEST_ENGINES"), pytest.mark.timeout(1200)]

SMALL_STEPS = ("--max-num-batched-tokens", 64)
SERVERS = {
    "http": lambda folder: vllm_and_bridge(folder, (*TEXT_MODEL, *SMALL_STEPS))[0],
    "grpc": lambda folder: vllm_over_grpc(folder, *SMALL_STEPS),
}
PACE = ("health_check_interval_secs", "load_monitor_interval")


@pytest.fixture(params=SERVERS)
def engine(request, tmp_path):
    with SERVERS[request.param](tmp_path) as server:
        yield server.url.replace("http", request.param), server._process.pid


async def test_a_long_prefill_is_kept_and_a_frozen_core_is_passed_over(nursery, engine):
    url, pid = engine
    spare = await start_worker(nursery, "none", model=MODEL)
    pace = {name: getattr(Config(), name) for name in PACE}
    workers = (WorkerSpec(url=url), spare.spec)
    cluster = Cluster(nursery, [spare], workers=workers, policy="round_robin", **pace)
    await cluster.start_router()
    client = cluster.client
    client.model, client.timeout = MODEL, 600

    async def real():
        return (await cluster.admin.get("/workers")).json["workers"][0]

    async def is_available():
        return (await real())["available"]

    async def is_served_there(text, **fields):
        """Of two requests in a row, it gets one."""
        return url in [(await client.chat(text, **fields)).worker for _ in range(2)]

    async def stays_available():
        while True:
            assert await is_available()
            await trio.sleep(0.5)

    await eventually(is_available, timeout=600)
    await eventually(lambda: is_served_there("Hi"), timeout=60)
    async with trio.open_nursery() as watching:
        watching.start_soon(stays_available)
        began = trio.current_time()
        assert await is_served_there("word " * 2500, stream=False)
        print(f"the prefill took {trio.current_time() - began:.0f} s")
        for _ in range(24):
            with trio.move_on_after(3):
                await client.chat("Go on", stream=False, max_tokens=2000, ignore_eos=True)
        watching.cancel_scope.cancel()

    os.kill(core := core_of(pid), signal.SIGSTOP)
    began = trio.current_time()
    with trio.fail_after(40):
        while await is_available():
            with trio.move_on_after(3):
                await client.chat("Hi")
        assert not await is_served_there("Hi")
    print(f"passed over after {trio.current_time() - began:.0f} s")
    findings = (await cluster.admin.get("/status")).json["findings"]
    assert "1 worker is frozen" in [each["title"] for each in findings]

    os.kill(core, signal.SIGCONT)
    began = trio.current_time()
    await eventually(is_available, timeout=30)
    print(f"back after {trio.current_time() - began:.0f} s")
    assert await is_served_there("Hi")
