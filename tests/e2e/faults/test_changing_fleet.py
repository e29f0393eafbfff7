"""Workers come and go, and the router restarts: identity, discovery and the shutdown delay."""

import json
from urllib.parse import quote

import pytest
import trio
from msgspec.structs import replace

from messages.config import DiscoverySettings
from tests.released import FIXTURES
from tests.support.cluster import Cluster, start_cluster, start_worker
from tests.support.command import warmroute
from tests.support.faults import CHAT, holding, metric
from tests.support.replicas import listed, replica, sees
from tests.support.status import status
from tests.support.store import Store, needs_redis
from tests.support.waiting import eventually

RELEASED_STATE = FIXTURES / "a284ae4" / "workers.json"


def write(path, *workers):
    path.write_text(json.dumps([{"url": worker.url} for worker in workers]))
    return DiscoverySettings(file=str(path))


async def edit(cluster, method, worker, body=b""):
    reply = await cluster.admin.request(method, f"/workers?url={quote(worker.url)}", body)
    assert reply.status == 200, reply
    return reply.json


async def sources(cluster, *states):
    async def check():
        found = (await cluster.admin.get("/discovery")).json["sources"]
        assert tuple(each["state"] for each in found) == states
        return found or True

    return await eventually(check)


async def test_a_url_names_one_worker_in_any_spelling(nursery):
    cluster = await start_cluster(nursery, "none", "none")
    first, second = cluster.workers
    assert (await cluster.admin.get(f"/workers?url={second.url.upper()}/v1/")).json["id"] == 2
    assert (await edit(cluster, "PATCH", second, {"draining": True}))["status"] == "draining"
    assert (await edit(cluster, "DELETE", second))["id"] == 2
    for query, code in [
        (f"?url={second.url}", 404),
        ("", 400),
        ("?url=", 400),
        (f"?url={first.url}&url={second.url}", 400),
    ]:
        assert (await cluster.admin.request("DELETE", f"/workers{query}")).status == code
    await listed(cluster.admin, "draining", {first.url: False})


async def test_ids_and_draining_survive_restarts_and_no_id_is_dealt_twice(nursery, tmp_path):
    a, b, found, added, last, new = [await start_worker(nursery, "none") for _ in range(6)]
    table = write(path := tmp_path / "found.json", found)
    cluster = Cluster(nursery, [a, b], state_dir=str(tmp_path), discovery=(table,))
    await cluster.start_router()
    await listed(cluster.admin, "id", {a.url: 1, b.url: 2, found.url: 3})
    for worker in (added, last):
        await cluster.admin.post("/workers", {"url": worker.url})
    for worker in (b, found, added):
        await edit(cluster, "PATCH", worker, {"draining": True})
    await edit(cluster, "DELETE", last)

    path.unlink()  # the source is down through two restarts
    cluster.config = replace(cluster.config, workers=(new.spec, b.spec))
    for _ in range(2):
        await cluster.restart_router()
        await listed(cluster.admin, "id", {new.url: 6, b.url: 2, added.url: 4})
    write(path, last, found)
    draining = {new.url: False, b.url: True, added.url: True, found.url: True, last.url: False}
    ids = await listed(cluster.admin, "draining", draining)
    assert (ids[found.url], ids[last.url]) == (3, 7)

    await edit(cluster, "PATCH", b, {"draining": False})
    await cluster.restart_router()
    assert await listed(cluster.admin, "draining", draining | {b.url: False}) == ids


async def test_the_first_releases_state_file_is_migrated(nursery, tmp_path):
    worker = await start_worker(nursery, "none")
    [stored] = json.loads(RELEASED_STATE.read_text())["workers"]
    written = RELEASED_STATE.read_text().replace(stored["spec"]["url"], worker.url)
    (tmp_path / "workers.json").write_text(written)
    cluster = Cluster(nursery, [], state_dir=str(tmp_path))
    for start in (cluster.start_router, cluster.restart_router):
        await start()
        shown = await edit(cluster, "GET", worker)
        assert (shown["id"], shown["draining"], shown["secrets"]) == (1, True, ["api_key"])
    assert json.loads((tmp_path / "workers.json").read_text())["version"] == 2


