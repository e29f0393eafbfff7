"""`warmroute status` against a running router."""

import json

from msgspec.structs import replace

from tests.support.cluster import Cluster, start_cluster, start_worker
from tests.support.faults import cause
from tests.support.status import status
from tests.support.waiting import eventually


async def test_the_exit_status_follows_the_fleet(nursery):
    cluster = await start_cluster(nursery, "bridge", "none")
    url = ("--url", cluster.daemon.admin_url)
    code, output = await status(*url)
    assert (code, output.splitlines()[0]) == (0, "ok: 2 of 2 workers available, 0 requests open")
    rows = [line.split() for line in output.splitlines()]
    assert ["1", cluster.workers[0].url, "ready", "regular", "sim"] in [row[:5] for row in rows]
    assert ["load_tracker", "2/2", "0"] in [row[:3] for row in rows]

    await cluster.workers[0].bridge.stop()
    await eventually(lambda: cause(cluster, cluster.workers[0]))
    code, output = await status(*url, "--json")
    report = json.loads(output)
    assert (code, report["status"]) == (3, "impaired")
    assert report["workers"][0]["degraded"]["cause"] == "feed_down"
    assert "selector" in {actor["name"] for actor in report["actors"]}

    async def is_down():
        return not (await cluster.selector_status()).available_workers

    for worker in cluster.workers:
        await worker.server.stop()
    await eventually(is_down)
    code, output = await status(*url)
    assert code == 4 and " unhealthy: http://" in output

    code, output = await status("--url", cluster.daemon.url)
    assert code == 1 and "answered 404" in output
    code, output = await status(*url, "--ca-cert-path", "absent.pem")
    assert code == 2 and "cannot read absent.pem" in output
    await cluster.router.stop()
    code, output = await status(*url)
    assert code == 1 and "cannot connect" in output


async def test_the_token_comes_from_the_environment_or_the_file(nursery, tmp_path):
    cluster = await start_cluster(nursery, "none", admin_token="sesame")
    url = cluster.daemon.admin_url
    code, output = await status("--url", url)
    assert code == 1 and "WARMROUTE_ADMIN_TOKEN" in output
    assert (await status("--url", url, token="sesame"))[0] == 0
    path = tmp_path / "warmroute.toml"
    path.write_text(f'admin_port = {url.rpartition(":")[2]}\nadmin_token = "sesame"')
    assert (await status("--config", path))[0] == 0
    # The service's other secrets are not in an operator's shell, and a refused edit may be there.
    path.write_text(
        path.read_text().replace("sesame", "${UNSET}") + '\napi_key = "${UNSET}"\nx = 1'
    )
    assert (await status("--config", path, token="sesame"))[0] == 0


async def test_names_stay_text(nursery):
    worker = await start_worker(nursery, "none")
    spec = replace(worker.spec, models=("[red]a\x1b[2J\nb\x9b\u202e",))
    cluster = Cluster(nursery, [worker], workers=(spec,))
    await cluster.start_router()
    await cluster.settled()
    _, output = await status("--url", cluster.daemon.admin_url)
    assert r"[red]a\x1b[2J\nb\x9b\u202e" in output
    assert (await status("--url", cluster.daemon.admin_url, "--json"))[1].isascii()


async def test_one_fault_of_many_workers_takes_a_few_lines(nursery):
    cluster = await start_cluster(nursery, "none")
    for number in range(10):
        await cluster.admin.post("/workers", {"url": f"{cluster.workers[0].url}/absent/{number}"})
    code, output = await status("--url", cluster.daemon.admin_url)
    assert code == 3 and "10 workers are " in output
    assert output.partition("\n\n")[0].count("/absent/") <= 4
