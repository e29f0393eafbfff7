"""A replica that takes its overlaps from another router."""

import json

import pytest
import trio
import trustme
from msgspec.structs import replace

from actors.runtime.replies import ask
from messages.config import ClusterSettings
from messages.supervision import RestartChild
from router.admin.dashboard.findings import findings
from router.admin.dashboard.survey import RouterSurvey
from router.commands.checks import check_fleet
from tests.support.client import document
from tests.support.cluster import start_cluster, start_worker
from tests.support.command import free_ports
from tests.support.faults import cause, metric
from tests.support.remote_index import TOKENS, in_use, start_replica
from tests.support.replicas import sees
from tests.support.status import status
from tests.support.waiting import eventually


async def finding(replica, expected):
    async def is_found():
        found = (await replica.admin.get("/remote_index")).json["findings"]
        return next((each for each in found if each["cause"] == expected), None)

    return await eventually(is_found)


async def problems_checked(replica, **changes):
    found = await check_fleet(replace(replica.core.config.value, **changes), passive=True)
    return [(each.level, each.cause) for each in found if each.level != "ok"]


async def explained(replica, reply):
    async def attempts():
        path = f"/explanations/{reply.headers['x-request-id']}"
        return (await replica.admin.get(path)).json.get("attempts")

    return (await eventually(attempts))[0]


@pytest.mark.parametrize("processes", [1, 2])
async def test_a_replica_predicts_exactly_what_it_never_sent(nursery, processes):
    index = await start_cluster(nursery, "bridge", "zmq", "bridge", engine={"ranks": 2}, **TOKENS)
    firsts = {name: await index.client.chat(document(name)) for name in "abcde"}
    await index.settled()
    replica = await start_replica(nursery, index, gateway_processes=processes)
    await in_use(replica)

    async def repeat(name):
        again = await replica.client.chat(document(name))
        assert again.worker == firsts[name].worker
        assert again.predicted_tokens == again.cached_tokens > 3000
        assert not (await explained(replica, again))["index_fallback"]

    async with trio.open_nursery() as together:
        for name in firsts:
            together.start_soon(repeat, name)
    assert not any(name.startswith("subscriber") for name in await replica.actors())
    assert await metric(replica, "remote_index_up") == 1
    assert await metric(replica, "approximated_requests_total") == 0

    # The index's columns shift, and the replica's actor starts afresh.
    gone = index.workers[0]
    await index.admin.request("DELETE", "/workers/1", headers={"authorization": "Bearer all"})
    assert gone.url in (await finding(replica, "index_lacks_workers"))["detail"]
    assert await metric(replica, "remote_index_lacking_workers") == 1
    kept = next(name for name in firsts if firsts[name].worker != gone.url)
    await repeat(kept)
    assert await ask(replica.core.supervisor, lambda r: RestartChild("remote_index", "drill", r))
    assert (await replica.client.chat(document(kept))).worker == firsts[kept].worker


async def test_without_it_the_replica_guesses_and_says_so_until_it_returns(nursery):
    (port,) = free_ports(1)
    index = await start_cluster(nursery, "bridge", "bridge", admin_port=port)
    replica = await start_replica(nursery, index)
    await in_use(replica)
    first = await replica.client.chat(document("a"))
    await index.router.stop()
    await finding(replica, "index_down")
    again = await replica.client.chat(document("a"))
    assert again.worker == first.worker and again.predicted_tokens > 3000
    assert (await explained(replica, again))["index_fallback"]
    assert await metric(replica, "remote_index_up") == 0
    assert await metric(replica, "approximated_requests_total", cause="remote_index") == 1
    code, output = await status("--url", replica.daemon.admin_url)
    assert code == 3 and "The remote index is not used" in output
    _, output = await status("--url", replica.daemon.admin_url, "--json")
    assert json.loads(output)["remote_index"]["state"] == "down"
    core = replica.core
    survey = RouterSurvey(
        at=0,
        config=core.config.value,
        fleet=core.fleet.value,
        workers=[],
        selector=None,
        supervisor=None,
        remote_index=core.remote_index.value,
    )
    assert "index_down" in [each.cause for each in findings(survey)]

    await index.start_router()
    await index.settled()
    await in_use(replica)
    back = await replica.client.chat(document("a"))
    assert back.predicted_tokens == back.cached_tokens > 3000
    assert (await status("--url", replica.daemon.admin_url))[0] == 0


