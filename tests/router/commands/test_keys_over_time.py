"""What reloads, restarts and upgrades do to keys, to what they own and to what they owe."""

import os
import re
import signal
from functools import partial

import pytest
import trio

from tests.support.client import Client, document
from tests.support.cluster import start_worker
from tests.support.command import free_ports, has_ended, warmroute
from tests.support.sim.engine import Fault
from tests.support.upgrades import daemon_with, upgrade, upgraded
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"
A, B, ADMIN = ({"authorization": f"Bearer secret-{name}"} for name in ("a", "b", "admin"))
KEY_A = '[[client_keys]]\nname = "a"\nkey = "secret-a"\n'
KEY_B = '[[client_keys]]\nname = "b"\nkey = "secret-b"\n'
LIMITED_B = KEY_B + "tokens_per_minute = 600\n"


class Site:
    """Two workers, and a configuration that lists them."""

    def __init__(self, nursery, manager, folder, workers):
        self.workers, self.path = workers, folder / "warmroute.toml"
        self.daemon = partial(daemon_with, nursery, manager, self.path, free_ports(2))
        self._nursery, self._manager = nursery, manager

    def write(self, text):
        urls = [worker.url for worker in self.workers]
        head = f'worker_urls = {urls}\nmin_initial_workers = 2\npolicy = "round_robin"\n'
        self.path.write_text(head + text)

    async def reload(self, daemon):
        os.kill([daemon.process.pid, *daemon.successors][-1], signal.SIGHUP)
        await self._manager.hears("RELOADING=1")
        await self._manager.hears("READY=1")

    async def hold(self, client, path, body, key):
        """Start a request that its engine holds. The result lets it go, and gives the reply."""
        release, replies = trio.Event(), []
        for worker in self.workers:
            worker.engine.faults.append(Fault(hold=release))

        async def post():
            replies.append(await client.post(path, body, key))

        async def finish():
            release.set()
            return (await eventually(lambda: replies))[0]

        self._nursery.start_soon(post)
        await eventually(lambda: not all(worker.engine.faults for worker in self.workers))
        for worker in self.workers:
            worker.engine.faults.clear()
        return finish

    def newcomer(self, daemon):
        return Client(self._nursery, daemon.client.url, timeout=120)

    async def status_of(self, daemon, key):
        return (await self.newcomer(daemon).get("/v1/models", key)).status


@pytest.fixture
async def site(nursery, manager, tmp_path):
    return Site(nursery, manager, tmp_path, [await start_worker(nursery, "none") for _ in range(2)])


def response(**fields):
    return {"model": "sim", "input": "a", "max_output_tokens": 2, **fields}


async def assert_only_a_has(client, made):
    path, then = f"/v1/responses/{made.json['id']}", response(previous_response_id=made.json["id"])
    for _ in range(2):  # round robin would go to the other worker
        for reply in (await client.get(path, A), await client.post("/v1/responses", then, A)):
            assert (reply.status, reply.worker) == (200, made.worker)
    for reply in (await client.get(path, B), await client.post("/v1/responses", then, B)):
        assert reply.status == 404 and "x-warmroute-worker" not in reply.headers


async def prompt_tokens(nursery, daemon, key):
    metrics = (await Client(nursery, daemon.admin.url).get("/metrics")).body.decode()
    found = re.search(
        rf'^warmroute_tokens_total{{key="{key}",kind="prompt".*}} (.*)', metrics, re.M
    )
    return float(found[1]) if found else 0


