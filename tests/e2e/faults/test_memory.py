"""24 agents on eight engines without feeds keep their workers, whatever ends the daemon.

With `-s`, each test prints how many of the next turns hit their cache.
"""

import os
import signal
from contextlib import AsyncExitStack
from functools import partial
from random import Random

import pytest
import trio

from tests.support.client import document
from tests.support.cluster import start_worker
from tests.support.command import free_ports, has_ended
from tests.support.sim.engine import Fault
from tests.support.store import needs_redis
from tests.support.upgrades import daemon_with, upgrade
from tests.support.waiting import eventually

AGENTS, ENGINES, TOKENS = 24, 8, 6000


class Agents:
    def __init__(self):
        self.texts = [document(f"agent{number}", TOKENS) for number in range(AGENTS)]
        self._random = Random(1)

    async def turn(self, client, number, headers=None):
        self.texts[number] += document(f"step{self._random.random()}", 100)
        return await client.chat(self.texts[number], headers)

    async def turns(self, client):
        """All at once, and in a new order, which would deal them out anew."""
        replies = [None] * AGENTS

        async def take(number):
            replies[number] = await self.turn(client, number)

        async with trio.open_nursery() as nursery:
            for number in self._random.sample(range(AGENTS), AGENTS):
                nursery.start_soon(take, number)
        return replies


def hits(replies):
    count = sum(reply.cached_tokens > 0.9 * TOKENS for reply in replies)
    print(f"{count} of {len(replies)} turns hit")
    return count


class Site:
    def __init__(self, nursery, systemd, folder, workers):
        self.workers, self.file = workers, folder / "state" / "memory.bin"
        self._start, self._folder = partial(daemon_with, nursery, systemd), folder
        self._ports = {}

    def daemon(self, settings="", state="state"):
        urls, path = [worker.url for worker in self.workers], self._folder / f"{state}.toml"
        state_dir = "off" if state == "off" else self._folder / state
        path.write_text(f'worker_urls = {urls}\nstate_dir = "{state_dir}"\n{settings}')
        return self._start(path, self._ports.setdefault(state, free_ports(2)))


