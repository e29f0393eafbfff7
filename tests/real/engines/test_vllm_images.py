"""Predictions for prompts with images, against vLLM's own `cached_tokens`: `make test-vllm`."""

import json
from uuid import uuid4

import pytest
from huggingface_hub import snapshot_download

from tests.real.engines.clients import Clients
from tests.real.engines.predictions import BLOCK_TOKENS, cached_as_predicted, routing
from tests.real.engines.servers import MODEL, vllm_and_bridge
from tests.support.images import data_url, png

pytestmark = [pytest.mark.opt_in("WARMROUTE_TEST_ENGINES"), pytest.mark.timeout(1200)]

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIDE = 160
IMAGES = {
    "chat": lambda seed: {"type": "image_url", "image_url": {"url": data_url(seed, SIDE)}},
    "messages": lambda seed: {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": png(seed, SIDE)},
    },
    "responses": lambda seed: {
        "type": "input_image",
        "image_url": data_url(seed, SIDE),
        "detail": "auto",
    },
}


@pytest.fixture(scope="module")
def model_folder():
    return snapshot_download(VISION_MODEL, ignore_patterns=["onnx/*"])


@pytest.fixture(scope="module")
def servers(tmp_path_factory, model_folder):
    one_tile = json.dumps({"size": {"longest_edge": 512}})
    flags = ("--enable-scale-out", "--mm-processor-kwargs", one_tile, "--skip-mm-profiling")
    folder = tmp_path_factory.mktemp("vllm")
    engine, bridge = vllm_and_bridge(folder, ("--model", model_folder, *flags))
    with engine, bridge:
        engine.wait_ready()
        with Clients(engine.url) as direct:  # the first events show the block size
            direct.chat({"messages": [{"role": "user", "content": "Hello there. " * 30}]})
        yield engine, bridge


@pytest.mark.parametrize(
    ("api", "local"), [("chat", False), ("chat", True), ("messages", False), ("responses", False)]
)
def test_predictions_equal_cached_tokens(tmp_path, servers, model_folder, api, local):
    def said(*parts):
        kind = "input_text" if api == "responses" else "text"
        content = [IMAGES[api](p) if type(p) is int else {"type": kind, "text": p} for p in parts]
        return {"role": "user", "content": content}

    def send(clients, turns):
        body = {"input" if api == "responses" else "messages": turns}
        return cached_as_predicted(clients, api, body)

    engine, _ = servers
    settings = f"[models.{MODEL}]\ntokenizer = {json.dumps(model_folder)}" if local else ""
    opening = f"{uuid4()} " + "Look closely at the following. " * 8
    answer = {"role": "assistant", "content": "It is noise, in many colours. " * 6}
    turns = [said(opening, 1, "What is it?")]
    before = engine.logged("/render HTTP")
    with routing(tmp_path, servers, settings) as (router, clients):
        earlier = send(clients, turns)
        for parts, renders in ((["Why?"], 1), ([2, "And this?"], 2), (["Which is darker?"], 2)):
            turns += answer, said(*parts)
            reply = send(clients, turns)
            assert reply.cached_tokens > earlier.prompt_tokens - 2 * BLOCK_TOKENS
            assert engine.logged("/render HTTP") - before == renders
            earlier = reply
        assert 0 < send(clients, [said(opening, 2, "What is it?")]).cached_tokens < 128
        assert router.workers()[0]["status"] == "ready"

    # A new router has routed nothing, so only the feed's blocks can match the whole prompt.
    with routing(tmp_path, servers, settings) as (_, clients):
        reply = send(clients, turns)
        assert reply.cached_tokens >= reply.prompt_tokens - BLOCK_TOKENS