async def test_a_full_disk_stops_no_drain_and_is_reported(nursery, tmp_path, monkeypatch):
    def disk_full(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr("actors.registry._SAVE_AGAIN_SECS", 0.05)
    cluster = await start_cluster(nursery, "none", state_dir=str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr("router.storage.state_file.write_privately", disk_full)
        await edit(cluster, "PATCH", cluster.workers[0], {"draining": True})
        assert await metric(cluster, "state_file_unwritten") == 1
    await eventually(lambda: '"draining": true' in (tmp_path / "workers.json").read_text())


@pytest.mark.parametrize("processes", [1, 2])
async def test_a_worker_that_leaves_finishes_and_its_model_gets_503(nursery, tmp_path, processes):
    leaving, other = [await start_worker(nursery, "none", model=m) for m in ("sim", "other")]
    table = write(path := tmp_path / "workers.json", leaving, other)
    cluster = Cluster(
        nursery, [leaving, other], workers=(), discovery=(table,), gateway_processes=processes
    )
    await cluster.start_router()
    await cluster.settled()

    async def answers(model, code):
        reply = await cluster.client.post(CHAT, cluster.client.chat_body("hi", model=model))
        return reply.status == code

    async with holding(cluster) as send:
        await send(["It outlives its worker."])
        write(path, other)
        await listed(cluster.admin, "origin", {other.url: "file"})
        assert await answers("sim", 503) and await answers("never", 404)
    write(path, other, leaving)
    await eventually(lambda: answers("sim", 200))
    assert not cluster.core.fleet.value.departed


async def test_a_half_written_file_removes_nobody_and_is_reported(nursery, tmp_path):
    worker = await start_worker(nursery, "none")
    table = write(path := tmp_path / "workers.json", worker)
    cluster = Cluster(nursery, [worker], workers=(), discovery=(table,))
    await cluster.start_router()
    await cluster.settled()
    (config := tmp_path / "warmroute.toml").write_text(f'[[discovery]]\nfile = "{path}"')
    check = warmroute("check", "--config", config, "--passive")
    assert worker.url in (await trio.run_process(check, capture_stdout=True)).stdout.decode()

    path.write_text(path.read_text()[:10])
    await sources(cluster, "failing")
    code, output = await status("--url", cluster.daemon.admin_url)
    assert code == 3 and "half-written" in output
    assert await metric(cluster, "discovery_up", source="source:1") == 0
    assert await metric(cluster, "discovery_workers") == 1
    await cluster.client.chat("Still served.")
    write(path, worker)
    await sources(cluster, "live")
    assert await metric(cluster, "discovery_up") == 1
    assert (await cluster.actors())["source:1"].restarts == 0


async def test_sources_share_urls_and_follow_reloads(nursery, tmp_path):
    a, b, c = [await start_worker(nursery, "none") for _ in range(3)]
    first = write(path := tmp_path / "first.json", a, b)
    by_name = DiscoverySettings(dns=b.url.replace("127.0.0.1", "localhost"))
    cluster = Cluster(nursery, [a])
    await cluster.start_router()

    async def reload(*tables, **more):
        await cluster.daemon.reload(replace(cluster.config, discovery=tables, **more))

    await reload(first, by_name)
    ids = await listed(cluster.admin, "origin", {a.url: "config", b.url: "file"})
    await edit(cluster, "PATCH", b, {"labels": {"by": "hand"}})
    write(path, a, b, c)  # news of another worker undoes no edit
    await listed(cluster.admin, "labels", {a.url: {}, b.url: {"by": "hand"}, c.url: {}})
    write(path, a)
    assert await listed(cluster.admin, "origin", {a.url: "config", b.url: "dns"}) == ids

    await reload(by_name, replace(first, file=f"{path}.misspelt"), workers=())
    await sources(cluster, "live", "failing")
    assert await listed(cluster.admin, "origin", {a.url: "file", b.url: "dns"}) == ids
    await reload(replace(first, labels={"at": "{host}"}), workers=())
    await listed(cluster.admin, "labels", {a.url: {"at": "127.0.0.1"}})
    assert [name for name in await cluster.actors() if "source" in name] == ["source:1"]


@needs_redis
async def test_replicas_share_a_drain_which_ends_when_the_worker_leaves(nursery, tmp_path):
    worker = await start_worker(nursery, "none")
    table = write(path := tmp_path / "workers.json", worker)
    with Store() as store:
        replicas = [await replica(nursery, store.url, discovery=(table,)) for _ in range(2)]

        async def all_list(draining):
            for each in replicas:
                await listed(each.admin, "draining", draining)

        await sees(replicas[0].admin, "live", "live")
        await all_list({worker.url: False})
        await edit(replicas[0], "PATCH", worker, {"draining": True})
        await all_list({worker.url: True})
        write(path)
        await all_list({})
        write(path, worker)
        await all_list({worker.url: False})


@pytest.mark.parametrize("processes", [1, 2])
async def test_in_the_shutdown_delay_it_is_unready_but_serves(nursery, processes):
    settings = {"shutdown_delay_secs": 600, "gateway_processes": processes}
    cluster = await start_cluster(nursery, "none", **settings)

    async def is_unready():
        return (await cluster.client.get("/readiness")).status == 503

    assert not await is_unready()
    nursery.start_soon(cluster.daemon.drain)
    await eventually(is_unready)
    for _ in range(4):
        assert (await cluster.client.chat("hi")).headers["connection"] == "close"
        assert await is_unready() and (await cluster.client.get("/health")).status == 200
