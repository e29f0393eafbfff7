"""The official SDKs, through the router, to two llama.cpp servers: `make test-llamacpp`."""

import json
import re
from contextlib import ExitStack
from functools import partial
from urllib.error import HTTPError

import anthropic
import openai
import pytest

from tests.real.engines import conversations
from tests.real.engines.clients import Clients
from tests.real.engines.isolation import ask, new_prompt, with_keys
from tests.real.engines.servers import MODEL, Router, llamacpp, wait_until
from tests.real.engines.usage import check_usage

pytestmark = [pytest.mark.opt_in("WARMROUTE_TEST_ENGINES"), pytest.mark.timeout(600)]

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
BAD_CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{"}}


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    with ExitStack() as stack:
        folder = tmp_path_factory.mktemp("llamacpp")
        started = [stack.enter_context(llamacpp(folder)) for _ in range(2)]
        for engine in started:
            engine.wait_ready()
        yield {engine.url: engine for engine in started}


@pytest.fixture
def router(engines, tmp_path):
    with Router(tmp_path, f"worker_urls = {json.dumps(list(engines))}") as router:
        router.wait_ready("/readiness")
        router.wait_for(available=True, framework="llamacpp")
        yield router


@pytest.fixture
def clients(router):
    with Clients(router.url) as clients:
        yield clients


def test_every_api_answers_streamed_and_whole(clients):
    assert [model.id for model in clients.openai.models.list()] == [MODEL]
    for stream in (False, True):
        assert "Paris" in clients.chat({"messages": QUESTION}, stream).text
        assert "Paris" in clients.responses({"input": QUESTION}, stream).text
        assert "Paris" in clients.messages({"messages": QUESTION}, stream).text
    counted = clients.anthropic.messages.count_tokens(model=MODEL, messages=QUESTION)
    assert counted.input_tokens == clients.messages({"messages": QUESTION}).prompt_tokens


@pytest.mark.parametrize(
    ("api", "conversation"),
    [
        ("chat", conversations.chat),
        ("messages", conversations.claude_code),
        ("responses", partial(conversations.codex, special_tools=False)),
    ],
    ids=["chat", "messages", "responses"],
)
def test_a_conversation_with_tools_stays_where_it_is_cached(clients, api, conversation):
    first, *later = conversation()
    before = getattr(clients, api)(first)
    home = clients.worker
    for number, body in enumerate(later):
        answer = getattr(clients, api)(body, stream=number % 2 == 0)
        assert clients.worker == home
        assert answer.cached_tokens > 0.9 * before.prompt_tokens
        before = answer


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([{"role": "user", "content": [PICTURE]}], "image input is not supported"),
        (
            [*QUESTION, {"role": "assistant", "tool_calls": [BAD_CALL]}, *QUESTION],
            "Failed to parse tool call arguments",
        ),
    ],
    ids=["image", "arguments"],
)
def test_bad_requests_that_get_500_eject_no_worker(router, clients, messages, cause):
    for number in range(12):
        with pytest.raises(openai.APIStatusError, match=cause):
            clients.chat({"messages": messages}, stream=number % 2 == 0)
    assert [(each["breaker"], each["available"]) for each in router.workers()] == [
        ("closed", True)
    ] * 2
    assert "Paris" in clients.chat({"messages": QUESTION}).text


def test_an_overlong_prompt_is_the_clients_error_in_every_api(router, clients):
    long = [{"role": "user", "content": "word " * 3000}]
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match="context"):
            clients.chat({"messages": long}, stream)
        with pytest.raises(openai.BadRequestError, match="context"):
            clients.responses({"input": long}, stream)
        with pytest.raises(anthropic.BadRequestError, match="context"):
            clients.messages({"messages": long}, stream)
    assert all(each["available"] for each in router.workers())


def test_a_killed_engine_costs_no_request_and_returns_with_an_empty_cache(engines, router, clients):
    body, other = next(conversations.chat()), next(conversations.chat())
    for _ in range(2):
        clients.chat(body)
    assert clients.predicted_tokens > 0
    victim = engines[clients.worker]
    [survivor] = (engine for engine in engines.values() if engine is not victim)

    victim.kill()
    for stream in (False, True):
        assert clients.chat(other, stream).prompt_tokens and clients.worker == survivor.url
    wait_until(lambda: sum(each["health"] == "ready" for each in router.workers()) == 1)
    victim.start()
    victim.wait_ready()
    router.wait_for(available=True)

    survivor.kill()
    try:
        answer = clients.chat(body)
        assert (clients.worker, clients.predicted_tokens, answer.cached_tokens) == (
            victim.url,
            0,
            0,
        )
    finally:
        survivor.start()
        survivor.wait_ready()


def test_usage_is_the_engines_own_and_streams_look_the_same(tmp_path, engines):
    check_usage(tmp_path, next(iter(engines.values())))


@pytest.mark.parametrize(
    "path", ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/completion"]
)
def test_no_key_can_tell_another_keys_prompt(tmp_path, engines, path):
    wishes = {"cache_prompt": True, "n_cache_reuse": 1, "verbose": True, "cache_salt": "a"}
    with with_keys(tmp_path, next(iter(engines.values()))) as router:
        secret = new_prompt()
        replies = [ask(router, "a", path, secret), ask(router, "b", path, secret, stream=True)]
        replies += [ask(router, "c", path, secret, id_slot=slot, **wishes) for slot in (0, 1)]
        replies.append(ask(router, "a", path, secret))  # the price: not even its own is reused
    for reply in replies:
        assert (reply.cached, reply.predicted) == (0, 0)
        assert not re.search(r'"id_slot":\d', reply.text)


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/embeddings"])
def test_routes_that_cannot_skip_reuse_are_refused(tmp_path, engines, path):
    with with_keys(tmp_path, *engines.values()) as router:
        for key in ("a", "c"):
            with pytest.raises(HTTPError) as refused:
                ask(router, key, path, "Hello")
            with refused.value as reply:
                assert json.load(reply)["error"]["code"] == "isolation_not_supported"


def test_messages_still_ignore_cache_prompt(tmp_path, engines):
    """Once this fails, that route can be served without reuse too."""
    with Router(tmp_path, f"worker_urls = {json.dumps([next(iter(engines))])}") as router:
        router.wait_ready("/readiness")
        text = new_prompt()
        replies = [ask(router, "", "/v1/messages", text, cache_prompt=False) for _ in range(2)]
    assert replies[1].cached > 100


@pytest.mark.parametrize("path", ["/v1/completions", "/completion"])
def test_all_of_a_batch_is_counted(tmp_path, engines, path):
    log, long = tmp_path / "access.jsonl", "Once upon a time there was a little house. " * 10
    with with_keys(tmp_path, *engines.values(), settings=f'access_log = "{log}"') as router:
        ask(router, "a", path, ["Once", long], max_tokens=20, ignore_eos=True, temperature=0)
        wait_until(log.read_text)
    line = json.loads(log.read_text())
    assert line["estimated"] and 90 < line["prompt_tokens"] < 150  # it has 102
    assert 30 <= line["completion_tokens"] <= 60
