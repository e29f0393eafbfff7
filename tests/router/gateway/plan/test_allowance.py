"""A key's models, place in the queue and tokens."""

import json
from functools import partial

import pytest
import trio

from messages.config import ClientKey, ModelSettings, QueueClass
from messages.fleet import WorkerFacts
from messages.routing import Route
from router.apis import find_endpoint
from router.apis.body import decoded_body
from router.config.convert import ConfigError
from router.gateway.plan.billing import billing_of
from tests.router.config.files import load
from tests.router.gateway.rig import CHAT, TOKEN, Worker, error_code, hangs, running, streams
from tests.support.client import Client
from tests.support.waiting import eventually


def reserved(path, parsed):
    endpoint, _ = find_endpoint("POST", path)
    body = decoded_body(endpoint, b"", parsed)
    return billing_of(body, key("a", tokens_per_minute=2**40), 0).reserved_output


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
        ({"n_predict": 1}, 1024),
        ({"n_predict": 5000}, 5000),
        ({"max_output_tokens": 1, "sampling_params": {"max_tokens": 1}}, 1024),
        ({"max_tokens": 1, "n_predict": -1}, 1024),
        ({"max_tokens": None, "max_completion_tokens": 7}, 7),
        ({"max_tokens": 10**40}, 2**31),
        ({"max_tokens": "5000", "n": 2.0}, 10_000),
        ({"max_tokens": float("inf"), "n": True}, 1024),
    ],
)
def test_what_a_request_reserves(body, tokens):
    assert reserved(CHAT, body) == tokens


@pytest.mark.parametrize(
    ("path", "obeyed", "ignored"),
    [
        ("/v1/completions", {"max_tokens": 1}, {"max_completion_tokens": 1}),
        ("/v1/responses", {"max_output_tokens": 1}, {"max_tokens": 1}),
        ("/generate", {"sampling_params": {"max_new_tokens": 1}}, {"max_new_tokens": 1}),
        ("/inference/v1/generate", {"sampling_params": {"max_tokens": 1}}, {"max_tokens": 1}),
        ("/completion", {"n_predict": 1}, {"max_new_tokens": 1}),
        ("/api/chat", {"options": {"num_predict": 1}}, {"max_tokens": 1}),
    ],
)
def test_only_a_limit_that_the_route_obeys_lowers_a_reservation(path, obeyed, ignored):
    assert [reserved(path, body) for body in (obeyed, ignored)] == [1, 1024]


@pytest.mark.parametrize("model", ["never-heard-of", "down"])
async def test_a_key_learns_nothing_of_the_models_that_it_may_not_use(model):
    keys, models = (key("a", models=("m", "mine")),), {"down": ModelSettings()}
    async with running(Worker(), client_keys=keys, models=models) as rig:
        assert error_code(await rig.post(headers=auth("a"), model=model))[0] == 403
        assert error_code(await rig.post(headers=auth("a"), model="mine"))[0] == 404


@pytest.mark.parametrize(("allowed", "status"), [("other", 403), ("mini", 200), ("m", 200)])
async def test_an_inferred_model_is_judged_as_itself_and_not_as_an_alias(allowed, status):
    keys, aliases = (key("a", models=(allowed,)),), {"m": "other"}
    worker = Worker(facts=WorkerFacts(models=("m",), aliases={"mini": "m"}))
    async with running(worker, client_keys=keys, aliases=aliases) as rig:
        assert (await rig.post(CHAT, auth("a"), model=None)).status == status


def part(disposition, value):
    return f"--b\r\nContent-Disposition: form-data{disposition}\r\n\r\n{value}\r\n"


MINE, SOUND = part('; name="model"', "m"), part('; name="file"; filename="a.wav"', "RIFF" * 50_000)


@pytest.mark.parametrize(
    ("form", "status"),
    [
        (SOUND + MINE, 200),
        (SOUND, 200),
        (part('; name="model"', "mini") + SOUND, 200),
        (part('; name="model"', "tuned"), 403),
        (MINE + part('; name="model"', "tuned"), 400),
        (part(';NAME="model"', "tuned"), 403),
        (part("; name*=utf-8''%6dodel", "tuned"), 403),
        (part('; name="x"\r\nContent-Disposition: form-data;name=model', "tuned"), 400),
        (part('; name="file"', '; name="model"\r\n\r\ntuned\r\n'), 200),
        (part('; name="x"', "") * 200 + MINE, 400),
        (part('; name="x"' + "; a=b" * 1000, "") * 20 + MINE, 400),
    ],
    ids=range(11),
)
async def test_a_form_cannot_show_the_router_one_model_and_the_engine_another(form, status):
    worker = Worker(facts=WorkerFacts(models=("m",), adapters={"tuned": "m"}))
    headers = auth("a") | {"content-type": "multipart/form-data; boundary=b"}
    async with running(
        worker, client_keys=(key("a", models=("m",)),), aliases={"mini": "m"}
    ) as rig:
        body = f"{form}--b--\r\n".encode()
        reply = await rig.fetch("POST", "/v1/audio/transcriptions", body, headers)
    assert (reply.status, len(worker.requests)) == (status, status == 200)


async def test_only_a_key_with_all_models_may_send_a_forms_route_another_kind_of_body():
    keys = (key("a", models=("m",)), key("b"))
    async with running(Worker(), client_keys=keys) as rig:
        for name, status in (("a", 400), ("b", 200)):
            assert (await rig.post("/v1/images/edits", auth(name))).status == status


@pytest.mark.parametrize("streamed", [True, False])
async def test_a_background_response_costs_its_limit_since_nobody_sees_it_end(nursery, streamed):
    created = b'event: response.created\ndata: {"response":{"id":"resp_1","usage":null}}\n\n'
    worker = Worker(streams(created, trio.Event()) if streamed else None)
    async with running(worker, client_keys=(key("a", tokens_per_minute=60),)) as rig:
        fields = {"background": True, "stream": streamed}
        unbounded = await rig.post("/v1/responses", auth("a"), **fields)
        assert error_code(unbounded) == (400, "max_output_tokens_required")
        fields["max_output_tokens"] = 5000
        async with Client(nursery, rig.url).open("POST", "/v1/responses", fields, auth("a")):
            pass
        await eventually(lambda: rig.metric("tokens_total", key="a", model="m", kind="completion"))
        refused = await rig.post(headers=auth("a"))
    assert 4900 < int(refused.headers["retry-after"]) <= 10 + 5000 - 60
