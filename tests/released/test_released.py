"""All that a284ae4 released still works. `record.py` made the fixtures by running it."""

import json
import os
import tomllib
from base64 import b64decode
from functools import partial
from pathlib import Path

import msgspec
import pytest
import trio
from msgspec.structs import replace
from trio_websocket import serve_websocket

from actors.cluster import ReplicaRoll
from actors.subscriber.feed import key_fingerprint
from messages.cluster import Bound, Closed, Opened, Prefilled, Summary
from messages.config import ClusterSettings, WorkerSpec
from messages.fleet import StoredWorker
from router.config.store import store_address
from router.storage.cluster.records import WorkerRecords
from router.storage.cluster.store import RedisStore
from router.storage.shared_key import SharedKey, load_shared_key
from router.storage.state_file import StateFile
from tests.e2e.test_plugins import install
from tests.released.declared import DECLARED, ROOT
from tests.released.observed import CHAT, observe, serving
from tests.released.record import ADDED, PROMPT, SHARED_KEY
from tests.support.client import document
from tests.support.cluster import Cluster, start_worker
from tests.support.replicas import replica, sees
from tests.support.store import Store, needs_redis
from tests.support.waiting import eventually

FIXTURES = Path(__file__).with_name("fixtures")
WRITTEN = json.loads((FIXTURES / "written.json").read_text())


def promised(name):
    return (FIXTURES / f"{name}.txt").read_text().splitlines()


def assert_kept(name, today):
    broken = [line for line in promised(name) if line not in today]
    assert not broken, "\n".join(["No longer true:", *broken])


@pytest.mark.parametrize("describe", DECLARED)
def test_what_it_declared(describe):
    assert_kept(describe.__name__, set(describe()))


@needs_redis
async def test_routes_headers_errors_fields_actors_and_metrics(nursery, tmp_path):
    with Store() as store:
        assert_kept("observed", await observe(nursery, tmp_path, store))


def test_codes_and_headers_that_take_a_fault_to_show_are_still_in_the_source():
    paths = [path for name in ("router", "actors") for path in (ROOT / name).rglob("*.py")]
    assert_kept("words", "".join(path.read_text() for path in paths))


async def test_its_plugin_example(nursery, tmp_path):
    project = tomllib.loads((FIXTURES / "plugin.toml").read_text())["project"]
    install(tmp_path, "thrifty", (FIXTURES / "plugin.py.txt").read_text(), project["entry-points"])
    large, small = [await start_worker(nursery, "none") for _ in range(2)]
    settings = (
        f'min_initial_workers = 2\n[[workers]]\nurl = "{large.url}"\nlabels = {{ price = "50" }}\n'
        f'[[workers]]\nurl = "{small.url}"\nlabels = {{ small = "yes" }}\n'
    )
    flags = ("--policy", "thrifty", "--small-max-tokens", 1000, "--classifier", "short_first")
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    router = serving(nursery, tmp_path / "warmroute.toml", settings, *flags, env=environment)
    async with router as (client, _):
        workers = [(await client.chat(document(n, n))).worker for n in (200, 800, 1500)]
        assert workers == [small.url, small.url, large.url]
        huge = await client.post(CHAT, client.chat_body("word " * 50_000))
        assert (huge.status, huge.json["error"]["code"]) == (400, "request_rejected")


async def test_its_state_file(tmp_path):
    (tmp_path / "workers.json").write_bytes((FIXTURES / "workers.json").read_bytes())
    spec = WorkerSpec(url=WRITTEN["plain"]["urls"][1], api_key="secret", **ADDED)
    assert await StateFile(tmp_path).load() == [StoredWorker(spec, draining=True)]


@pytest.fixture(params=["plain", "sealed"])
def cluster(request, tmp_path):
    """What a replica wrote, and its key."""
    (tmp_path / "key").write_text(SHARED_KEY)
    key = load_shared_key(str(tmp_path / "key")) if request.param == "sealed" else SharedKey()
    return WRITTEN[request.param], key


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


def test_its_batches(cluster):
    written, key = cluster
    replicas = ReplicaRoll(1, "today", key_fingerprint(key.seed))
    heard = [replicas.read(b64decode(message), 0.0) for message in written["messages"]]
    kinds = {type(item) for each in heard for item in each.batch.items}
    assert kinds >= {Opened, Prefilled, Closed, Summary, Bound}


@needs_redis
async def test_a_session_that_it_bound_stays_on_its_worker(nursery):
    written, workers = WRITTEN["plain"], [await start_worker(nursery, "none") for _ in range(2)]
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


async def test_its_feed_predicts_a_prompt_that_this_router_never_sent(nursery):
    async def bridge(request):
        connection = await request.accept()
        for message in WRITTEN["feed"]:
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
