import json
from datetime import UTC, datetime

import pytest
import trio
from msgspec.structs import replace

from messages.config import ClientKey
from router.config.convert import ConfigError
from tests.router.gateway import rig
from tests.support.client import Client, document
from tests.support.cluster import start_cluster
from tests.support.processes import total
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"
KEY = {"authorization": "Bearer the-secret"}


async def lines(path, count):
    def read():
        found = [json.loads(line) for line in path.read_text().splitlines()]
        assert len(found) == count, found
        return {line["id"]: line for line in found}

    return await eventually(lambda: path.exists() and read())


def named(name):
    return KEY | {"x-request-id": name}


def has(line, **fields):
    return {name: line[name] for name in fields} == fields


@pytest.mark.parametrize("processes", [1, 2])
async def test_every_request_but_a_probe_gets_a_line(nursery, tmp_path, processes):
    path, keys = tmp_path / "access.jsonl", (ClientKey(name="team", key="the-secret"),)
    settings = {"access_log": str(path), "client_keys": keys, "gateway_processes": processes}
    cluster = await start_cluster(nursery, "bridge", **settings)
    client, other = cluster.client, Client(nursery, cluster.daemon.url)
    await client.get("/health")
    await other.get("/readiness")
    await client.chat(document("private"), named("cold"), stream=False)
    await cluster.settled()
    warm = await other.chat(document("private"), named("warm"))
    await client.post(CHAT, {}, {"x-request-id": "keyless"})
    await client.post(CHAT, {"model": "absent"}, named("unknown"))
    await client.get("/v1/models", named("list"))
    await client.get("/v1/models", {"x-long": "x" * 70_000})
    endless = client.chat_body("Go on", max_tokens=50_000)
    async with client.open("POST", CHAT, endless, named("left")) as reply:
        await reply.read(events=5)

    found = await lines(path, 7)
    assert "private" not in path.read_text() and "the-secret" not in path.read_text()
    line, prompt = found["warm"], warm.usage["prompt_tokens"]
    assert has(line, key="team", route=CHAT, model="sim", status=200, error=None, streamed=True)
    assert has(line, worker=warm.worker, attempts=1, queue_secs=0, estimated=False)
    assert has(line, prompt_tokens=prompt, predicted_prompt_tokens=prompt, completion_tokens=4)
    assert line["cached_tokens"] == line["predicted_cached_tokens"] == warm.cached_tokens > 3000
    assert 0 < line["first_token_secs"] <= line["duration_secs"]
    assert 0 < (datetime.now(UTC) - datetime.fromisoformat(line["time"])).total_seconds() < 60
    assert has(found["cold"], cached_tokens=0, completion_tokens=4, first_token_secs=None)
    assert has(found["keyless"], status=401, error="invalid_api_key", key=None, attempts=0)
    assert has(found["unknown"], status=404, error="model_not_found", prompt_tokens=None)
    assert has(found["list"], status=200, error=None, route="/v1/models", method="GET")
    assert has(found["left"], status=200, error="client_left", estimated=True)
    assert found["left"]["completion_tokens"] >= 4
    assert any(line["status"] == 431 for line in found.values())


async def test_a_line_tells_of_retries_a_wait_and_a_broken_stream(tmp_path):
    path, go_on = tmp_path / "access.jsonl", trio.Event()
    scripts = [rig.replies(503), rig.streams(rig.TOKEN, go_on, end=False), rig.replies(400)]
    worker = rig.Worker(lambda exchange: scripts.pop(0)(exchange))
    async with rig.running(worker, access_log=str(path), max_concurrent_requests=1) as router:
        router.nursery.start_soon(lambda: router.post(headers=named("first"), stream=True))
        await eventually(lambda: len(scripts) == 1)
        router.nursery.start_soon(lambda: router.post(headers=named("second")))
        await router.until_selector(lambda status: status.queued == 1)
        await trio.sleep(0.1)
        go_on.set()
        found = await lines(path, 2)
    assert has(found["first"], attempts=2, status=200, error="worker_failed", completion_tokens=1)
    assert has(found["second"], attempts=1, status=400, error=None, prompt_tokens=None)
    assert 0.05 < found["second"]["queue_secs"] < found["second"]["duration_secs"]


async def test_a_full_disk_costs_only_lines_and_a_reload_moves_the_log(nursery, tmp_path):
    (path := tmp_path / "access.jsonl").symlink_to("/dev/full")
    cluster = await start_cluster(nursery, "none", access_log=str(path), gateway_processes=2)
    for _ in range(3):
        await cluster.client.chat("hi")

    async def all_counted():
        return await total(cluster, "access_log_lines_dropped_total") == 3

    await eventually(all_counted)
    path.unlink()
    await cluster.client.chat("hi")
    await lines(path, 1)

    with pytest.raises(ConfigError, match="cannot be written: No such file"):
        await cluster.daemon.reload(replace(cluster.config, access_log=str(tmp_path / "a" / "b")))
    await cluster.daemon.reload(replace(cluster.config, access_log=str(tmp_path / "moved")))

    async def moved():
        await cluster.client.chat("hi")
        return (tmp_path / "moved").read_text()

    await eventually(moved)
