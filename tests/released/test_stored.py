"""What a284ae4 and ae8ee81 stored still opens. `record.py` wrote it by running them."""

import json
import re
from base64 import b64decode
from functools import partial

import msgspec
import pytest
import trio
from msgspec.structs import replace
from trio_websocket import serve_websocket

from actors.cluster import ReplicaRoll
from actors.subscriber.feed import key_fingerprint
from messages.cluster import Bound, Closed, Opened, Prefilled, Summary
from messages.config import ClusterSettings, WorkerSpec
from router.config.store import store_address
from router.storage.cluster.records import WorkerRecords
from router.storage.cluster.store import RedisStore
from router.storage.shared_key import SharedKey, load_shared_key
from tests.released import FIXTURES
from tests.released.programs import loaded, serving
from tests.released.record import ADDED, PROMPT, SHARED_KEY
from tests.support.cluster import Cluster, start_worker
from tests.support.command import warmroute
from tests.support.replicas import replica, sees
from tests.support.store import Store, needs_redis
from tests.support.waiting import eventually


@pytest.fixture(params=["a284ae4", "ae8ee81"])
def release(request):
    return FIXTURES / request.param


@pytest.fixture
def written(release):
    return json.loads((release / "written.json").read_text())


def test_its_example_configuration(release):
    assert loaded("--config", release / "warmroute.toml").workers


async def test_its_state_file(nursery, tmp_path, release, written):
    worker = await start_worker(nursery, "none")
    stored = (release / "workers.json").read_text()
    (tmp_path / "workers.json").write_text(stored.replace(written["plain"]["urls"][1], worker.url))
    other = await start_worker(nursery, "none")
    settings = f'state_dir = "{tmp_path}"\nworker_urls = ["{other.url}"]'
    async with serving(nursery, tmp_path, settings) as router:
        shown = (await router.admin.get(f"/workers?url={worker.url}")).json
    assert (shown["draining"], shown["secrets"]) == (True, ["api_key"])
    assert shown["spec"] == {"url": worker.url, **ADDED}


async def test_its_recorded_trace(tmp_path):
    trace = FIXTURES / "ae8ee81" / "trace.jsonl"
    command = warmroute("replay", "--trace", trace, "--policies", "fastest")
    done = await trio.run_process(command, capture_stdout=True, cwd=tmp_path)
    assert "3 requests of trace.jsonl" in done.stdout.decode()
    assert re.search(r"^fastest .* [1-9]\d\.\d% +0$", done.stdout.decode(), re.M), (
        "its prefixes are shared"
    )


async def test_sizing_says_what_its_recorded_trace_lacks(tmp_path):
    command = warmroute("replay", "--trace", FIXTURES / "ae8ee81/trace.jsonl", "--target-ttft", 1)
    said = (await trio.run_process(command, capture_stdout=True, cwd=tmp_path)).stdout.decode()
    assert "3 of 3 rows are of version 1, and lack their workers" in said
    assert re.search(r"Fewest workers .*: 1\. .* no real GPU", said)


@pytest.fixture(params=["plain", "sealed"])
def cluster(request, tmp_path, written):
    """What a replica wrote, and its key."""
    (tmp_path / "key").write_text(SHARED_KEY)
    key = load_shared_key(str(tmp_path / "key")) if request.param == "sealed" else SharedKey()
    return written[request.param], key


@needs_redis
async def test_its_workers_in_the_store(cluster):
    written, key = cluster
    with Store() as server:
        for url, record in written["records"].items():
            server.cli("HSET", written["key"], url, record)
        settings = ClusterSettings(url=server.url)
        store = RedisStore(store_address(settings), settings.namespace, key_fingerprint(key.seed))
        with trio.CancelScope() as connection:
            async with store.connect(None, 10):
                records = await store.read_workers()
                connection.cancel()
    drained, removed, added = (
        WorkerRecords(key.sealing).decode(records[url.encode()]) for url in written["urls"]
    )
    assert (drained.kind, drained.draining, removed.kind) == ("configured", True, "removed")
    secret = "secret" if key.sealing else None
    assert added.spec == WorkerSpec(url=written["urls"][2], api_key=secret, **ADDED)


def test_a_worker_is_stored_as_it_can_read_unless_a_newer_setting_is_given(written):
    """The state file, a hand-over and the store have one record, which takes no unknown field."""
    settings = (FIXTURES / "manual" / "settings.txt").read_text()
    known = set(re.findall(r"^workers\.(\w+)", settings, re.M))
    records = WorkerRecords(None)
    for record in written["plain"]["records"].values():
        worker = records.decode(record.encode())
        again = json.loads(records.encode(worker))
        assert again == json.loads(record) and again["spec"].keys() <= known
        stated = replace(worker, spec=replace(worker.spec, kv_host_capacity_tokens=0))
        assert records.decode(records.encode(stated)) == stated


def test_its_batches(cluster):
    written, key = cluster
    replicas = ReplicaRoll(1, "today", key_fingerprint(key.seed))
    heard = [replicas.read(b64decode(message), 0.0) for message in written["messages"]]
    kinds = {type(item) for each in heard for item in each.batch.items}
    assert kinds >= {Opened, Prefilled, Closed, Summary, Bound}


@needs_redis
async def test_a_session_that_it_bound_stays_on_its_worker(nursery, written):
    written, workers = written["plain"], [await start_worker(nursery, "none") for _ in range(2)]
    old, new = (msgspec.msgpack.encode(url) for url in (written["bound"], workers[1].url))
    with Store() as store:
        today = await replica(nursery, store.url, workers, policy="round_robin")
        await sees(today.admin, "live")
        for message in written["messages"]:
            command = ["redis-cli", "-p", str(store.port), "-x", "PUBLISH", written["channel"]]
            data = b64decode(message).replace(old, new)
            await trio.run_process(command, stdin=data, capture_stdout=True)
        await sees(today.admin, "live", "live")
        for _ in range(3):
            reply = await today.client.chat("Hello", {"x-session-id": "released"})
            assert reply.worker == workers[1].url


async def test_its_feed_predicts_a_prompt_that_this_router_never_sent(nursery, written):
    async def bridge(request):
        connection = await request.accept()
        for message in written["feed"]:
            await connection.send_message(b64decode(message))
        await trio.sleep_forever()

    server = await nursery.start(partial(serve_websocket, bridge, "127.0.0.1", 0, None))
    worker = await start_worker(nursery, "none")
    spec = replace(worker.spec, kv_events=f"ws://127.0.0.1:{server.port}")
    today = Cluster(nursery, [worker], workers=(spec,))
    await today.start_router()
    await today.settled()

    async def is_predicted():
        explained = await today.admin.post("/explain", today.client.chat_body(PROMPT))
        return explained.json["attempts"][0]["cached_tokens"] > 500

    await eventually(is_predicted)
