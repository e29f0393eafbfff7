"""An engine's core stops, and its probes pass. The router's waits are shortened here."""

import pytest
import trio

from actors.load_tracker import progress
from router.engines import pulse
from tests.support.client import document
from tests.support.cluster import start_cluster
from tests.support.waiting import eventually

every_engine = pytest.mark.parametrize(
    ("framework", "grpc"), [("vllm", False), ("vllm", True), ("sglang", False), ("sglang", True)]
)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(progress, "_STALLED_SECS", 0.5)
    monkeypatch.setattr(pulse, "TRIAL_SECS", 1)


async def causes(cluster):
    return [each["cause"] for each in (await cluster.admin.get("/status")).json["findings"]]


@every_engine
async def test_a_chat_moves_on_the_operator_is_told_and_the_worker_returns(
    nursery, framework, grpc
):
    engine = {"framework": framework, "grpc": grpc}
    cluster = await start_cluster(nursery, "zmq", "zmq", engine=engine)
    client, chat = cluster.client, document("a")
    warm = cluster.served(await client.chat(chat, max_tokens=1000))
    warm.engine.frozen, reply = True, None
    with trio.fail_after(30):
        while not reply:
            with trio.move_on_after(0.3):
                reply = await client.chat(chat)
    assert cluster.served(reply) is not warm

    async def is_told():
        return "frozen" in await causes(cluster)

    async def is_over():
        return "frozen" not in await causes(cluster)

    await eventually(is_told)
    warm.engine.frozen = False
    await eventually(is_over)
    await cluster.settled()


@every_engine
async def test_clients_that_hang_up_eject_no_working_engine(nursery, framework, grpc):
    engine = {"framework": framework, "grpc": grpc, "speed": 1}
    cluster = await start_cluster(nursery, "none", engine=engine, load_monitor_interval=60)
    for _ in range(20):
        with trio.move_on_after(0.1):
            await cluster.client.chat("Hi", stream=False, max_tokens=50_000)
        assert "frozen" not in await causes(cluster)
