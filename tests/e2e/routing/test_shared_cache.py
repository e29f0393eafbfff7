"""Credit for a Mooncake store, which a stand-in plays."""

import json
import threading
from urllib.parse import unquote

import pytest
import trio

from actors.blockkeys import pack_tokens
from actors.runtime.snapshots import Published
from messages.config import Config, ModelSettings, SharedCache
from router.http.client import HttpClient
from router.http.server import HttpServer
from router.prompts.mooncake import Mooncake, key_suffixes, page_hashes
from tests.router.http.sockets import listen
from tests.support.cluster import start_cluster

TOKENS = list(range(160))


class Master:
    def __init__(self):
        self.keys, self.calls, self.fault = set(), [], None

    async def start(self, nursery, **settings):
        listeners, port = await listen()
        nursery.start_soon(HttpServer(self._handle, Published(Config())).serve, listeners)
        settings = {"page_size": 16, "timeout_secs": 10, **settings}
        self.settings = SharedCache(url=f"http://127.0.0.1:{port}", **settings)
        return self

    def hold(self, tokens, pages, suffixes=("_0_k", "_0_v")):
        hashes = page_hashes(pack_tokens(tokens), 16)
        prefix = self.settings.key_prefix
        self.keys |= {prefix + hashes[page].hex() + end for page in pages for end in suffixes}

    async def _handle(self, exchange):
        assert exchange.path == "/batch_query_keys"
        self.calls.append(keys := [*map(unquote, exchange.query.removeprefix("keys=").split(","))])
        if self.fault == "hang":
            await trio.sleep_forever()
        found = {"success": True, "data": {key: {"ok": True} for key in keys if key in self.keys}}
        status, body = self.fault or (200, json.dumps(found).encode())
        await exchange.respond(status, {}, body)


def reader():
    return Mooncake(HttpClient(Published(Config())))


def test_hashes_and_keys_are_sglangs():
    [page] = page_hashes(pack_tokens([1, 2, 3, 4, 5]), 4)
    assert page.hex() == "cf97adeedb59e05bfd73a2b4c2a8885708c4f4f70c84c64b27120e72ab733b72"
    pairs = page_hashes(pack_tokens([1, 2, 2, 3, 3, 4, 4, 5]), 4)
    assert page_hashes(pack_tokens([1, 2, 3, 4, 5]), 2, eagle=True) == pairs
    for layout, suffixes in [
        ({"tp_size": 2}, "_0_k _0_v _1_k _1_v"),
        ({"pp_size": 2}, "_0_0_k _0_0_v _0_1_k _0_1_v"),
        ({"mla": True, "tp_size": 8}, "__k"),
        ({"mla": True, "pp_size": 2}, "_0_k _1_k"),
    ]:
        assert key_suffixes(SharedCache(url="u", page_size=1, **layout)) == suffixes.split()


async def test_a_page_needs_all_of_its_keys(nursery):
    master = await Master().start(nursery, key_prefix="a b&c_")
    master.hold(TOKENS, [0, 1, 2, 5, 6])
    master.hold(TOKENS, [3], ["_0_k"])
    assert await reader().look_up(master.settings, pack_tokens(TOKENS)) == ((0, 48), (80, 112))


async def test_a_long_prompt_is_sampled(nursery):
    master, tokens = await Master().start(nursery), range(16 * 2048)
    master.hold(tokens, range(1003))
    assert await reader().look_up(master.settings, pack_tokens(tokens)) == ((0, 16_000),)
    assert [len(call) for call in master.calls] == [128] * 4


@pytest.mark.parametrize("fault", [(500, b""), (200, b'{"success":false}'), (200, b"<p>"), "hang"])
async def test_a_failure_is_counted_and_the_store_left_alone(nursery, fault):
    master, store = await Master().start(nursery, timeout_secs=0.2), reader()
    master.fault = fault
    for _ in range(2):
        assert await store.look_up(master.settings, pack_tokens(TOKENS)) == ()
    assert +store.lookups == {"failed": 1, "skipped": 1}


async def test_a_prompt_too_long_to_hash_in_time_is_not_held_against_the_store(
    nursery, monkeypatch
):
    master, store = await Master().start(nursery, timeout_secs=0.01), reader()
    done = threading.Event()
    monkeypatch.setattr("router.prompts.mooncake.page_hashes", lambda *_: done.wait(30))
    assert await store.look_up(master.settings, pack_tokens(TOKENS * 200)) == ()
    done.set()
    assert +store.lookups == {"skipped": 1} and not master.calls


@pytest.mark.parametrize(
    ("policy", "term"), [("fastest", "prefill"), ("kv_cost", "prefill_blocks")]
)
async def test_the_store_earns_credit_beyond_the_device(nursery, policy, term):
    master = await Master().start(nursery)
    models = {"sim": ModelSettings(shared_cache=master.settings)}
    engine = {"framework": "sglang"}
    cluster = await start_cluster(
        nursery, "zmq", "zmq", engine=engine, policy=policy, models=models
    )
    body = {"model": "sim", "prompt": TOKENS, "max_tokens": 1}
    await cluster.client.post("/v1/completions", body | {"prompt": TOKENS[:48]})
    await cluster.settled()

    async def costs(**fields):
        reply = await cluster.admin.post("/explain?route=/v1/completions", body | fields)
        return sorted(each["terms"][term] for each in reply.json["attempts"][0]["candidates"])

    warm, cold = await costs()
    master.hold(TOKENS, range(8))
    # The store's pages count half: the cold worker prefills 96 tokens' worth in place of 160.
    assert [cost / cold for cost in await costs()] == pytest.approx([0.45, 0.6], rel=0.1)
    assert warm / cold == pytest.approx(0.7, rel=0.1)
    scores = (await cluster.admin.post("/overlap_scores", {"token_ids": TOKENS})).json
    assert scores["shared_cache"] == {"enabled": True, "total_hit_blocks": 8, "ranges": [[0, 8]]}
    found = {(w["device_blocks"], w["shared_beyond_device_blocks"]) for w in scores["workers"]}
    assert found == {(3, 5), (0, 8)}

    asked = len(master.calls)
    await costs(cache_salt="s")
    assert len(master.calls) == asked
    master.fault = (500, b"")
    assert (await cluster.client.post("/v1/completions", body)).status == 200
    metrics = (await cluster.admin.get("/metrics")).body
    assert b'warmroute_shared_cache_lookups_total{result="failed"} 1.0' in metrics
    # Two lookups found nothing, two found 8 of 10 pages, and one failed.
    assert b'warmroute_shared_cache_hit_rate_bucket{le="0.7"} 2.0' in metrics
    assert b'warmroute_shared_cache_hit_rate_bucket{le="0.8"} 4.0' in metrics
    assert b"warmroute_shared_cache_lookup_seconds_count 5.0" in metrics
