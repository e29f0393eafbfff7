"""The router's predictions against vLLM's own `cached_tokens`: `make test-vllm`."""

import json
import re
from itertools import islice
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.real.engines import conversations
from tests.real.engines.clients import Clients
from tests.real.engines.isolation import new_prompt, with_keys
from tests.real.engines.servers import (
    MODEL,
    vllm_and_bridge,
    wait_until,
)
from tests.real.engines.with_feed import EngineWithFeed

pytestmark = [pytest.mark.opt_in("WARMROUTE_TEST_ENGINES"), pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    engine, bridge = vllm_and_bridge(tmp_path_factory.mktemp("vllm"))
    with engine, bridge:
        engine.wait_ready()
        with Clients(engine.url) as direct:  # the first events show the block size
            direct.chat(next(conversations.chat()))
        yield engine, bridge


class TestVllm(EngineWithFeed):
    pass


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
