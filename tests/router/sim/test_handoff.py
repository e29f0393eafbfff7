"""The simulated engine refuses what would fail on a real one."""

import trio

from router.sim.scheduler import Job, Scheduler
from router.sim.settings import EngineSettings
from tests.support.client import Client
from tests.support.cluster import start_worker

PATH = "/v1/completions"
KV = "kv_transfer_params"
OFFER = {"do_remote_decode": True, "do_remote_prefill": False}


async def start_pair(nursery, **engine):
    workers = [await start_worker(nursery, "none", role=r, **engine) for r in ("prefill", "decode")]
    port = workers[0].engine.settings.bootstrap_port
    return *(Client(nursery, worker.url) for worker in workers), port


def test_a_received_prompt_costs_one_step():
    def first_token_at(received):
        scheduler = Scheduler(EngineSettings())
        scheduler.submit(job := Job(bytes(4 * 50_000), 1, received=received), 0.0)
        while not job.generated:
            scheduler.advance(now := scheduler.wake_at)
        return now

    assert first_token_at(received=True) < 0.01 < 2 < first_token_at(received=False)


async def test_an_sglang_room_needs_both_legs_and_serves_once(nursery):
    prefill, decode, port = await start_pair(nursery, framework="sglang", ranks=2)
    room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": 7}
    body = {"prompt": "a", "routed_dp_rank": 1, **room}
    assert (await decode.post(PATH, {"prompt": "a"})).status == 400
    assert (await decode.post(PATH, body | {"n": 2})).status == 400
    assert (await prefill.post(PATH, body | {"routed_dp_rank": 0})).status == 500
    statuses = []

    async def send(client):
        statuses.append((await client.post(PATH, body)).status)

    async with trio.open_nursery() as legs:
        legs.start_soon(send, prefill)
        await trio.sleep(0.05)
        assert not statuses
        legs.start_soon(send, decode)
    await send(prefill)
    await send(decode)
    assert statuses == [200, 200, 400, 500]


async def test_a_nixl_lease_serves_one_consumer_of_the_same_prompt(nursery):
    prefill, decode, _ = await start_pair(nursery)
    body = {"prompt": "a", "max_tokens": 1, KV: OFFER}
    for refused in ({"min_tokens": 2}, {"stream_options": {"include_usage": True}}):
        assert (await prefill.post(PATH, body | refused)).status == 400
    first, second = [(await prefill.post(PATH, body)).json[KV] for _ in range(2)]
    for prompt, handoff, status in [
        ("a", {"do_remote_prefill": True}, 400),
        ("a", first, 200),
        ("a", first, 500),
        ("b", second, 500),
    ]:
        assert (await decode.post(PATH, {"prompt": prompt, KV: handoff})).status == status


async def test_mooncake_needs_the_transfer_id_and_the_engine_id(nursery):
    prefill, decode, port = await start_pair(nursery, kv_connector="mooncake")
    assert (await prefill.post(PATH, {"prompt": "a", KV: OFFER})).status == 400
    reply = await prefill.post(PATH, {"prompt": "a", KV: OFFER | {"transfer_id": "x"}})
    assert reply.json[KV] is None
    address = f"http://127.0.0.1:{port}"
    engine_id = (await Client(nursery, address).get("/query")).json["0"]["engine_id"]
    handoff = {"do_remote_prefill": True, "transfer_id": "x", "remote_bootstrap_addr": address}
    for named, status in [("another", 500), (engine_id, 200)]:
        body = {"prompt": "a", KV: handoff | {"remote_engine_id": named}}
        assert (await decode.post(PATH, body)).status == status
