"""A key's models, place in the queue and tokens."""

import json
from functools import partial

import pytest
import trio

from messages.config import ClientKey, QueueClass
from messages.fleet import WorkerFacts
from messages.routing import Route
from router.config.convert import ConfigError
from router.gateway.allowance import output_to_reserve
from tests.router.config.test_loader import load
from tests.router.gateway.rig import CHAT, TOKEN, Worker, error_code, hangs, running, streams
from tests.support.client import Client
from tests.support.waiting import eventually


def key(name, **settings):
    return ClientKey(name=name, key=name, **settings)


def auth(name):
    return {"authorization": f"Bearer {name}"}


async def test_a_key_sees_and_uses_only_its_models_under_any_of_their_names():
    workers = [
        Worker(facts=WorkerFacts(models=("m",), adapters={"tuned": "m"})),
        Worker(facts=WorkerFacts(models=("big",))),
    ]
    allowed = {
        "base": (("m",), {"m", "mini"}),
        "by-alias": (("gpt",), {"big", "gpt"}),
        "adapter": (("tuned",), {"tuned"}),
        "nothing": ((), set()),
        "all": (None, {"m", "mini", "big", "gpt", "tuned"}),
    }
    keys = tuple(key(name, models=models) for name, (models, _) in allowed.items())
    async with running(*workers, client_keys=keys, aliases={"gpt": "big", "mini": "m"}) as rig:
        for name, (_, usable) in allowed.items():
            listed = json.loads((await rig.fetch("GET", "/v1/models", headers=auth(name))).body)
            assert {card["id"] for card in listed["data"]} == usable
            for model in allowed["all"][1]:
                card = await rig.fetch("GET", f"/v1/models/{model}", headers=auth(name))
                reply = await rig.post(headers=auth(name), model=model)
                assert (card.status, reply.status) == (
                    (200, 200) if model in usable else (404, 403)
                )
        for name, fields in (
            ("base", {"lora_path": "tuned"}),
            ("base", {"lora_path": [None, "tuned"]}),
            ("base", {"model": "big", "lora_path": "m"}),
            ("adapter", {"model": None, "lora_path": "tuned"}),
        ):
            reply = await rig.post(headers=auth(name), **fields)
            assert error_code(reply) == (403, "model_not_allowed")


async def test_a_keys_priority_orders_the_queue_without_the_headers_being_allowed():
    go_on, keys = trio.Event(), (key("low", priority=-1), key("plain"), key("high", priority=1))
    worker = Worker(streams(go_on, TOKEN))
    async with running(worker, client_keys=keys, max_concurrent_requests=1) as rig:
        for number, name in enumerate(("plain", "low", "plain", "high")):
            rig.nursery.start_soon(partial(rig.post, headers=auth(name), user=name))
            await rig.until_selector(lambda s, n=number: s.in_flight + s.queued == n + 1)
        go_on.set()
        await eventually(lambda: len(worker.requests) == 4)
    assert [json.loads(seen.body)["user"] for seen in worker.requests[1:]] == [
        "high",
        "plain",
        "low",
    ]


async def test_a_keys_priority_and_class_win_over_its_clients_headers():
    keys = (key("fixed", priority=-1, queue_class="batch"), key("free"))
    settings = {"queue_classes": {"batch": QueueClass()}, "allow_priority_headers": True}
    wishes = {"x-warmroute-strict-priority": "9", "x-warmroute-priority": "60"}
    wishes["x-warmroute-class"] = "default"
    async with running(Worker(), client_keys=keys, **settings) as rig:
        for name in ("fixed", "free"):
            await rig.post(headers=auth(name) | wishes)
        asked = [route.request for route in rig.told(Route)]
    places = [(each.strict_priority, each.priority_jump, each.queue_class) for each in asked]
    assert places == [(-1, 0, "batch"), (9, 60, "default")]


def test_a_class_that_does_not_exist_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"queue_class: there is no \[queue_classes.bach\]"):
        load(tmp_path, '[[client_keys]]\nname = "a"\nkey = "k"\nqueue_class = "bach"')


async def test_requests_at_once_cannot_pass_the_token_limit_together():
    statuses, keys = [], (key("a", tokens_per_minute=1000), key("other", tokens_per_minute=1000))

    async def post():
        statuses.append(error_code(await rig.post(headers=auth("a"), max_tokens=240)))

    async with running(worker := Worker(hangs), client_keys=keys) as rig:
        for _ in range(20):
            rig.nursery.start_soon(post)
        await eventually(lambda: len(statuses) == 16 and worker.running == 4)
        assert set(statuses) == {(429, "token_limit_exceeded")}
        rig.nursery.start_soon(partial(rig.post, headers=auth("other")))
        await eventually(lambda: worker.running == 5)


@pytest.mark.parametrize("streamed", [True, False])
async def test_hanging_up_does_not_dodge_the_token_limit_even_with_counting_off(nursery, streamed):
    worker = Worker(streams(TOKEN * 100, trio.Event()) if streamed else hangs)
    keys = (key("a", tokens_per_minute=60),)
    async with running(worker, client_keys=keys, count_usage=False) as rig:
        client = Client(nursery, rig.url)
        with trio.CancelScope() as patience:
            rig.nursery.start_soon(hang_up_when, lambda: worker.running, patience, not streamed)
            async with client.open("POST", CHAT, {"stream": streamed}, auth("a")) as reply:
                await reply.read(events=100)
        await rig.until_idle()
        refused = await rig.post(headers=auth("a"))
    assert error_code(refused) == (429, "token_limit_exceeded")
    owed = 10 + (100 if streamed else 60) - 60  # the reservation is at most a minute's tokens
    assert owed - 5 <= int(refused.headers["retry-after"]) <= owed


async def hang_up_when(condition, scope, wanted):
    if wanted:
        await eventually(condition)
        scope.cancel()


@pytest.mark.parametrize(
    ("body", "tokens"),
    [
        ({}, 1024),
        ({"max_tokens": 10, "n": 3, "prompt": ["a", "b"]}, 60),
        ({"max_tokens": 10, "prompt": [1, 2, 3]}, 10),
        ({"max_tokens": 500, "sampling_params": {"max_tokens": 1}}, 500),
        ({"max_tokens": -1, "n": "x", "prompt": []}, 1024),
        ({"max_tokens": 10**40}, 2**31),
    ],
)
def test_what_a_request_reserves(body, tokens):
    assert output_to_reserve(body, ("max_tokens",)) == tokens
