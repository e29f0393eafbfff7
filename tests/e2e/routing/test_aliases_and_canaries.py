import pytest
from msgspec.structs import replace

from messages.config import ModelSettings
from tests.support.browser import needs_chromium, open_browser
from tests.support.client import document
from tests.support.cluster import Cluster, start_cluster, start_worker
from tests.support.processes import total
from tests.support.sim.engine import Fault

V2 = "version=v2"
either_way = pytest.mark.parametrize("processes", [1, 2])


async def start_split(nursery, share, **config):
    old, new = [await start_worker(nursery, "none") for _ in range(2)]
    specs = old.spec, replace(new.spec, labels={"version": "v2"})
    models = {"sim": ModelSettings(shares={V2: share})}
    cluster = Cluster(nursery, [old, new], workers=specs, models=models, **config)
    await cluster.start_router()
    await cluster.settled()
    return cluster, new


@either_way
async def test_an_alias_is_listed_and_reaches_the_engine_as_its_model(nursery, processes):
    aliases = {"gpt-4o": "sim", "later": "absent"}
    cluster = await start_cluster(nursery, "bridge", aliases=aliases, gateway_processes=processes)
    client, engine = cluster.client, cluster.workers[0].engine
    assert [card["id"] for card in (await client.get("/v1/models")).json["data"]] == [
        "sim",
        "gpt-4o",
    ]
    assert (await client.get("/v1/models/gpt-4o")).json["id"] == "gpt-4o"

    for text in (document("short"), document("long", 30_000)):
        await client.chat(text)
        await cluster.settled()
        reply = await client.chat(text, model="gpt-4o", user="é")
        assert engine.received[-1].body == client.chat_body(text, user="é")
        assert reply.predicted_tokens == reply.cached_tokens > 0
    assert await total(cluster, "requests_total", model="sim", status="200") == 4

    chosen = await cluster.admin.post("/select", {"model_name": "gpt-4o", "token_ids": [1] * 40})
    assert chosen.json["model_name"] == "sim"
    refused = await client.post("/v1/chat/completions", client.chat_body("a", model="later"))
    assert (refused.status, refused.json["error"]["code"]) == (503, "no_available_workers")


@either_way
async def test_a_chat_keeps_its_side_as_it_grows(nursery, processes):
    cluster, canary = await start_split(nursery, 0.5, gateway_processes=processes)
    sides = []
    for number in range(12):
        asked = f"Question {number}"
        first = [{"role": "system", "content": document("rules", 500)}]
        wrapped = [{"type": "text", "text": asked, "cache_control": {"type": "ephemeral"}}]
        later = [
            {"role": "system", "content": "It is another day."},
            {"role": "user", "content": asked},
            {"role": "assistant", "content": "An answer"},
            {"role": "user", "content": document("pasted", 20_000 if number < 4 else 10)},
        ]
        chats = ([*first, {"role": "user", "content": wrapped}], later)
        [side] = {(await cluster.client.chat(chat)).worker == canary.url for chat in chats}
        sides.append(side)
    assert 0 < sum(sides) < 12
    await cluster.settled()
    assert await total(cluster, "side_attempts_total", side=V2, outcome="ok") == 2 * sum(sides)
    firsts = await total(cluster, "side_time_to_first_token_seconds_count", side="rest")
    assert firsts == 2 * sides.count(False)


async def test_a_stored_response_is_continued_where_it_is(nursery):
    cluster, canary = await start_split(nursery, 0.0, allow_pin_headers=True)
    body = {"model": "sim", "input": "a", "max_output_tokens": 2}
    first = await cluster.client.post("/v1/responses", body, {"x-warmroute-require-labels": V2})
    second = await cluster.client.post(
        "/v1/responses", body | {"previous_response_id": first.json["id"]}
    )
    assert first.worker == second.worker == canary.url


@needs_chromium
async def test_the_dashboard_shows_errors_that_retries_hid(nursery, tmp_path):
    cluster, canary = await start_split(nursery, 1.0)
    async with open_browser(tmp_path) as browser:
        await browser.go(cluster.daemon.admin_url)
        await browser.sees("#sides", V2)
        canary.engine.faults.append(Fault(status=500))
        replies = [await cluster.client.chat(f"Question {number}") for number in range(4)]
        assert [reply.worker == canary.url for reply in replies] == [False, True, True, True]
        await browser.sees("#sides", f"{V2}\n\t100%\t1\t4\t25%")
        await browser.sees("#sides", "rest\n\t0%\t1\t1\t0%")
        assert browser.complaints == []
