"""The router's predictions against vLLM's own `cached_tokens`: `make test-vllm`."""

import json
import re
from itertools import islice
from urllib.request import ProxyHandler, Request, build_opener

import openai
import pytest

from tests.real.engines import conversations
from tests.real.engines.clients import Clients
from tests.real.engines.isolation import ask, new_prompt, with_keys
from tests.real.engines.predictions import (
    BLOCK_TOKENS,
    cached_as_predicted,
    is_live,
    routing,
)
from tests.real.engines.servers import (
    MODEL,
    MODEL_FOLDER,
    TEMPLATE,
    vllm_and_bridge,
    wait_until,
)
from tests.real.engines.usage import check_usage

pytestmark = [pytest.mark.opt_in("WARMROUTE_TEST_ENGINES"), pytest.mark.timeout(1200)]

LOCAL_TOKENIZER = f"""
[models.{MODEL}]
tokenizer = {json.dumps(str(MODEL_FOLDER))}
chat_template = {json.dumps(str(TEMPLATE))}
"""


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    engine, bridge = vllm_and_bridge(tmp_path_factory.mktemp("vllm"))
    with engine, bridge:
        engine.wait_ready()
        with Clients(engine.url) as direct:  # the first events show the block size
            direct.chat(next(conversations.chat()))
        yield engine, bridge


@pytest.mark.parametrize("models", ["", LOCAL_TOKENIZER], ids=["engine", "local"])
@pytest.mark.parametrize(
    ("api", "conversation"),
    [
        ("chat", conversations.chat),
        ("messages", conversations.claude_code),
        ("responses", conversations.codex),
        ("chat", conversations.long_tool_loop),
    ],
    ids=["chat", "claude_code", "codex", "long_tool_loop"],
)
def test_predictions_equal_cached_tokens(tmp_path, servers, models, api, conversation):
    with routing(tmp_path, servers, models) as (router, clients):
        earlier_tokens = 0
        for number, body in enumerate(conversation()):
            answer = cached_as_predicted(clients, api, body, stream=number % 2 == 1)
            assert answer.cached_tokens > earlier_tokens - 2 * BLOCK_TOKENS
            earlier_tokens = answer.prompt_tokens
        assert router.workers()[0]["status"] == "ready"

    # A new router has routed nothing, so only the feed's blocks can match the whole prompt.
    with routing(tmp_path, servers, models) as (_, clients):
        answer = cached_as_predicted(clients, api, body)
        assert answer.cached_tokens >= answer.prompt_tokens - BLOCK_TOKENS


def test_predictions_survive_the_death_of_the_bridge_and_of_the_engine(tmp_path, servers):
    engine, bridge = servers
    first, second, third, _ = conversations.claude_code()
    with routing(tmp_path, servers) as (router, clients):
        cached_as_predicted(clients, "messages", first)

        bridge.kill()
        wait_until(lambda: not is_live(router))
        unheard = clients.messages(second)
        bridge.start()
        wait_until(lambda: is_live(router))
        answer = cached_as_predicted(clients, "messages", third)
        assert answer.cached_tokens > unheard.prompt_tokens - 2 * BLOCK_TOKENS

        engine.kill()
        router.wait_for(available=False)
        with pytest.raises(openai.InternalServerError):
            clients.chat(next(conversations.chat()))
        engine.start()
        engine.wait_ready()
        wait_until(lambda: is_live(router))
        assert cached_as_predicted(clients, "messages", second).cached_tokens == 0
        assert cached_as_predicted(clients, "messages", third).cached_tokens > 0


def test_usage_is_the_engines_own_and_streams_look_the_same(tmp_path, servers):
    check_usage(tmp_path, servers[0])


@pytest.mark.parametrize(
    "path", ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
)
def test_only_the_keys_of_one_group_find_each_others_prompts(tmp_path, servers, path):
    with with_keys(tmp_path, servers[0]) as router:
        secret = new_prompt()
        for key in ("c", "a", "b"):
            reply = ask(router, key, path, secret)
            assert (reply.cached, reply.predicted) == (0, 0)
        assert ask(router, "a2", path, secret).cached > 2 * BLOCK_TOKENS


def test_what_the_router_does_not_see_is_billed_at_about_its_size(tmp_path, servers):
    log = tmp_path / "access.jsonl"

    def post(path, **fields):
        headers = {"content-type": "application/json", "x-api-key": "b"}
        request = Request(
            router.url + path, json.dumps({"model": MODEL} | fields).encode(), headers
        )
        return build_opener(ProxyHandler({})).open(request, timeout=300)

    def bill(number):
        wait_until(lambda: log.exists() and log.read_text().count("\n") > number)
        return json.loads(log.read_text().splitlines()[number])

    with with_keys(tmp_path, servers[0], settings=f"access_log = {json.dumps(str(log))}") as router:
        fields = {"max_tokens": 400, "ignore_eos": True, "stop": ["x" * 5000], "stream": True}
        chat = [{"role": "user", "content": "Hello"}]
        with post("/v1/chat/completions", messages=chat, logprobs=True, **fields) as reply:
            events = b"".join(islice(reply, 2 * 41))
        assert not re.search(rb'"delta":\{"content":"[^"]', events)
        assert 40 <= events.count(b'"top_logprobs"') <= bill(0)["completion_tokens"] < 100

        with post("/v1/responses", input=new_prompt(), max_output_tokens=8) as reply:
            first = json.load(reply)
        fields = {"previous_response_id": first["id"], "max_output_tokens": 8}
        post("/v1/responses", input="hi", background=True, **fields).close()
        assert 0 <= bill(2)["prompt_tokens"] - first["usage"]["total_tokens"] < 30
