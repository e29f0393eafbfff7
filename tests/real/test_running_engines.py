"""The official client, through the `warmroute` command, to engines that are already running.

    WARMROUTE_TEST_LLAMACPP_URLS  two llama.cpp servers, separated by a comma or a space
    WARMROUTE_TEST_VLLM_URL       a vLLM started with --enable-prompt-tokens-details
    WARMROUTE_TEST_VLLM_EVENTS    its ZeroMQ publisher
    WARMROUTE_TEST_VLLM_REPLAY    its replay socket
    WARMROUTE_TEST_COMMAND        optional: an installed `warmroute`
    WARMROUTE_TEST_TOKENIZER      optional: a hub name or a folder; else the engine tokenizes

A test whose variables are not set is deselected. `pytest -s` shows every turn. The chats fit a
context of 1,024 tokens and a cache of 1,536.
"""

import json
import os
import secrets
from contextlib import asynccontextmanager

import pytest
import trio

from tests.support.client import Client
from tests.support.cluster import start_worker
from tests.support.command import free_ports, running, warmroute
from tests.support.official import Conversation, official_client
from tests.support.waiting import eventually

QUESTIONS = ("What do you sell?", "Do you deliver?", "Can I pay later?", "When are you open?")
FEED_DELAY_SECS = 0.5  # nothing outside the router shows that a reply's last events are in


def system_prompt(shop):
    """Unique from its start, so that earlier runs have left none of it in a cache."""
    topics = ("prices", "delivery", "repairs", "returns", "payment", "opening hours", "parking")
    rules = " ".join(f"Answer questions about {topic} briefly and politely." for topic in topics)
    return f"Ticket {secrets.token_hex(4)}. You are the assistant of a {shop} shop. {rules * 2}"


async def served_model(nursery, url):
    return (await Client(nursery, url).get("/v1/models")).json["data"][0]["id"]


@asynccontextmanager
async def router(nursery, ports, *arguments):
    """Yields a client of the admin port, once the gateway is ready."""
    gateway, admin = (Client(nursery, f"http://127.0.0.1:{port}") for port in ports)
    command = warmroute("serve", "--port", ports[0], "--admin-port", ports[1], *arguments)
    async with running(command) as program:
        await program.ready(gateway)
        yield admin
        program.process.terminate()
        assert await program.wait() == 0


def show(chats):
    for number, chat in enumerate(chats):
        for turn in chat.turns:
            print(f"chat {number}: {turn}")


async def check_chats_stay(nursery, urls):
    model, ports = await served_model(nursery, urls[0]), free_ports(2)
    flags = ("--min-initial-workers", len(urls), "--worker-urls", *urls)
    with official_client(f"http://127.0.0.1:{ports[0]}") as client:
        # An odd number of chats, or taking turns would also keep each on its server.
        chats = [Conversation(client, model, system_prompt(s)) for s in ("tea", "bicycle", "hat")]
        async with router(nursery, ports, *flags):
            async with trio.open_nursery() as together:
                for chat in chats:
                    together.start_soon(chat.say, QUESTIONS[0], 16)
            for question in QUESTIONS[1:]:
                for chat in chats:
                    await chat.say(question, 16)
    show(chats)
    assert len({chat.turns[0].worker for chat in chats}) == 2
    for chat in chats:
        assert all(turn.worker == chat.turns[0].worker and turn.text for turn in chat.turns)
        assert chat.turns[-1].cached_tokens > chat.turns[0].prompt_tokens / 2


async def check_predictions(nursery, folder, url, events, replay, tokenizer=None):
    model, (bridge_port, *ports) = await served_model(nursery, url), free_ports(3)
    lines = ["[[workers]]", f'url = "{url}"', f'kv_events = "ws://127.0.0.1:{bridge_port}"']
    if tokenizer:
        lines += [f"[models.{json.dumps(model)}]", f"tokenizer = {json.dumps(tokenizer)}"]
    (config := folder / "warmroute.toml").write_text("\n".join(lines))
    flags = ("--config", config, "--tokenize-timeout-secs", 10)

    async def feed_is_live():
        [worker] = (await admin.get("/workers")).json["workers"]
        assert worker["feed"] and worker["feed"]["state"] == "live", worker
        return True

    bridge = warmroute("bridge", "--source", events, "--replay", replay, "--port", bridge_port)
    with official_client(f"http://127.0.0.1:{ports[0]}") as client:
        chats = [Conversation(client, model, system_prompt(shop)) for shop in ("tea", "bicycle")]
        async with running(bridge):
            for questions in (QUESTIONS[:2], QUESTIONS[2:]):  # the router restarts in between
                async with router(nursery, ports, *flags) as admin:
                    await eventually(feed_is_live)
                    for question in questions:
                        await trio.sleep(FEED_DELAY_SECS)
                        for chat in chats:
                            await chat.say(question, 24)
    show(chats)
    for chat in chats:
        assert all(turn.predicted_tokens == turn.cached_tokens for turn in chat.turns), chat.turns
        assert all(turn.cached_tokens > turn.prompt_tokens / 2 for turn in chat.turns[1:])


@pytest.mark.opt_in("WARMROUTE_TEST_LLAMACPP_URLS")
@pytest.mark.timeout(900)
async def test_each_chat_stays_on_its_llamacpp_server(nursery):
    urls = os.environ["WARMROUTE_TEST_LLAMACPP_URLS"].replace(",", " ").split()
    await check_chats_stay(nursery, urls)


@pytest.mark.opt_in("WARMROUTE_TEST_VLLM_URL")
@pytest.mark.timeout(900)
async def test_predictions_equal_vllms_figures_across_a_router_restart(nursery, tmp_path):
    engine = [os.environ[f"WARMROUTE_TEST_VLLM_{name}"] for name in ("URL", "EVENTS", "REPLAY")]
    await check_predictions(nursery, tmp_path, *engine, os.environ.get("WARMROUTE_TEST_TOKENIZER"))


async def test_the_same_checks_pass_on_simulated_engines(nursery, tmp_path):
    plain = [await start_worker(nursery, "none") for _ in range(2)]
    await check_chats_stay(nursery, [worker.url for worker in plain])
    fed = await start_worker(nursery, "zmq", block_size=32, kv_capacity_tokens=1536)
    await check_predictions(nursery, tmp_path, fed.url, fed.events, fed.replay)
