"""Streams that go on on a gRPC worker, whose prompt the router makes itself."""

import pytest

from tests.support.cluster import start_worker
from tests.support.grpc import WEATHER, either_service, last_request, route, start_grpc_worker
from tests.support.sim.engine import Fault
from tests.support.sim.grpc_tokenizer import tokenizer
from tests.support.streams import CHAT, COMPLETIONS, body_for, heard
from tests.support.waiting import eventually

CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
ANSWER = f"<think>Hm, well…</think>Grüße, 世界!{CALL}"


async def start(nursery, framework):
    workers = [await start_grpc_worker(nursery, "none", framework=framework) for _ in "ab"]
    for worker in workers:
        worker.engine.faults, worker.engine.says = workers[0].engine.faults, workers[0].engine.says
    return await route(nursery, *workers, cb_failure_threshold=10**6), workers[0].engine


def prompts(cluster):
    found = (last_request(worker)["tokenized"]["input_ids"] for worker in cluster.workers)
    return sorted((tokenizer().decode(ids, skip_special_tokens=False) for ids in found), key=len)


@either_service
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_text_limit_and_usage_are_those_of_an_uncut_answer(nursery, framework, path):
    cluster, engine = await start(nursery, framework)
    expected = heard(path, (await cluster.client.post(path, body_for(path, 30))).events)
    for tokens in (1, 7, 29):
        engine.faults.append(Fault(cut_after_tokens=tokens))
        assert heard(path, (await cluster.client.post(path, body_for(path, 30))).events) == expected
    await cluster.settled()


@either_service
@pytest.mark.parametrize("said", ["<think>Hm, w", "<think>Hm, well…</think>Grü"])
async def test_reasoning_goes_on_and_a_later_call_is_read(nursery, framework, said):
    cluster, engine = await start(nursery, framework)
    engine.says += [said + "\U0001f30d", ANSWER.removeprefix(said)]
    engine.faults.append(Fault(cut_after_tokens=len(tokenizer().encode(said).ids)))
    reply = await cluster.client.post(CHAT, body_for(CHAT, 200) | {"tools": [WEATHER]})
    found = heard(CHAT, reply.events)
    assert (found.reasoning, found.text) == ("Hm, well…", "Grüße, 世界!")
    assert [name for name, _ in found.calls] == ["weather"]
    old, new = prompts(cluster)
    assert new == old + said


async def test_a_stream_moves_between_transports(nursery):
    workers = [await start_grpc_worker(nursery, "none"), await start_worker(nursery, "none")]
    workers[1].engine.faults = faults = workers[0].engine.faults
    cluster, began = await route(nursery, *workers, policy="round_robin"), set()

    async def has_loaded_the_tokenizer():
        return (await cluster.client.chat("Hi")).worker == workers[0].url

    await eventually(has_loaded_the_tokenizer)
    for is_cut in (True, True, False, True, True):
        faults += [Fault(cut_after_tokens=5)] * is_cut
        reply = await cluster.client.post(CHAT, body_for(CHAT, 40))
        assert heard(CHAT, reply.events).text == " sim" * 40
        began |= {reply.worker} if is_cut else set()
    assert len(began) == 2
