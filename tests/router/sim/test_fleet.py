import json
import sys

from tests.support.client import Client
from tests.support.command import running
from tests.support.waiting import eventually


async def test_a_fleet_runs_as_a_process_and_prints_its_urls(nursery):
    settings = ['{"model": "a"}', '{"model": "b"}']
    command = [sys.executable, "-m", "router.sim", "--engines=3", "--feed=bridge", "--settings"]
    async with running(command + settings) as fleet:
        listings = await eventually(
            lambda: [line for line in fleet.output.splitlines() if line.startswith("{")]
        )
        workers = json.loads(listings[0])["workers"]
        cards = [await Client(nursery, worker["url"]).get("/v1/models") for worker in workers]
        assert [reply.json["data"][0]["id"] for reply in cards] == ["a", "b", "a"]
        assert all(worker["kv_events"].startswith("ws://") for worker in workers)
        fleet.process.terminate()
        assert await fleet.wait() == 0
