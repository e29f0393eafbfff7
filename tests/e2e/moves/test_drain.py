"""`warmroute drain` and `resume`, and the admin API behind them, before simulated engines."""

from contextlib import AsyncExitStack
from functools import partial

import pytest
import trio

from router.gateway.move import mover
from tests.e2e.moves.draining import FAST, LONG, SLOW, begun, patch, run, two_workers
from tests.support.cluster import start_cluster, start_worker
from tests.support.command import free_ports, running, warmroute
from tests.support.replicas import listed, replica, sees
from tests.support.sim.engine import Fault
from tests.support.status import command
from tests.support.store import Store, needs_redis
from tests.support.streams import CHAT, PATHS, body_for, heard
from tests.support.upgrades import daemon_with, upgrade
from tests.support.waiting import eventually

GRAMMAR = {"response_format": {"type": "json_object"}}


async def view(router, worker):
    return (await router.admin.get(f"/workers?url={worker.url}")).json


async def shows(router, worker, **fields):
    async def check():
        found = await view(router, worker)
        assert {name: found[name] for name in fields} == fields
        return True

    await eventually(check)


@pytest.mark.parametrize("processes", [1, 2])
async def test_many_streams_move_and_stay_whole(nursery, processes):
    cluster, first, second = await two_workers(nursery, gateway_processes=processes)
    async with AsyncExitStack() as stack:
        replies = [(path, await begun(stack, cluster, path, LONG)) for path in PATHS * 6]
        assert (await run(cluster, "resume", second.url))[0] == 0
        code, said = await run(cluster, "drain", first.url, "--move")
        assert code == 0 and said.endswith(f"{first.url} is idle.\n"), said
        await eventually(lambda: first.engine.in_flight == 0)
        assert len(second.engine.received) == len(replies)
        for path, reply in replies:
            assert heard(path, (await reply.read()).events).text == " sim" * LONG


async def test_a_stream_that_cannot_move_is_waited_for(nursery):
    cluster, first, second = await two_workers(nursery)
    drain = warmroute("drain", first.url, "--move", "--url", cluster.daemon.admin_url)
    async with AsyncExitStack() as stack:
        await begun(stack, cluster, CHAT, LONG, {"x-request-id": "strict"}, **GRAMMAR)
        await patch(cluster, second, draining=False)
        code, said = await run(cluster, "drain", "1", "--move", "--timeout", "1.5")
        assert code == 3 and "1 request open" in said and "cannot move: grammar" in said, said
        assert "request strict" in said and "warning" not in said
        async with running(drain) as program:
            await eventually(lambda: "Moving: 1 request open." in program.output)
            assert first.engine.in_flight == 1 and not second.engine.received
            await stack.aclose()
            assert await program.wait() == 0


async def test_without_move_the_answer_ends_where_it_began(nursery):
    cluster, first, second = await two_workers(nursery)
    async with AsyncExitStack() as stack:
        reply = await begun(stack, cluster, CHAT, 8)
        await patch(cluster, second, draining=False)
        assert (await run(cluster, "drain", first.url))[0] == 0
        assert first.engine.in_flight == 0 and not second.engine.received
        assert heard(CHAT, (await reply.read()).events).text == " sim" * 8


async def test_one_order_also_moves_a_stream_that_begins_later(nursery):
    cluster, first, second = await two_workers(nursery, max_concurrent_requests=1)
    first.engine.faults.append(Fault(hold=(prefilled := trio.Event())))

    async def order():
        await eventually(lambda: first.engine.received)
        await patch(cluster, second, draining=False)
        found = (await patch(cluster, first, moving=True)).json
        assert found["draining"] and found["moving"] and not found["idle"]
        await trio.sleep(0.7)
        prefilled.set()

    nursery.start_soon(order)
    reply = await cluster.client.post(CHAT, body_for(CHAT, LONG))
    assert heard(CHAT, reply.events).text == " sim" * LONG
    await shows(cluster, first, idle=True)
    await patch(cluster, first, draining=False)
    assert not (await patch(cluster, first, draining=True)).json["moving"]
    assert (await patch(cluster, first, draining=False, moving=True)).status == 400