async def test_a_restart_keeps_owners_debts_workers_and_drains_unasked(site, state_home):
    site.write('admin_token = "secret-admin"\n' + KEY_A + LIMITED_B)
    async with site.daemon() as daemon:
        first = await daemon.client.post("/v1/responses", response(), A)
        await daemon.client.chat(document("long"), B)
        added = await daemon.admin.post("/workers", {"url": "http://127.0.0.1:1"}, ADMIN)
        await daemon.admin.request(
            "PATCH", f"/workers/{added.json['id']}", {"draining": True}, ADMIN
        )
        daemon.process.terminate()
        assert await daemon.wait() == 0
    async with site.daemon() as daemon:
        assert (await daemon.client.post(CHAT, daemon.client.chat_body("hi"), B)).status == 429
        kept = (await daemon.admin.get(f"/workers/{added.json['id']}", ADMIN)).json
        assert (kept["url"], kept["draining"]) == ("http://127.0.0.1:1", True)
        [ledger] = state_home.glob("warmroute/*/ledger.sqlite3")
        written = ledger.read_bytes()
        second = await daemon.client.post("/v1/responses", response(), A)
        await eventually(lambda: ledger.read_bytes() != written)
        await eventually(lambda: not list(ledger.parent.glob("*-journal")))
    site.write(KEY_A + KEY_B)
    async with site.daemon() as daemon:  # the last one was killed
        for made in (first, second):
            await assert_only_a_has(daemon.client, made)


async def test_a_forgotten_response_is_nobodys_unless_there_is_one_key(site):
    site.write('state_dir = "off"\n' + KEY_A + KEY_B)
    async with site.daemon() as daemon:
        made = await daemon.client.post("/v1/responses", response(), A)
    then = response(previous_response_id=made.json["id"])
    async with site.daemon() as daemon:
        for key in (A, B):
            refused = await daemon.client.post("/v1/responses", then, key)
            assert refused.status == 404 and "x-warmroute-worker" not in refused.headers
        site.write('state_dir = "off"\n' + KEY_A)
        await site.reload(daemon)
        assert (await daemon.client.post("/v1/responses", then, A)).worker


@pytest.mark.parametrize("processes", [1, 2])
async def test_what_the_first_daemon_finishes_reaches_the_third(nursery, manager, site, processes):
    site.write(f'state_dir = "off"\ngateway_processes = {processes}\n' + KEY_A + LIMITED_B)
    async with site.daemon() as daemon:
        early = await daemon.client.chat("hello", B)
        store = await site.hold(site.newcomer(daemon), "/v1/responses", response(), A)
        long_chat = daemon.client.chat_body(document("long"))
        chat = await site.hold(site.newcomer(daemon), CHAT, long_chat, B)
        await upgrade(manager, daemon)
        assert await prompt_tokens(nursery, daemon, "b") == early.usage["prompt_tokens"]
        await upgrade(manager, daemon)
        made, late = await store(), await chat()
        assert await daemon.wait() == 0
        await eventually(lambda: has_ended(daemon.successors[0]))

        found = await site.newcomer(daemon).get(f"/v1/responses/{made.json['id']}", A)
        assert (found.status, found.worker) == (200, made.worker)
        used = early.usage["prompt_tokens"] + late.usage["prompt_tokens"]
        assert await prompt_tokens(nursery, daemon, "b") == used
        refused = await site.newcomer(daemon).post(CHAT, daemon.client.chat_body("hi"), B)
        assert refused.status == 429
        assert 0.5 < int(refused.headers["retry-after"]) / ((used - 600) / 10) < 1.05  # owed once


async def test_neither_a_reload_nor_an_upgrade_opens_the_gateway_by_accident(manager, site):
    site.write(KEY_A)
    async with site.daemon() as daemon:
        for spoil, reason in (
            (partial(site.write, ""), "would remove the last key"),
            (partial(site.path.write_text, "\n# being rewritten\n"), "is empty"),
        ):
            spoil()
            await site.reload(daemon)
            await eventually(lambda reason=reason: reason in daemon.output)
            failures = daemon.output.count("upgrade failed")
            daemon.process.send_signal(signal.SIGUSR2)
            await eventually(lambda n=failures: daemon.output.count("upgrade failed") > n, 90)
            assert daemon.output.count(reason) == 2
            assert await site.status_of(daemon, {}) == 401
        site.write("allow_anonymous = true")
        await upgrade(manager, daemon)
        assert await site.status_of(daemon, {}) == 200