@pytest.fixture
async def site(nursery, manager, tmp_path):
    kinds = ["vllm", "sglang"] * (ENGINES // 2)
    workers = [await start_worker(nursery, "none", framework=kind) for kind in kinds]
    return Site(nursery, manager, tmp_path, workers)


async def first_turns(daemon):
    async def all_are_ready():
        workers = (await daemon.admin.get("/workers")).json["workers"]
        return [each["status"] for each in workers] == ["ready"] * ENGINES

    await eventually(all_are_ready)
    agents = Agents()
    replies = await agents.turns(daemon.client)
    assert len({reply.worker for reply in replies}) == ENGINES
    return agents, replies


async def stop(daemon):
    daemon.process.terminate()
    assert await daemon.wait() == 0


@pytest.mark.parametrize("settings", ["", "gateway_processes = 2"])
async def test_a_restart(site, settings):
    async with site.daemon(settings) as daemon:
        agents, _ = await first_turns(daemon)
        await stop(daemon)
    saved = site.file.read_bytes()
    assert b"agent" not in saved and b" line " not in saved
    assert site.file.stat().st_mode & 0o077 == 0
    async with site.daemon(settings) as daemon:
        assert hits(await agents.turns(daemon.client)) == AGENTS


@pytest.mark.parametrize("settings", ["", "gateway_processes = 2"])
async def test_an_upgrade_even_without_a_state_folder(site, manager, settings):
    async with site.daemon(settings, "off") as daemon:
        agents, _ = await first_turns(daemon)
        await upgrade(manager, daemon)
        await eventually(lambda: has_ended(daemon.process.pid), 60)
        assert hits(await agents.turns(daemon.client)) == AGENTS


async def test_what_the_old_daemon_books_after_an_upgrade_reaches_the_new(nursery, site, manager):
    release, replies = trio.Event(), []

    async def chat(name):
        replies.append(await daemon.client.chat(document(name, TOKENS)))

    async def one_is_queued():
        return b"warmroute_queued_requests 1" in (await daemon.admin.get("/metrics")).body

    async with site.daemon("max_concurrent_requests = 1", "off") as daemon:
        for worker in site.workers:
            worker.engine.faults.append(Fault(hold=release))
        nursery.start_soon(chat, "running")
        nursery.start_soon(chat, "queued")
        await eventually(one_is_queued)
        await upgrade(manager, daemon)
        release.set()
        await eventually(lambda: len(replies) == 2 and has_ended(daemon.process.pid), 60)
        await chat("running")
        await chat("queued")
    assert all(reply.predicted_tokens > 0.9 * TOKENS for reply in replies[2:])
    assert hits(replies[2:]) == 2


async def test_a_kill(site):
    async with site.daemon() as daemon:
        agents, _ = await first_turns(daemon)
        site.file.unlink(missing_ok=True)
        await eventually(site.file.exists, 60)
        os.kill(daemon.process.pid, signal.SIGKILL)
        await daemon.wait()
    async with site.daemon() as daemon:
        assert hits(await agents.turns(daemon.client)) == AGENTS


async def test_a_crash_of_the_selector(site):
    async with site.daemon(state="off") as daemon:
        agents, _ = await first_turns(daemon)
        assert (await daemon.admin.post("/supervisor/restart", {"name": "selector"})).status < 300
        assert hits(await agents.turns(daemon.client)) == AGENTS


async def test_engines_that_restarted_meanwhile_are_forgotten_and_sessions_are_not(site):
    session = {"x-session-id": "a secret name"}
    async with site.daemon('session_affinity = "hard"') as daemon:
        agents, first = await first_turns(daemon)
        home = (await agents.turn(daemon.client, 0, session)).worker
        await stop(daemon)
    assert b"secret" not in site.file.read_bytes()
    for worker in (restarted := site.workers[:2]):  # one of each kind
        await worker.server.stop()
        await worker.server.start()
    lost = [reply.worker in {worker.url for worker in restarted} for reply in first]
    async with site.daemon('session_affinity = "hard"') as daemon:
        replies = await agents.turns(daemon.client)
        assert {(await daemon.client.chat(f"{n}", session)).worker for n in range(4)} == {home}
    assert [reply.predicted_tokens == 0 for reply in replies] == lost
    assert hits(replies) == AGENTS - sum(lost)


@needs_redis
async def test_new_replicas_learn_from_running_ones_as_in_a_rolling_update(site, store):
    settings = f'cluster.url = "{store.url}"'
    async with site.daemon(settings, "first") as first:
        agents, _ = await first_turns(first)
        async with site.daemon(settings, "second") as second:
            await stop(first)
            async with site.daemon(settings, "off") as third:
                await stop(second)
                assert hits(await agents.turns(third.client)) == AGENTS


@needs_redis
@pytest.mark.parametrize("meanwhile", ["nothing", "a cold replica starts", "the store dies"])
async def test_a_replica_reads_its_file_if_no_other_knows_anything(site, store, meanwhile):
    settings = f'cluster.url = "{store.url}"'
    async with site.daemon(settings) as daemon:
        agents, _ = await first_turns(daemon)
        await stop(daemon)
    async with AsyncExitStack() as stack:
        if meanwhile == "a cold replica starts":
            await stack.enter_async_context(site.daemon(settings, "off"))
        elif meanwhile == "the store dies":
            store.kill()
        daemon = await stack.enter_async_context(site.daemon(settings))
        assert hits(await agents.turns(daemon.client)) == AGENTS
        assert "upkeep:memory" not in daemon.output


async def test_a_damaged_file_costs_a_cold_start_and_is_replaced(site):
    site.file.parent.mkdir()
    site.file.write_bytes(damage := Random(1).randbytes(4096))
    async with site.daemon() as daemon:
        await first_turns(daemon)
        await stop(daemon)
        assert daemon.output.count("memory file ignored") == 1
    assert site.file.read_bytes() != damage
