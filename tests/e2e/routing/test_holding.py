"""Cold prompts wait for room in the cache, and the operator sees it."""

import json

import pytest

from tests.support.client import document
from tests.support.cluster import start_cluster
from tests.support.faults import CHAT, metric
from tests.support.pressure import (
    CONTEXT_TOKENS,
    finish,
    held_turn,
    start_crowded_cluster,
    take_turn,
)
from tests.support.status import status
from tests.support.waiting import eventually


def reached_engine(cluster, request_id):
    received = cluster.workers[0].engine.received
    return request_id in [request.headers.get("x-request-id") for request in received]


async def explained(cluster, request_id):
    reply = await cluster.admin.get(f"/explanations/{request_id}")
    assert reply.status == 200, reply
    return reply.json


@pytest.mark.parametrize(("stream", "feed"), [(True, "none"), (False, "none"), (True, "bridge")])
async def test_a_cold_prompt_waits_until_a_context_is_finished(nursery, monkeypatch, stream, feed):
    cluster = await start_crowded_cluster(nursery, monkeypatch, feed)
    async with held_turn(cluster, "cold", stream=stream) as replies:
        for name in "ab":
            assert (await take_turn(cluster, name)).cached_tokens > 0.99 * CONTEXT_TOKENS
        await cluster.client.chat("A short prompt passes too.")
        assert not reached_engine(cluster, "cold")
        await finish(cluster, "a")
        await finish(cluster, "b")
        [reply] = await eventually(lambda: replies)
    assert (reply.streamed, reply.text) == (stream, " sim" * 4)
    assert await metric(cluster, "cache_holds_total", outcome="room") == 1
    assert await metric(cluster, "held_requests") == await metric(cluster, "workers_needed") == 0
    explanation = await explained(cluster, "cold")
    [attempt] = explanation["attempts"]
    assert (attempt["held_for"], explanation["waiting"]) == ("cache_pressure", None)


@pytest.mark.parametrize("stream", [True, False])
async def test_at_the_end_of_a_set_wait_it_is_sent(nursery, monkeypatch, stream):
    cluster = await start_crowded_cluster(nursery, monkeypatch, cache_wait_secs=0.2)
    await take_turn(cluster, "cold", {"x-request-id": "cold"}, stream=stream)
    [attempt] = (await explained(cluster, "cold"))["attempts"]
    assert attempt["held_for"] == "cache_pressure" and attempt["queued_secs"] >= 0.2
    assert await metric(cluster, "cache_holds_total", outcome="deadline") == 1


async def test_a_client_that_leaves_is_dropped(nursery, monkeypatch):
    cluster = await start_crowded_cluster(nursery, monkeypatch)
    async with held_turn(cluster, "cold"):
        assert await metric(cluster, "held_requests") == 1
    await eventually(lambda: metric(cluster, "cache_holds_total", outcome="client_left"))
    await finish(cluster, "a")
    await cluster.settled()
    assert not reached_engine(cluster, "cold")


async def test_an_impatient_client_cannot_jump_the_hold(nursery, monkeypatch):
    cluster = await start_crowded_cluster(nursery, monkeypatch)
    body = cluster.client.chat_body(document("cold", CONTEXT_TOKENS))
    headers = {"x-request-id": "cold", "x-warmroute-max-wait-secs": "0.2"}
    reply = await cluster.client.post(CHAT, body, headers)
    assert reply.json["error"]["code"] == "queue_timeout"
    assert not reached_engine(cluster, "cold")
    [attempt] = (await explained(cluster, "cold"))["attempts"]
    assert (attempt["basis"], attempt["held_for"]) == ("queue_timeout", "cache_pressure")
    assert await metric(cluster, "cache_holds_total", outcome="refused") == 1


async def test_a_prompt_that_finds_the_line_full_is_refused(nursery, monkeypatch):
    cluster = await start_crowded_cluster(nursery, monkeypatch, queue_size=1)
    body = cluster.client.chat_body(document("late", CONTEXT_TOKENS))
    async with held_turn(cluster, "cold"):
        reply = await cluster.client.post(CHAT, body, {"x-request-id": "late"})
        assert (reply.status, reply.json["error"]["code"]) == (429, "queue_full")
        await take_turn(cluster, "a")
        assert await metric(cluster, "held_requests") == 1
    assert not reached_engine(cluster, "late")


async def test_metrics_explanations_and_status_show_who_is_held(nursery, monkeypatch):
    cluster = await start_crowded_cluster(nursery, monkeypatch)
    async with held_turn(cluster, "secret-name", "cold") as replies:
        names = ("held_requests", "workers_needed", "kv_capacity_tokens", "working_set_tokens")
        *counts, capacity, needed = [await metric(cluster, name, model="sim") for name in names]
        assert (counts, capacity) == ([1, 1], 13_600)
        assert capacity < needed < 3.1 * CONTEXT_TOKENS

        explanation = await explained(cluster, "cold")
        waiting = explanation["waiting"]
        assert (explanation["attempts"], waiting["reason"]) == ([], "cache_pressure")
        assert explanation["pressure"]["working_set_tokens"] > capacity
        assert waiting["session"] and "secret-name" not in json.dumps(explanation)

        code, output = await status("--url", cluster.daemon.admin_url)
        assert code == 0 and "1 cold prompt is held for sim" in output
        assert "Add about 1 more worker to" in output
        assert ["cold", "sim", waiting["session"]] in [
            row.split()[:3] for row in output.split("\n")
        ]

        await finish(cluster, "a")
        await finish(cluster, "b")
        await eventually(lambda: replies)
    assert (await explained(cluster, "cold"))["attempts"][0]["session"] == waiting["session"]


async def test_a_head_that_keeps_changing_is_counted(nursery):
    cluster = await start_cluster(nursery, "none")
    for second in range(20):
        await cluster.client.chat(f"It is 09:00:{second:02}.\n{'Be brief. ' * 200}")
    assert await metric(cluster, "changing_head_requests_total", cause="other") == 5