async def test_a_reload_adds_and_rotates_a_key_from_a_file(site, tmp_path):
    (secret := tmp_path / "b.key").write_text("secret-b\n")
    site.write(KEY_A)
    async with site.daemon() as daemon:
        site.write(KEY_A + KEY_B.replace("secret-b", f"${{file:{secret}}}"))
        await site.reload(daemon)
        assert await site.status_of(daemon, B) == 200
        secret.write_text("rotated\n")
        await site.reload(daemon)
        assert await site.status_of(daemon, B) == 401
        assert await site.status_of(daemon, {"x-api-key": "rotated"}) == 200


async def test_a_previous_key_is_the_same_client(site):
    site.write(KEY_A.replace("secret-a", "old") + KEY_B)
    async with site.daemon() as daemon:
        made = await daemon.client.post("/v1/responses", response(), old := {"x-api-key": "old"})
        site.write(KEY_A + 'previous_key = "old"\n' + KEY_B)
        await site.reload(daemon)
        assert (await daemon.client.get(f"/v1/responses/{made.json['id']}", old)).status == 200
        await assert_only_a_has(daemon.client, made)


async def test_a_key_that_is_revoked_during_an_upgrade_is_revoked_everywhere(manager, site):
    site.write(KEY_A + KEY_B)
    async with site.daemon() as daemon:
        await site.workers[1].server.stop()  # so the successor waits, having read the file
        old_connection = site.newcomer(daemon)
        finish = await site.hold(old_connection, CHAT, old_connection.chat_body("hi"), B)
        other_connection = site.newcomer(daemon)
        finish_other = await site.hold(other_connection, CHAT, old_connection.chat_body("hi"), A)
        daemon.process.send_signal(signal.SIGUSR2)
        await eventually(lambda: daemon.output.count("who can get in") == 2, 90)
        site.write(KEY_A + KEY_B.replace("secret-b", "rotated"))
        daemon.process.send_signal(signal.SIGHUP)
        await site.workers[1].start()
        await upgraded(manager, daemon)
        assert [await site.status_of(daemon, key) for key in (A, B)] == [200, 401]
        assert (await finish()).status == 200
        assert (await old_connection.get("/v1/models", B)).status == 401
        await finish_other()
        assert (await other_connection.get("/v1/models", {"x-api-key": "rotated"})).status == 200


async def test_a_reload_that_reaches_the_old_daemon_is_not_lost(manager, site):
    site.write("upgrade_timeout_secs = 0.001\n" + KEY_A + KEY_B)
    async with site.daemon() as daemon:
        site.write(KEY_A)
        daemon.process.send_signal(signal.SIGUSR2)
        await eventually(lambda: "0.001 s (upgrade_timeout_secs)" in daemon.output)
        await site.reload(daemon)

        site.write("queue_sise = 1\n" + KEY_A)
        daemon.process.send_signal(signal.SIGUSR2)
        await eventually(lambda: daemon.output.count("upgrading") == 2)
        daemon.process.send_signal(signal.SIGHUP)
        await manager.hears("RELOADING=1")  # once that upgrade has failed too
        await manager.hears("READY=1")

        site.write(KEY_A + KEY_B)
        finish = await site.hold(site.newcomer(daemon), "/v1/responses", response(), A)
        await upgrade(manager, daemon)
        site.write(KEY_A)
        daemon.process.send_signal(signal.SIGHUP)
        await manager.hears("RELOADING=1")
        await manager.hears("READY=1")
        assert await site.status_of(daemon, B) == 401
        await finish()


async def test_with_keys_the_admin_port_needs_a_token_that_status_finds(site, state_home):
    site.write(KEY_A)
    async with site.daemon() as daemon:
        for key in ({}, A):
            added = await daemon.admin.post("/workers", {"url": "http://127.0.0.1:1"}, key)
            assert (added.status, (await daemon.admin.get("/workers", key)).status) == (401, 401)
        assert (await daemon.admin.get("/metrics")).status == 200
        [token] = (each.read_text().strip() for each in state_home.glob("warmroute/*/admin.token"))
        assert (
            await daemon.admin.get("/workers", {"authorization": f"Bearer {token}"})
        ).status == 200
        command = warmroute("status", "--url", daemon.admin.url)
        status = await trio.run_process(command, capture_stdout=True)
        assert b"2 of 2 workers available" in status.stdout
        assert token not in daemon.output + status.stdout.decode()