async def test_each_failure_has_its_words_and_its_exit_status(nursery):
    cluster = await start_cluster(nursery, "none", admin_token="sesame", admin_read_token="look")
    worker, at = cluster.workers[0], ("--url", cluster.daemon.admin_url)
    nowhere = f"http://127.0.0.1:{free_ports(1)[0]}"
    for words, token, status, text in (
        (("drain", nowhere, *at), "sesame", 4, "there is no worker"),
        (("resume", "77", *at), "sesame", 4, "there is no worker 77"),
        (("drain", worker.url, *at), "wrong", 1, "WARMROUTE_ADMIN_TOKEN"),
        (("drain", worker.url, *at), "look", 1, "may only read"),
        (("drain", worker.url, "--url", nowhere), "sesame", 1, nowhere),
        (("drain", worker.url, "--timeout", "nan", *at), "sesame", 2, "seconds"),
    ):
        code, said = await command(*words, token=token)
        assert code == status and text in said and "Traceback" not in said, said
    assert not cluster.registered(worker).draining
    code, said = await command("drain", worker.url, *at, token="sesame")
    assert code == 0 and "warning: no other worker of sim is available" in said


@needs_redis
async def test_another_replicas_streams_move_and_are_waited_for(nursery):
    first, second = [await start_worker(nursery, "none", **each) for each in (SLOW, FAST)]
    with Store() as store:
        one = await replica(nursery, store.url, [first, second], {"name": "one"})
        other = await replica(nursery, store.url, [first, second], {"name": "other"})
        await sees(one.admin, "live", "live")
        await patch(other, second, draining=True)
        async with AsyncExitStack() as stack:
            reply = await begun(stack, other, CHAT, LONG)
            await patch(other, second, draining=False)
            assert not (await patch(one, first, draining=True)).json["idle"]
            await listed(other.admin, "draining", {first.url: True, second.url: False})
            await shows(one, first, in_flight=1, idle=False, idle_unknown=None)
            await patch(one, first, moving=True)
            assert heard(CHAT, (await reply.read()).events).text == " sim" * LONG
        await shows(one, first, idle=True)
        store.kill()
        await shows(one, first, idle=False, idle_unknown="the cluster's store is not connected")


async def test_a_worker_is_not_idle_while_the_replaced_daemon_uses_it(nursery, manager, tmp_path):
    worker = await start_worker(nursery, "none", **SLOW)
    (path := tmp_path / "warmroute.toml").write_text(f'worker_urls = ["{worker.url}"]')
    async with daemon_with(nursery, manager, path) as daemon:
        async with AsyncExitStack() as stack:
            await begun(stack, daemon, CHAT, LONG)
            await upgrade(manager, daemon)
            drain = partial(command, "drain", worker.url, "--url", daemon.admin.url)
            code, said = await drain("--timeout", "1")
            assert code == 3 and "the daemon before an upgrade" in said, said
        assert (await drain())[0] == 0


async def test_a_stream_that_fails_on_two_other_workers_is_left_where_it_is(nursery, monkeypatch):
    monkeypatch.setattr(mover, "_ASK_AGAIN_SECS", 0.05)
    cluster, _, second = await two_workers(nursery)
    async with AsyncExitStack() as stack:
        await begun(stack, cluster, CHAT, LONG)
        others = [second, *[await start_worker(nursery, "none", **FAST) for _ in range(2)]]
        for worker in others:
            worker.engine.faults.extend([Fault(status=500)] * 9)
        for worker in others[1:]:
            await cluster.admin.request("POST", "/workers", {"url": worker.url})
            await shows(cluster, worker, status="ready")
        await patch(cluster, second, draining=False)
        code, said = await run(cluster, "drain", "1", "--move", "--timeout", "2")
        assert code == 3 and "cannot move: failed_again" in said, said
        assert sum(bool(worker.engine.received) for worker in others) <= 2
