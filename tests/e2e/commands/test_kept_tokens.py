"""What a worker keeps is shown beside its nominal capacity, and its host tier can be stated."""

import json

import trio
from msgspec.structs import replace

from actors.selector import status
from tests.released.programs import serving
from tests.support.cluster import start_cluster, start_worker
from tests.support.command import warmroute
from tests.support.waiting import eventually

HOST = "kv_host_capacity_tokens"


async def test_it_is_in_the_api_the_status_and_the_metrics(nursery, monkeypatch):
    cluster = await start_cluster(nursery, "none", metrics_by_worker=True)
    await cluster.client.chat("Hello")
    loads = status._worker_loads

    def learned(*arguments):
        return {n: replace(each, kept_tokens=345678) for n, each in loads(*arguments).items()}

    monkeypatch.setattr(status, "_worker_loads", learned)
    [shown] = (await cluster.admin.get("/workers")).json["workers"]
    assert (shown["kv_capacity_tokens"], shown["kept_tokens"]) == (131072, 345678)
    metrics = (await cluster.admin.get("/metrics")).body.decode()
    for name, tokens in (("kv_capacity", 131072), ("kept", 345678)):
        assert f'warmroute_worker_{name}_tokens{{worker="{shown["url"]}"}} {tokens}' in metrics
    command = warmroute("status", "--url", cluster.daemon.admin_url)
    printed = " ".join(
        (await trio.run_process(command, capture_stdout=True)).stdout.decode().split()
    )
    assert "CAPACITY KEPT" in printed and "131072 345678" in printed.replace(",", "")


async def test_a_host_tier_is_stated_wherever_a_worker_is(nursery, tmp_path):
    listed, found, own, added = [(await start_worker(nursery, "none")).url for _ in range(4)]
    (tmp_path / "found.json").write_text(json.dumps([{"url": found}, {"url": own, HOST: 0}]))
    settings = f"""state_dir = "{tmp_path}"
        workers = [{{url = "{listed}", {HOST} = 100}}]
        discovery = [{{file = "{tmp_path / "found.json"}", {HOST} = 200}}]"""

    async def has_all(router):
        workers = (await router.admin.get("/workers")).json["workers"]
        stated = {each["url"]: each["spec"].get(HOST) for each in workers}
        assert stated == {listed: 100, found: 200, own: 0, added: 0}
        return True

    async with serving(nursery, tmp_path, settings) as router:
        assert (await router.admin.post("/workers", {"url": added, HOST: -1})).status == 400
        assert (await router.admin.post("/workers", {"url": added, HOST: 300})).status == 201
        await router.admin.request("PATCH", f"/workers?url={added}", {HOST: 0})
        await eventually(lambda: has_all(router))
    async with serving(nursery, tmp_path, settings) as router:
        await eventually(lambda: has_all(router))
        await router.admin.request("PATCH", f"/workers?url={added}", {HOST: None})
    assert HOST not in (tmp_path / "workers.json").read_text()
