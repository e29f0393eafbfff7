"""What a pair's legs are sent, who is blamed, and what is freed, with scripted workers."""

import gc
import json
import weakref

import pytest
import trio

from messages.routing import Finished, FirstToken, Route
from router.gateway.accept import decode as decoding
from router.gateway.plan.legs import MAX_BATCH
from router.gateway.plan.plan import Plan
from tests.router.gateway.rig import (
    CHAT,
    DONE,
    TOKEN,
    Worker,
    error_code,
    hangs,
    replies,
    running,
    streams,
)
from tests.router.gateway.scripts import bodies, pair
from tests.router.http.sockets import read_until, until

PREFILL, DECODE = 1, 2  # their ids


def outcomes(rig):
    return {
        rig.worker_of.get(finished.attempt): finished.outcome for finished in rig.told(Finished)
    }


@pytest.mark.parametrize("status", [400, 500])
@pytest.mark.parametrize("culprit", [PREFILL, DECODE])
async def test_one_legs_failure_cancels_the_other_and_blames_only_itself(culprit, status):
    workers = pair("sglang", hangs, hangs)
    failing, waiting = workers if culprit == PREFILL else reversed(workers)

    async def fails(exchange):
        await until(lambda: waiting.running)
        await replies(status, b"why")(exchange)

    failing.script = fails
    async with running(*workers, retry_max_retries=1) as rig:
        response = await rig.post(stream=True)
        assert (response.status, response.body) == (status, b"why")
        assert response.headers["x-warmroute-worker"] == failing.url
        await until(lambda: not waiting.running)
        await rig.until_idle()
        assert outcomes(rig) == {culprit: "declined", PREFILL + DECODE - culprit: "cancelled"}
        assert rig.blamed == ([(culprit, False)] if status == 500 else [])


async def test_two_silent_legs_time_out_on_the_prefill_worker():
    async with running(*pair("sglang", hangs, hangs), first_byte_timeout_secs=0.1) as rig:
        assert error_code(await rig.post(stream=True)) == (504, "worker_timeout")
        await rig.until_idle()


async def test_a_prefill_worker_that_lingers_does_not_cost_the_answer():
    async with running(*pair("sglang", hangs, streams(TOKEN, DONE))) as rig:
        assert (await rig.post(stream=True)).body == TOKEN + DONE
        assert outcomes(rig) == {PREFILL: "cancelled", DECODE: "ok"}


@pytest.mark.parametrize("framework", ["sglang", "vllm"])
async def test_a_client_that_leaves_frees_both_legs(framework):
    prefill, decode = pair(framework, hangs, hangs)
    async with running(prefill, decode) as rig:
        async with await rig.open():
            await until(lambda: prefill.running)
        await until(lambda: prefill.running == decode.running == 0)
        await rig.until_idle()
        assert outcomes(rig) == {PREFILL: "cancelled", DECODE: "cancelled"}


async def test_each_sglang_attempt_has_its_own_room_and_id():
    async def refuses(exchange):
        await until(lambda: len(prefill.requests) == len(decode.requests))
        await replies(503)(exchange)

    prefill, decode = pair("sglang", decode=refuses)
    async with running(prefill, decode, retry_max_retries=3, allow_kv_transfer_fields=True) as rig:
        await rig.post(rid="r", bootstrap_room=5, bootstrap_host="mine")
    assert bodies(prefill) == bodies(decode)
    assert [body["rid"] for body in bodies(decode)] == ["r", "r-retry1", "r-retry2"]
    assert len({5, *(body["bootstrap_room"] for body in bodies(decode))}) == 4
    assert {(b["bootstrap_host"], b["bootstrap_port"]) for b in bodies(decode)} == {
        ("127.0.0.1", 8998)
    }


@pytest.mark.parametrize("handoff", [{"remote_block_ids": [[1]], "new": 1.5}, None])
async def test_vllms_handoff_is_copied_whole_into_the_clients_body(handoff):
    reply = json.dumps({"kv_transfer_params": handoff}).encode()
    prefill, decode = pair("vllm", replies(body=reply), sampling_defaults={"top_k": 3})
    kept = {"model": "m", "x": [1.0, "\ud800"]}
    own = {**kept, "stream": False, "stream_options": {}, "min_tokens": 2, "max_tokens": 9}
    async with running(prefill, decode, allow_kv_transfer_fields=True) as rig:
        await rig.post(**own, kv_transfer_params={"remote_host": "mine"})
        assert [rig.worker_of.get(token.attempt) for token in rig.told(FirstToken)] == [PREFILL]
        decoding, prefilling = rig.told(Route)
    assert decoding.request.prompt is prefilling.request.prompt
    assert (decoding.leg.prefills, prefilling.leg.admitted) == (False, True)
    offer = {"do_remote_decode": True, "do_remote_prefill": False}
    assert bodies(prefill) == [
        {**kept, "stream": False, "max_tokens": 1, "kv_transfer_params": offer}
    ]
    assert bodies(decode) == [
        {**own, "top_k": 3, **({"kv_transfer_params": handoff} if handoff else {})}
    ]


