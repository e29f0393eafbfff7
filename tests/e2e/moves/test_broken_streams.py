"""A stream whose simulated engine breaks off goes on on another, or ends in an error."""

import json
from random import Random

import pytest
from msgspec.structs import replace

from messages.config import ClientKey, ModelSettings
from router.gateway.move import kept
from tests.support.cluster import Cluster, start_cluster, start_worker
from tests.support.sim.engine import Fault
from tests.support.streams import CHAT, COMPLETIONS, PATHS, RESPONSES, body_for, heard

FAST = {"speed": 1000}
NO_BREAKERS = {"cb_failure_threshold": 10**6}
DEAD = b'data: {"error": {"message": "EngineCore died.", "code": 500}}\n\ndata: [DONE]\n\n'


def saying(*texts, reason=None):
    """A fault whose stream is these chunks, of a chat or a completion, and no more."""
    choices = [{"index": 0, "delta": {"content": text}, "text": text} for text in texts]
    chunks = [
        {"id": "a", "created": 1, "choices": [each | {"finish_reason": None}]} for each in choices
    ]
    chunks += [
        {"id": "a", "created": 1, "choices": [{"index": 0, "finish_reason": reason}]}
    ] * bool(reason)
    words = "".join(f"data: {json.dumps(each)}\n\n" for each in chunks)
    return Fault(cut_after_bytes=0, last_words=(words + "data: [DONE]\n\n" * bool(reason)).encode())


async def ask(cluster, path, *faults, limit=3, headers=None, **fields):
    """The first inference requests get these faults, whichever workers they go to."""
    shared = cluster.workers[0].engine.faults
    for worker in cluster.workers:
        worker.engine.faults = shared
    shared.extend(faults)
    reply = await cluster.client.post(path, body_for(path, limit) | fields, headers)
    shared.clear()
    return reply


def sent(cluster):
    return [len(worker.engine.received) for worker in cluster.workers]


@pytest.mark.parametrize("path", PATHS)
async def test_a_cut_at_any_byte_changes_nothing(nursery, path):
    framework = Random(path).choice(["vllm", "sglang"])
    engine = FAST | {"framework": framework}
    cluster = await start_cluster(nursery, "none", "none", engine=engine, **NO_BREAKERS)
    whole = await ask(cluster, path)
    expected = heard(path, whole.events)
    assert expected.text == " sim" * 3
    for size in range(len(whole.body) + 1):
        found = heard(path, (await ask(cluster, path, Fault(cut_after_bytes=size))).events)
        assert found == expected, size
    await cluster.settled()


@pytest.mark.parametrize(
    ("said", "stop", "prefills", "rest"),
    [
        (" si", None, [" sim si"], " sim"),
        (" si", ["x"], [" sim"], "m sim"),  # half a token, which the second worker completes
        (" ", None, [" sim"], "sim sim"),
        (" ox", ["x."], [" sim", " sim ox"], " sim"),  # by chance, so it does not come again
    ],
)
async def test_an_end_that_may_lie_inside_a_token_is_written_again(
    nursery, said, stop, prefills, rest
):
    cluster = await start_cluster(nursery, "none", "none", engine=FAST)
    reply = await ask(cluster, CHAT, saying(" sim", said), stop=stop)
    assert heard(CHAT, reply.events).text == " sim" + said + rest
    bodies = [each.body for worker in cluster.workers for each in worker.engine.received]
    turns = [body["messages"][-1] for body in bodies]
    assert [turn["content"] for turn in turns if turn["role"] == "assistant"] == prefills
    await cluster.settled()


async def test_an_engines_last_error_event_is_withheld(nursery):
    cluster = await start_cluster(nursery, "none", "none", engine=FAST)
    whole = await ask(cluster, CHAT)
    size = whole.body.index(b"data:", whole.body.index(b" sim"))
    reply = await ask(cluster, CHAT, Fault(cut_after_bytes=size, last_words=DEAD))
    assert heard(CHAT, reply.events) == heard(CHAT, whole.events)

    own_fault = DEAD.replace(b"500", b"400")
    for words, fields in (own_fault, {}), (DEAD, {"response_format": {"type": "json_object"}}):
        reply = await ask(cluster, CHAT, Fault(cut_after_bytes=size, last_words=words), **fields)
        assert reply.body.endswith(words)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"n": 2}),
        (CHAT, {"tool_choice": "required"}),
        (CHAT, {"include_reasoning": False}),
        ("/v1/completions", {"echo": True}),
        (RESPONSES, {"store": True}),
        (RESPONSES, {"structured_outputs": {"regex": "a+"}}),
        (RESPONSES, {"stop_token_ids": [7]}),
        (RESPONSES, {"skip_special_tokens": False}),
    ],
)
async def test_what_cannot_be_proven_ends_in_an_error_event(nursery, path, fields):
    cluster = await start_cluster(nursery, "none", "none", engine=FAST)
    reply = await ask(cluster, path, Fault(cut_after_tokens=2), limit=50, **fields)
    assert b"worker_failed" in reply.body and sum(sent(cluster)) == 1


