"""Which keys share a prefix cache, and what each engine is sent to keep the others apart."""

import json

import pytest
from msgspec.structs import replace

from messages.config import Config, DiscoverySettings, WorkerSpec
from messages.fleet import WorkerFacts
from router.config.convert import ConfigError
from router.config.isolation import check_isolation
from router.gateway.accept.keys import CacheSecrets
from router.http.wire import JSON
from tests.router.gateway.rig import CHAT, Worker, error_code, replies, running
from tests.router.gateway.scripts import TWO, auth, bodies, key
from tests.support.cluster import start_cluster

FORM = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nm\r\n--b--\r\n'
NO_REUSE = {"cache_prompt": False, "id_slot": -1, "verbose": False}


def engine(framework, script=None, **facts):
    return Worker(script, facts=WorkerFacts(models=("m",), framework=framework, **facts))


GROUP = (key("a", cache_group="g"), key("b", cache_group="g"))


@pytest.mark.parametrize(
    ("settings", "caches"),  # a letter for each key's cache; "-" is the common one
    [
        ({"client_keys": (key("a"),)}, "-"),
        ({"client_keys": (key("a", isolate_cache=True),)}, "a"),
        ({"client_keys": TWO}, "ab"),
        ({"client_keys": (key("a"),), "api_key": "b"}, "ab"),
        ({"client_keys": TWO, "share_cache": True}, "--"),
        ({"client_keys": (*TWO, key("c", isolate_cache=True)), "share_cache": True}, "--c"),
        ({"client_keys": (*TWO, key("c", isolate_cache=False))}, "ab-"),
        ({"client_keys": GROUP}, "--"),
        ({"client_keys": (*GROUP, key("c"), key("d", cache_group="c"))}, "aacd"),
        ({"client_keys": (*GROUP, key("c")), "share_cache": True}, "aa-"),
    ],
)
def test_who_shares_with_whom(settings, caches):
    secrets = CacheSecrets(Config(**settings))
    salts = [secrets.salt(name, None) for name in "abcd"[: len(caches)]]
    assert "".join("abcd"[salts.index(salt)] if salt else "-" for salt in salts) == caches


def test_a_groups_salt_rests_on_its_secrets_and_not_on_their_order():
    def salt(*keys):
        return CacheSecrets(Config(client_keys=keys)).salt("a", None)

    assert salt(*GROUP, key("c")) == salt(key("d"), *reversed(GROUP))
    assert salt(*GROUP, key("c")) != salt(GROUP[0], replace(GROUP[1], key="other"), key("c"))


@pytest.mark.parametrize("framework", ["vllm", "sglang"])
async def test_a_guess_at_another_keys_prompt_finds_nothing(nursery, framework):
    settings = {"engine": {"framework": framework}, "client_keys": (*GROUP, key("c"))}
    client = (await start_cluster(nursery, "bridge", **settings)).client

    async def cached(name, **fields):
        body = {"prompt": "a secret " * 500, "max_tokens": 1} | fields
        reply = await client.post("/v1/completions", body, auth(name))
        return reply.cached_tokens > 0, reply.predicted_tokens > 0

    assert await cached("a") == (False, False)
    assert await cached("c") == await cached("c", cache_salt="g") == (False, False)
    assert (await cached("b"))[0]


@pytest.mark.parametrize(
    "fields",
    [
        b'"cache_salt":"x","cache_salt":"y"',
        b'"cache\\u005fsalt":"x"',
        b'"cache_salt":"x","n":NaN',
        b'"cache_salt":null',
    ],
)
async def test_no_spelling_leaves_a_clients_salt_in_the_body(fields):
    async with running(worker := engine("vllm"), client_keys=TWO) as rig:
        await rig.fetch("POST", CHAT, b'{"model":"m",%b}' % fields, auth("a"))
    sent = json.loads(worker.requests[0].body, object_pairs_hook=list)
    assert [len(value) for name, value in sent if name == "cache_salt"] == [64]


@pytest.mark.parametrize(
    ("framework", "path", "fields"),
    [
        ("vllm", "/v2/embed", {}),
        ("vllm", "/v1/audio/speech", {}),
        ("sglang", "/v1/embeddings", {}),
        ("sglang", "/v1/score", {}),
        ("sglang", "/invocations", {"input": "a"}),
    ],
)
async def test_a_route_that_drops_the_salt_is_served_only_where_nothing_is_cached(
    framework, path, fields
):
    caching, keys = engine(framework), (*TWO, key("c", isolate_cache=False))
    async with running(caching, client_keys=keys) as rig:
        refused = await rig.post(path, auth("a"), **fields)
        assert error_code(refused) == (400, "isolation_not_supported")
        assert b"share_cache = true" in refused.body
        assert (await rig.post(path, auth("c"), **fields)).status == 200
    async with running(caching, engine(framework, caches_prompts=False), client_keys=keys) as rig:
        assert {(await rig.post(path, auth("a"), **fields)).status for _ in range(4)} == {200}
    assert len(caching.requests) == 1


@pytest.mark.parametrize(
    ("framework", "versions"), [("sglang", ("0.5.23", "1.0.1")), ("vllm", ("0.26.0", "0.27.0"))]
)
async def test_a_release_that_drops_the_salt_on_a_route_is_passed_over_there(framework, versions):
    old, new = (engine(framework, version=version) for version in versions)
    async with running(old, new, client_keys=TWO) as rig:
        for path in ("/v1/messages", CHAT):
            assert {(await rig.post(path, auth("a"))).status for _ in range(4)} == {200}
    assert {seen.path for seen in old.requests} == {CHAT}


async def test_a_vllms_release_is_discovered(nursery):
    cluster = await start_cluster(nursery, "none", engine={"framework": "vllm"})
    assert cluster.core.fleet.value.workers[1].facts.version == "0.32.0"


