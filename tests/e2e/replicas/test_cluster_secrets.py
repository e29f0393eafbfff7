"""Passwords, TLS and keyed hashes among replicas, over a real redis-server."""

from contextlib import AsyncExitStack

import pytest
import trustme
from msgspec.structs import replace

from router.bridge import BridgeSettings, run_bridge
from tests.support.client import document
from tests.support.replicas import (
    listed,
    long_stream,
    process,
    replica,
    sees,
    start_worker,
    store_down,
)
from tests.support.store import Store, needs_redis
from tests.support.waiting import eventually

pytestmark = needs_redis

PASSWORD = "s3cret/p@ss"


@pytest.mark.parametrize("given", ["setting", "url", "wrong", "none"])
async def test_a_password_is_used_and_never_shown(nursery, given):
    with Store("--requirepass", PASSWORD) as store:
        flags = ["--cluster-password", PASSWORD] if given == "setting" else []
        credentials = {"url": ":s3cret%2Fp%40ss@", "wrong": "default:s3cret-not@"}.get(given, "")
        store.url = store.url.replace("//", f"//{credentials}")
        async with AsyncExitStack() as stack:
            workers = [await start_worker(nursery, "none")]
            a = await process(stack, nursery, store, workers, "--log-level", "debug", *flags)
            await a.ready(a.client)
            if given in ("wrong", "none"):
                await store_down(a.admin, "password")
            else:
                await sees(a.admin, "live")
            await a.client.chat("Either way")
            pages = [(await a.admin.get(path)).body for path in ("/cluster", "/supervisor")]
            assert "s3cret" not in a.output + b"".join(pages).decode()


@pytest.mark.parametrize(("name", "trusted"), [("127.0.0.1", 1), ("127.0.0.1", 0), ("other", 1)])
async def test_tls_checks_the_authority_and_the_name(nursery, tmp_path, name, trusted):
    authority, ca, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "store.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(pem)
    options = ("--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no")
    with Store(*options, tls=True) as store:
        a = await replica(nursery, store.url, ca_cert_path=str(ca) if trusted else None)
        if trusted and name != "other":
            await sees(a.admin, "live")
        else:
            await store_down(a.admin, "certificate verify failed")


async def test_other_keys_namespaces_and_garbage_are_not_mixed_in(nursery, store, key):
    workers = [await start_worker(nursery, "none")]
    plain = await replica(nursery, store.url, workers)
    keyed = await replica(nursery, store.url, workers, shared_key_path=key)
    apart = await replica(nursery, store.url, workers, {"namespace": "other"})
    elsewhere = await replica(nursery, f"{store.url}/1", workers)
    await plain.admin.post("/workers", {"url": (await start_worker(nursery, "none")).url})
    await plain.admin.request("PATCH", "/workers/2", {"draining": True})
    name = await eventually(lambda: store.cli("KEYS", "*"))
    store.cli("HSET", name, "stray", "value")
    store.cli("PUBLISH", name, "")
    async with long_stream(plain.client):
        for each in (plain, keyed):
            assert (await sees(each.admin, "live", "key_mismatch"))["skipped_messages"]
        store.cli("PUBLISH", "other:0:replicas", "garbage")
        await eventually(lambda: apart.core.cluster.value.skipped_messages == 1)
        await eventually(lambda: plain.core.cluster.value.unreadable_workers == 1)
        for each in (apart, elsewhere):
            await sees(each.admin, "live")
        for each in (keyed, apart, elsewhere):
            await listed(each.admin, "in_flight", {workers[0].url: 0})


@pytest.mark.parametrize("feed", ["keyed bridge", "zmq", "plain bridge"])
async def test_keyed_hashes_route_exactly_unless_the_bridge_lacks_the_key(
    nursery, store, key, feed
):
    worker = await start_worker(nursery, "bridge" if feed == "plain bridge" else "zmq")
    spec = worker.spec
    if feed == "keyed bridge":
        settings = BridgeSettings(
            source=worker.events, replay=worker.replay, port=0, shared_key_path=key
        )
        port = await nursery.start(run_bridge, settings)
        spec = replace(spec, kv_events=f"ws://127.0.0.1:{port}", kv_replay=None)
    a = await replica(nursery, store.url, shared_key_path=key)
    await a.daemon.reload(replace(a.config, workers=(spec,)))
    if feed == "plain bridge":
        await listed(a.admin, "status", {worker.url: "degraded"})
        assert "shared_key_path" in (await a.admin.get("/workers/1")).json["degraded"]["detail"]
        return
    await listed(a.admin, "feed_trusted", {worker.url: True})

    async def predicted():
        return (await a.client.chat(document("a"))).predicted_tokens > 3000

    await eventually(predicted)
    (indexed,) = (await a._indexed()).values()
    assert indexed and indexed.isdisjoint(worker.engine.ranks[0].scheduler.cache)
