"""SIGUSR2: a successor takes the ports, while the old daemon finishes its streams."""

import signal

import pytest
import trio

from router.sim.rank import SimRank
from tests.support.client import Client
from tests.support.cluster import start_worker
from tests.support.command import children_of, has_ended
from tests.support.sim.engine import Fault
from tests.support.systemd import hold_a_chat
from tests.support.upgrades import daemon_with, upgrade
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"
STREAMS, LONG = 200, 12


@pytest.fixture
def flowing(monkeypatch):
    """Until this is set, an answer of LONG tokens stops after its first."""
    event, progress = trio.Event(), SimRank.progress

    async def gated(rank, job, seen):
        if job.max_tokens == LONG and seen:
            await event.wait()
        return min(await progress(rank, job, seen), seen + 1)

    monkeypatch.setattr(SimRank, "progress", gated)
    return event


@pytest.mark.parametrize("processes", [1, 2])
async def test_open_streams_and_steady_traffic_lose_nothing(
    nursery, manager, tmp_path, flowing, processes
):
    worker = await start_worker(nursery, "none", speed=100)
    # The grace period is for stopping: it must not cut a stream here.
    settings = f"gateway_processes = {processes}\nshutdown_grace_period_secs = 0"
    (path := tmp_path / "warmroute.toml").write_text(f'worker_urls = ["{worker.url}"]\n{settings}')
    begun, ended, steady = [], [], []

    async def stream(client):
        async with client.open("POST", CHAT, client.chat_body("hi", max_tokens=LONG)) as reply:
            begun.append(await reply.read(events=1))
            await reply.read()
        await client.chat("The connection was promised keep-alive.")
        ended.append(reply.usage["completion_tokens"])

    async def keep_asking(client, headers):
        for _ in range(5000):
            steady.append(await client.chat("steady", headers))
            if len(ended) == STREAMS:
                return
            await trio.sleep(0.02)

    async with daemon_with(nursery, manager, path) as daemon:
        async with trio.open_nursery() as clients:
            for _ in range(STREAMS):
                clients.start_soon(stream, Client(nursery, daemon.client.url, timeout=150))
            for headers in ({}, {"connection": "close"}):
                clients.start_soon(keep_asking, Client(nursery, daemon.client.url), headers)
            await eventually(lambda: len(begun) == STREAMS)
            await upgrade(manager, daemon)
            before = len(steady)
            await eventually(lambda: len(steady) > before + 20)
            assert daemon.process.returncode is None and not ended
            # systemd gives a main process time to stop only if it has adopted that process.
            below = [daemon.process.pid, *children_of(daemon.process.pid)]
            assert not any(daemon.successors[0] in (pid, *children_of(pid)) for pid in below)
            flowing.set()
        assert ended == [LONG] * STREAMS
        assert await daemon.wait() == 0
        assert "STOPPING=1" not in manager.heard
        await manager.hears("WATCHDOG=1")
        await daemon.client.chat("hello")


async def test_workers_sessions_and_stored_responses_carry_over(nursery, manager, tmp_path):
    workers = [await start_worker(nursery, "none") for _ in range(4)]
    listed = f'worker_urls = ["{workers[0].url}", "{workers[1].url}"]'
    (path := tmp_path / "warmroute.toml").write_text(f'{listed}\npolicy = "round_robin"')
    async with daemon_with(nursery, manager, path) as daemon:
        client, admin = daemon.client, daemon.admin

        async def fleet():
            return {w["url"]: w["status"] for w in (await admin.get("/workers")).json["workers"]}

        async def is_fleet(*statuses):
            return await fleet() == dict(zip((w.url for w in workers), statuses, strict=True))

        async def sessions(names):
            return {x: (await client.chat("hi", {"x-session-id": x})).worker for x in names}

        async def respond():
            stored.append(await Client(nursery, client.url).post("/v1/responses", asked))

        async def ids():
            return {w["url"]: w["id"] for w in (await admin.get("/workers")).json["workers"]}

        for worker in (*workers[2:], workers[2]):  # it leaves a gap in the ids
            await admin.request("DELETE", f"/workers?url={worker.url}")
            await admin.post("/workers", {"url": worker.url})
        listed = (await admin.get("/workers")).json["workers"]
        [first] = (each["id"] for each in listed if each["url"] == workers[0].url)
        await admin.request("PATCH", f"/workers/{first}", {"draining": True})
        await eventually(lambda: is_fleet("draining", "ready", "ready", "ready"))
        placed, stored, asked = await sessions("abcde"), [], {"input": "a", "max_output_tokens": 2}
        await respond()
        release = trio.Event()  # one more is stored only after the upgrade, by the old daemon
        for worker in workers:
            worker.engine.faults.append(Fault(hold=release))
        nursery.start_soon(respond)
        await eventually(lambda: not all(worker.engine.faults for worker in workers))
        for worker in workers:
            worker.engine.faults.clear()

        await upgrade(manager, daemon)
        release.set()
        assert await daemon.wait() == 0
        await upgrade(manager, daemon)
        await eventually(lambda: has_ended(daemon.successors[0]))
        assert await is_fleet("draining", "ready", "ready", "ready")
        assert await ids() == {w.url: n for w, n in zip(workers, (1, 2, 5, 4), strict=True)}
        assert await sessions("edcba") == placed
        assert len(stored) == 2
        for made in stored * 3:
            found = await client.get(f"/v1/responses/{made.json['id']}")
            assert (found.status, found.worker) == (200, made.worker)