@pytest.mark.parametrize("stream", [False, True])
async def test_the_prompts_logprobs_come_from_the_prefill_worker(stream):
    def script(*logprobs):
        results = [
            {"index": index, "meta_info": {"input_token_logprobs": each}}
            for index, each in enumerate(logprobs)
        ]
        if not stream:
            return replies(body=json.dumps(results).encode())
        return streams(*(b"data: %b\n\n" % json.dumps(r).encode() for r in results[::-1]), DONE)

    workers = pair("sglang", script([[None, 1]], [[-2.5, 2]]), script([], [[-3.5, 3]]))
    async with running(*workers) as rig:
        body = (
            await rig.post("/generate", text=["a", "b"], return_logprob=True, stream=stream)
        ).body
    if stream:
        results = [json.loads(line[6:]) for line in body.splitlines() if b"{" in line][::-1]
    else:
        results = json.loads(body)
    assert [result["meta_info"]["input_token_logprobs"] for result in results] == [
        [[None, 1]],
        [[-2.5, 2], [-3.5, 3]],
    ]


@pytest.mark.parametrize("framework", [None, "sglang", "vllm"])
async def test_the_parsed_body_and_the_plan_are_freed_as_early_as_can_be(monkeypatch, framework):
    class Parsed(dict):
        pass

    parsed, alive, decode = [], [], decoding.decoded_body

    def watched(endpoint, raw, fields):
        parsed.append(weakref.ref(fields := Parsed(fields)))
        return decode(endpoint, raw, fields)

    def census():
        return parsed[0]() is not None, sum(type(each) is Plan for each in gc.get_objects())

    async def script(exchange):
        alive.append(census())
        await (replies(503) if len(alive) == 1 else streams(TOKEN, trio.Event()))(exchange)

    workers = pair(framework, decode=script) if framework else (Worker(script), Worker(script))
    monkeypatch.setattr(decoding, "decoded_body", watched)
    gc.collect()
    gc.disable()  # a cycle must not be what frees them
    try:
        async with running(*workers, move_memory_mb=0) as rig:
            async with await rig.open(stream=True, prompt="a" * 2_000_000) as client:
                await read_until(client, TOKEN)
                assert [*alive, census()] == [(False, 1), (False, 1), (False, 0)]
                assert rig.metric("request_bytes_held") == 0
            assert rig.metric("request_bytes_released_early_total") == 2_000_044
            pairs = rig.metric("disaggregation_attempts_total", way="pair")
            assert pairs == (2 if framework else None)
    finally:
        gc.enable()


async def test_a_pin_names_the_worker_that_answers():
    async with running(*pair("sglang"), allow_pin_headers=True) as rig:
        response = await rig.post(CHAT, {"x-warmroute-pin-worker": str(DECODE)})
    assert "x-warmroute-prefill-worker" in response.headers


async def test_a_hung_encoder_is_blamed_and_the_request_goes_on():
    encoder, regular = Worker(hangs, role="encode"), Worker()
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]
    async with running(encoder, regular, first_byte_timeout_secs=0.5) as rig:
        response = await rig.post(messages=messages)
        assert (response.status, response.headers["x-warmroute-worker"]) == (200, regular.url)
        await until(lambda: not encoder.running)
        await rig.until_idle()
        ended = [(rig.worker_of.get(each.attempt), each.outcome) for each in rig.told(Finished)]
        assert [each for each in ended if each[1] != "cancelled"] == [(1, "failed"), (2, "ok")]
    assert bodies(regular) == [{"model": "m", "messages": messages}]


async def test_a_batch_is_bounded_since_each_prompt_gets_a_room():
    prefill, decode = pair("sglang")
    async with running(prefill, decode) as rig:
        refused = await rig.post("/generate", text=["a"] * (MAX_BATCH + 1))
        assert error_code(refused) == (400, "batch_too_large")
        assert (await rig.post("/generate", text=["a"] * MAX_BATCH)).status == 200
    [sent] = bodies(decode)
    assert len(set(sent["bootstrap_room"])) == MAX_BATCH