async def test_the_wrong_token_key_port_or_a_loop_is_named(nursery, tmp_path):
    index = await start_cluster(nursery, "bridge", **TOKENS)
    (key := tmp_path / "key").write_text("k" * 32)
    (port,) = free_ports(1)
    for expected, config in {
        "index_unauthorised": {"indexer_token": "wrong"},
        "index_key_mismatch": {"shared_key_path": str(key)},
        "index_incompatible": {"indexer_url": index.daemon.url},
        "index_chained": {"admin_port": port, "indexer_url": f"http://127.0.0.1:{port}"},
    }.items():
        replica = await start_replica(nursery, index, **config)
        await finding(replica, expected)
        assert (await explained(replica, await replica.client.chat("hi")))["index_fallback"]
        assert await problems_checked(replica) == [("error", expected)]
        await replica.router.stop()


async def test_another_block_size_or_a_feed_that_is_down_there_degrades_the_worker(nursery):
    index = await start_cluster(nursery, "bridge", "bridge")
    resized, cut = index.workers
    for name in "ab":
        await index.client.chat(document(name))
    replica = await start_replica(nursery, index)
    path = f"/workers/{replica.registered(resized).id}"
    await replica.admin.request("PATCH", path, {"block_size": 32})
    await cut.bridge.stop()

    async def are_named():
        causes = [await cause(replica, worker) for worker in index.workers]
        assert causes == ["block_size_mismatch", "feed_down"]
        return True

    await eventually(are_named)


async def test_a_query_that_does_not_fit_is_refused(nursery):
    index = await start_cluster(nursery, "bridge")
    fingerprint = (await index.admin.get("/index/feeds")).json["key_fingerprint"]
    good = {"version": 1, "key_fingerprint": fingerprint, "prompts": [], "layouts": {}}
    for change, expected in [
        ({"prompts": [{"model": "other", "chains": {}}]}, 200),
        ({"prompts": [{"model": "sim", "chains": {"16": ""}}]}, 200),
        ({"version": 2}, 400),
        ({"key_fingerprint": "other"}, 409),
        ({"prompts": [{"model": "sim", "chains": {"16": "AAAA"}}]}, 400),
        ({"prompts": [{"model": "sim", "chains": {"16": "A" * 32 * 22000}}]}, 400),
        ({"prompts": [{"model": "sim", "chains": {}}] * 65}, 400),
    ]:
        assert (await index.admin.post("/index/overlaps", good | change)).status == expected


async def test_check_asks_the_index_for_the_feeds(nursery):
    index = await start_cluster(nursery, "bridge", **TOKENS)
    replica = await start_replica(nursery, index)
    found = await check_fleet(replica.core.config.value, passive=False)
    assert {each.level for each in found} == {"ok"}
    assert {"index", "cache", "tokens"} <= {each.title for each in found}
    unknown = replace((await start_worker(nursery)).spec, kv_events=None)
    assert await problems_checked(replica, workers=(unknown,)) == [
        ("warning", "index_lacks_workers")
    ]
    await index.router.stop()
    assert await problems_checked(replica) == [("error", "index_down")]


async def test_it_combines_with_tls_and_a_cluster(nursery, store, tmp_path):
    authority, both, ca = trustme.CA(), str(tmp_path / "both"), str(tmp_path / "ca")
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(both)
    tls = {"tls_cert_path": both, "tls_key_path": both}
    index = await start_cluster(nursery, "bridge", "bridge", **tls, **TOKENS)
    await finding(await start_replica(nursery, index), "index_down")  # it trusts no such authority
    shared = {"ca_cert_path": ca, "cluster": ClusterSettings(url=store.url)}
    one, other = [await start_replica(nursery, index, **shared) for _ in range(2)]
    for replica in (one, other):
        await in_use(replica)
        await sees(replica.admin, "live", "live")
    first = await one.client.chat(document("a"))
    await index.settled()
    again = await other.client.chat(document("a"))
    assert again.worker == first.worker and again.predicted_tokens == again.cached_tokens > 3000
    assert not (await explained(other, again))["index_fallback"]