async def test_a_successor_that_fails_changes_nothing(nursery, manager, tmp_path):
    worker = await start_worker(nursery, "none")
    (path := tmp_path / "warmroute.toml").write_text(good := f'worker_urls = ["{worker.url}"]')
    async with daemon_with(nursery, manager, path) as daemon:
        finish = await hold_a_chat(nursery, daemon.client, worker)
        path.write_text("queue_sise = 1")
        daemon.process.send_signal(signal.SIGUSR2)
        await eventually(lambda: any("upgrade failed" in each for each in manager.heard))
        assert "queue_sise: unknown key" in daemon.output
        await finish()
        assert (await daemon.admin.request("PATCH", "/workers/1", {"labels": {}})).status == 200
        path.write_text(good)
        await upgrade(manager, daemon)
        assert await daemon.wait() == 0


async def test_edits_wait_for_an_upgrade_and_a_stop_ends_it(nursery, manager, tmp_path):
    worker = await start_worker(nursery, "none")
    (path := tmp_path / "warmroute.toml").write_text(f'worker_urls = ["{worker.url}"]')
    async with daemon_with(nursery, manager, path) as daemon:
        path.write_text("queue_size = 1")  # without a worker, the successor is never ready
        daemon.process.send_signal(signal.SIGUSR2)
        [successor] = await eventually(lambda: children_of(daemon.process.pid))
        refused = await daemon.admin.request("DELETE", "/workers/1")
        assert (refused.status, refused.json["error"]["code"]) == (503, "upgrading")
        await daemon.client.chat("hello")
        daemon.process.terminate()
        assert await daemon.wait() == 0
        await eventually(lambda: has_ended(successor))


async def test_sessions_carry_over_to_workers_that_a_slow_source_lists(nursery, manager, tmp_path):
    steady, late = [await start_worker(nursery, "none") for _ in range(2)]
    (listing := tmp_path / "workers.json").write_text(listed := f'["{late.url}"]')
    (path := tmp_path / "warmroute.toml").write_text(
        f'worker_urls = ["{steady.url}"]\npolicy = "round_robin"\nmin_initial_workers = 2\n'
        f'[[discovery]]\nfile = "{listing}"'
    )
    async with daemon_with(nursery, manager, path) as daemon:

        async def sessions(names):
            return {x: (await daemon.client.chat("hi", {"x-session-id": x})).worker for x in names}

        async def list_it_late():
            await eventually(lambda: daemon.output.count("discovery failed") == 2, 60)
            await eventually(lambda: daemon.output.count("worker ready") == 3)
            listing.write_text(listed)

        placed = await sessions("abcd")
        asked = {"input": "a", "max_output_tokens": 2}
        stored = [await daemon.client.post("/v1/responses", asked) for _ in range(2)]
        assert {each.worker for each in stored} == {steady.url, late.url}
        listing.unlink()
        nursery.start_soon(list_it_late)
        await upgrade(manager, daemon)
        assert await daemon.wait() == 0
        for made in stored:
            found = await daemon.client.get(f"/v1/responses/{made.json['id']}")
            assert (found.status, found.worker) == (200, made.worker)
        assert await sessions("dcba") == placed


async def test_a_second_upgrade_outlives_the_first_daemon(nursery, manager, tmp_path):
    worker = await start_worker(nursery, "none")
    (path := tmp_path / "warmroute.toml").write_text(f'worker_urls = ["{worker.url}"]')
    async with daemon_with(nursery, manager, path) as daemon:
        finish = await hold_a_chat(nursery, Client(nursery, daemon.client.url, timeout=90), worker)
        await upgrade(manager, daemon)
        release, stored = trio.Event(), []
        worker.engine.faults.append(Fault(hold=release))

        async def respond():
            client = Client(nursery, daemon.client.url, timeout=90)
            stored.append(
                await client.post("/v1/responses", {"input": "a", "max_output_tokens": 2})
            )

        nursery.start_soon(respond)
        await eventually(lambda: not worker.engine.faults)
        await upgrade(manager, daemon)
        await finish()
        assert await daemon.wait() == 0
        release.set()
        await eventually(lambda: stored and has_ended(daemon.successors[0]))
        last = Client(nursery, daemon.client.url)
        assert (await last.get(f"/v1/responses/{stored[0].json['id']}")).status == 200
