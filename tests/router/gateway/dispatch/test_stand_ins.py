"""A request leaves a failing worker only if another worker can take it."""

import pytest
import trio

from messages.fleet import WorkerFacts
from tests.router.gateway.rig import CHAT, Worker, running
from tests.router.gateway.scripts import TWO, auth
from tests.support.waiting import eventually


def worker(framework, script=None, labels=(), **facts):
    facts = WorkerFacts(models=("m",), framework=framework, **facts)
    return Worker(script, facts=facts, labels=dict(labels))


@pytest.mark.parametrize(
    ("other", "path", "headers", "fields", "moves"),
    [
        ({"framework": "vllm"}, CHAT, {}, {}, True),
        ({"framework": "sglang"}, "/generate", {}, {}, True),
        ({"framework": "vllm"}, "/generate", {}, {}, False),
        ({"framework": "sglang", "version": "0.5.23"}, "/v1/messages", {}, {}, False),
        ({"framework": "sglang"}, CHAT, {}, {"model": "tuned"}, False),
        ({"framework": "sglang", "adapters": {"tuned": "m"}}, CHAT, {}, {"model": "tuned"}, True),
        ({"framework": "sglang"}, CHAT, {"x-warmroute-require-labels": "zone=a"}, {}, False),
        ({"framework": "sglang"}, CHAT, {"x-warmroute-pin-worker": "1"}, {}, False),
        ({"framework": "sglang", "role": "encode"}, CHAT, {}, {}, False),
    ],
)
async def test_what_no_other_worker_can_take_keeps_waiting(other, path, headers, fields, moves):
    recovered = trio.Event()

    async def slow(exchange):
        await recovered.wait()
        await exchange.respond(200, {}, b"{}")

    first, second = worker("sglang", slow, {"zone": "a"}, adapters={"tuned": "m"}), worker(**other)
    async with running(first, second, client_keys=TWO, allow_pin_headers=True) as rig:

        async def fail_for_a_while():
            await eventually(lambda: first.requests)
            rig.gateway.transports.abandon(first.url, "silent")
            await trio.sleep(0.05)
            recovered.set()

        rig.nursery.start_soon(fail_for_a_while)
        while not first.requests:
            reply = await rig.post(path, auth("a") | headers, **fields)
    assert reply.status == 200 and len(first.requests) == 1
    assert reply.headers["x-warmroute-worker"] == (second if moves else first).url


async def test_a_pin_on_the_decode_worker_lets_a_request_leave_its_prefill_worker():
    async def first_hangs(exchange):
        if sum(len(each.requests) for each in prefills) == 1:
            await trio.sleep_forever()
        await exchange.respond(200, {}, b'{"kv_transfer_params":{"remote_engine_id":"e"}}')

    prefills = [worker("vllm", first_hangs, role="prefill") for _ in range(2)]
    async with running(worker("vllm", role="decode"), *prefills, allow_pin_headers=True) as rig:

        async def fail():
            [silent] = await eventually(lambda: [each for each in prefills if each.requests])
            rig.gateway.transports.abandon(silent.url, "silent")

        rig.nursery.start_soon(fail)
        with trio.fail_after(10):
            assert (await rig.post(CHAT, {"x-warmroute-pin-worker": "1"})).status == 200
    assert [len(each.requests) for each in prefills] == [1, 1]