NAMED = {"type": "image_url", "image_url": None, "uuid": "scan"}
LONG = [{"role": "user", "content": "word " * 4000}] * 8


def says(*parts):
    return [{"role": "user", "content": parts}]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": says(NAMED)}),
        (CHAT, {"messages": LONG + says(NAMED) + LONG}),
        (CHAT, {"messages": says(*[{"type": "text"}] * 5000, NAMED)}),
        (CHAT, {"messages": says({"type": "text", "video_url": "a", "uuid": "", "role": "user"})}),
        (CHAT, {"messages": says({"image_embeds": None, "uuid": "scan"})}),
        ("/v1/chat/completions/batch", {"messages": [says(NAMED)]}),
        ("/v1/responses", {"input": [{"output": [NAMED | {"type": "input_image"}]}]}),
        ("/v1/embeddings", {"messages": says(NAMED)}),
        ("/tokenize", {"messages": says(NAMED)}),
        ("/score", {"data_1": "a", "data_2": [{"content": [NAMED]}]}),
        ("/rerank", {"query": {"content": [NAMED]}}),
        ("/inference/v1/generate", {"content_parts": [{"type": "image_url", "uuid": "scan"}]}),
        ("/inference/v1/generate", {"features": {"mm_hashes": {"image": ["scan"]}}}),
    ],
    ids=range(13),
)
async def test_no_key_chooses_the_id_of_cached_media_while_one_is_isolated(path, fields):
    async with running(engine("vllm"), client_keys=(*TWO, key("c", isolate_cache=False))) as rig:
        for name in "aac":  # the second finds the turn cache filled
            refused = await rig.post(path, auth(name), **fields)
            assert error_code(refused) == (400, "isolation_not_supported")
    for framework, keys in ("vllm", GROUP), ("sglang", TWO):
        async with running(engine(framework, caches_prompts=False), client_keys=keys) as rig:
            assert (await rig.post(path, auth("a"), **fields)).status == 200


async def test_a_uuid_that_names_no_media_passes():
    call = {"type": "tool_use", "input": NAMED}
    messages = [{"role": "user", "uuid": "a", "content": [call, NAMED | {"uuid": None}]}]
    async with running(engine("vllm"), client_keys=TWO) as rig:
        reply = await rig.post(CHAT, auth("a"), messages=messages, tools=[{"parameters": NAMED}])
    assert reply.status == 200


@pytest.mark.parametrize(("framework", "status"), [("vllm", 400), ("llamacpp", 400), ("tts", 200)])
async def test_a_form_takes_no_salt(framework, status):
    async with running(engine(framework), client_keys=TWO) as rig:
        reply = await rig.fetch("POST", "/v1/audio/transcriptions", FORM, auth("a"))
        assert reply.status == status
        assert (await rig.post("/tokenize", auth("a"))).status == 200


async def test_on_llamacpp_no_key_reuses_a_prompt_or_sees_a_slot_while_one_is_isolated():
    body = b'{"content":"%b","id_slot":3}' % (b"a" * 3_000_000)
    worker = engine("llamacpp", replies(200, body, JSON))
    async with running(worker, client_keys=(key("a"), key("b", isolate_cache=False))) as rig:
        for name in "ab":
            reply = await rig.post("/completion", auth(name), cache_prompt=True, id_slot=0)
            assert json.loads(reply.body)["id_slot"] == -1
            for path in ("/v1/messages", "/v1/embeddings"):
                refused = await rig.post(path, auth(name))
                assert error_code(refused) == (400, "isolation_not_supported")
    assert bodies(worker) == [{"model": "m"} | NO_REUSE] * 2


async def test_llamacpp_serves_an_encoders_embeddings_and_keys_that_all_share():
    bert = engine("llamacpp", model_cards=({"id": "m", "meta": {"vocab_type": 3}},))
    async with running(bert, client_keys=TWO) as rig:
        assert (await rig.post("/v1/embeddings", auth("a"))).status == 200
    async with running(worker := engine("llamacpp"), client_keys=GROUP) as rig:
        assert (await rig.post("/v1/messages", auth("a"))).status == 200
    assert bodies(worker) == [{"model": "m"}]


def grpc(*models):
    return WorkerSpec(url="grpc://a:1", models=models)


def http(*models):
    return WorkerSpec(url="http://a:2", models=models)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"workers": (grpc(),)}, "all the workers use gRPC.*share_cache = true"),
        ({"discovery": (DiscoverySettings(dns="grpc://a:1"),)}, "all the workers use gRPC"),
        ({"workers": (grpc("m"), http("n"))}, "the workers of 'm' use gRPC"),
        ({"client_keys": (key("a", cache_group="g", isolate_cache=True),)}, "with cache_group"),
        ({"client_keys": (key("a", cache_group="g", isolate_cache=False),)}, "with cache_group"),
        ({}, None),
        ({"workers": (grpc(),), "share_cache": True}, None),
        ({"workers": (grpc(),), "client_keys": GROUP}, None),
        ({"workers": (grpc("m"), http())}, None),
        ({"workers": (grpc("m"), http("m"))}, None),
        ({"workers": (grpc(),), "discovery": (DiscoverySettings(file="a.json"),)}, None),
        (
            {
                "workers": (grpc("m"), http("n")),
                "client_keys": (key("a", models=("n",)), key("b", isolate_cache=False)),
            },
            None,
        ),
    ],
)
def test_a_configuration_that_cannot_isolate_is_refused(settings, problem):
    config = Config(**{"client_keys": TWO} | settings)
    if problem:
        with pytest.raises(ConfigError, match=problem):
            check_isolation(config)
    else:
        assert check_isolation(config) is None