@pytest.mark.parametrize("path", PATHS)
async def test_an_answer_that_a_stopping_engine_aborts_is_not_called_whole(nursery, path):
    cluster = await start_cluster(nursery, *["none"] * 3, engine=FAST, **NO_BREAKERS)
    abort = saying(" sim", reason="abort")
    if path in (CHAT, COMPLETIONS):
        reply = await ask(cluster, path, abort, limit=50)
        assert heard(path, reply.events).text == " sim" * 50 and b"abort" not in reply.body
    reply = await ask(cluster, path, Fault(cut_after_tokens=2), abort, limit=50)
    assert b"worker_failed" in reply.body


@pytest.mark.parametrize(
    "second", [Fault(cut_after_tokens=2), Fault(cut_after_tokens=0), Fault(status=500)]
)
async def test_a_request_that_breaks_two_engines_gets_no_third(nursery, second):
    cluster = await start_cluster(nursery, *["none"] * 4, engine=FAST)
    reply = await ask(cluster, CHAT, Fault(cut_after_tokens=2), *[second] * 4, limit=50)
    assert reply.events[-1]["error"]["code"] == "worker_failed"
    assert sum(map(bool, sent(cluster))) == 2
    await cluster.settled()


async def test_the_usage_has_the_first_workers_cached_tokens(nursery):
    cluster = await start_cluster(nursery, "native", "native", engine=FAST)
    long = {"messages": [{"role": "user", "content": "A long question. " * 500}]}
    await ask(cluster, CHAT, **long)
    await cluster.settled()
    whole = await ask(cluster, CHAT, limit=50, **long)
    moved = await ask(cluster, CHAT, Fault(cut_after_tokens=2), limit=50, **long)
    assert moved.events[-1]["usage"] == whole.events[-1]["usage"]
    assert whole.events[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


async def test_a_pairs_stream_moves_to_another_pair(nursery):
    roles = ("prefill", "decode", "decode")
    workers = [await start_worker(nursery, "none", role=role, **FAST) for role in roles]
    specs = tuple(replace(each.spec, role=role) for each, role in zip(workers, roles, strict=True))
    cluster = Cluster(nursery, workers, workers=specs)
    await cluster.start_router()
    await cluster.settled()
    workers[1].engine.faults = workers[2].engine.faults = faults = workers[1].engine.faults
    faults.append(Fault(cut_after_tokens=2))
    reply = await cluster.client.post(CHAT, body_for(CHAT, 50))
    assert heard(CHAT, reply.events).text == " sim" * 50 and sent(cluster) == [2, 1, 1]
    await cluster.settled()


async def test_a_worker_that_has_gone_too_is_passed_over(nursery):
    quiet = {"health_check_interval_secs": 600, "load_monitor_interval": 600}
    cluster = await start_cluster(
        nursery, *["none"] * 3, engine=FAST, policy="round_robin", **quiet
    )
    first = cluster.served(await ask(cluster, CHAT))
    await cluster.workers[(cluster.workers.index(first) + 2) % 3].server.stop()
    reply = await ask(cluster, CHAT, Fault(cut_after_tokens=2), limit=50)
    assert heard(CHAT, reply.events).text == " sim" * 50


async def test_moves_can_be_turned_off(nursery):
    cluster = await start_cluster(nursery, "none", "none", engine=FAST, move_memory_mb=0)
    reply = await ask(cluster, CHAT, Fault(cut_after_tokens=2), limit=50)
    assert reply.events[-1]["error"]["code"] == "worker_failed"


async def test_a_long_answer_moves_whole_and_keeps_its_keys_salt(nursery, monkeypatch):
    monkeypatch.setattr(kept, "_PACKED_AT_BYTES", 500)
    keys = tuple(ClientKey(name=name, key=name) for name in "ab")
    cluster = await start_cluster(nursery, "none", "none", engine=FAST, client_keys=keys)
    for path in PATHS:
        fault, headers = Fault(cut_after_tokens=200), {"x-api-key": "a"}
        reply = await ask(cluster, path, fault, limit=2000, headers=headers)
        assert heard(path, reply.events).text == " sim" * 2000
    salts = {each.jobs[0].salt for worker in cluster.workers for each in worker.engine.received}
    assert sum(sent(cluster)) > len(PATHS) and len(salts) == 1 and None not in salts


async def test_a_stream_stays_on_its_side_of_a_canary(nursery):
    workers = [await start_worker(nursery, "none", **FAST) for _ in range(3)]
    specs = (replace(workers[0].spec, labels={"new": "yes"}), workers[1].spec, workers[2].spec)
    models = {"sim": ModelSettings(shares={"new": 0.5})}
    cluster = Cluster(nursery, workers, workers=specs, models=models, **NO_BREAKERS)
    await cluster.start_router()
    await cluster.settled()
    outcomes = set()
    for number in range(12):
        headers = {"x-session-id": str(number)}
        reply = await ask(cluster, CHAT, Fault(cut_after_tokens=2), limit=50, headers=headers)
        outcomes.add((reply.worker == workers[0].url, "error" in reply.events[-1]))
    assert outcomes == {(True, True), (False, False)}
