"""The core in this process, and two real gateway processes."""

import json
import os
import signal
import ssl
from functools import partial

import pytest
import trio
import trustme
from msgspec.structs import replace

from messages.config import ClientKey, Config
from messages.routing import Route
from router.http.client import HttpError
from router.multiprocess import handoff, processes
from router.multiprocess.core_end import CoreEnd
from tests.support.client import Client, document
from tests.support.cluster import Cluster, start_cluster, start_worker
from tests.support.command import free_ports, has_ended, running, warmroute
from tests.support.processes import gateway_pids, total
from tests.support.replicas import replica, running_in_all, sees
from tests.support.sim.engine import Fault
from tests.support.systemd import hold_a_chat
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"


async def start(nursery, *feeds, **config):
    return await start_cluster(nursery, *feeds, gateway_processes=2, **config)


async def one_client_each(nursery, cluster):
    """Each keeps its connection, so the second goes to the process that has none."""
    clients = [Client(nursery, cluster.daemon.url) for _ in range(2)]
    for client in clients:
        await client.get("/health")
    return clients


@pytest.fixture(autouse=True)
def connections_stay(monkeypatch):
    patient = Config(upstream_pool_idle_timeout_secs=60)
    monkeypatch.setattr("tests.support.client.Config", lambda: patient)


async def test_they_route_as_one_and_their_metrics_add_up(nursery):
    cluster = await start(nursery, "bridge", "bridge", "bridge")
    one, other = await one_client_each(nursery, cluster)
    for name in "abc":
        first = await one.chat(document(name))
        await cluster.settled()
        again = await other.chat(document(name))
        assert again.worker == first.worker
        assert again.predicted_tokens == again.cached_tokens > 3000
    await cluster.settled()
    assert await total(cluster, "requests_total", status="200") == 6
    assert await total(cluster, "time_to_first_token_seconds_count") == 6
    assert await total(cluster, "open_connections") == 2
    assert (await one.get("/readiness")).status == 200
    assert {"gateway_process:1", "gateway_process:2"} <= (await cluster.actors()).keys()


async def test_sessions_stored_responses_and_a_keys_limit_hold_across_them(nursery):
    key = ClientKey(name="team", key="secret", max_concurrent_requests=1)
    cluster = await start(nursery, "none", "none", policy="round_robin", client_keys=(key,))
    one, other = await one_client_each(nursery, cluster)
    headers = {"authorization": "Bearer secret"}
    session = headers | {"x-session-id": "s"}
    assert len({(await each.chat("hi", session)).worker for each in (one, other) * 2}) == 1

    made = await one.post("/v1/responses", {"input": "hi", "max_output_tokens": 2}, headers)
    for _ in range(2):
        stored = await other.get(f"/v1/responses/{made.json['id']}", headers)
        assert (stored.status, stored.worker) == (200, made.worker)

    async with one.open("POST", CHAT, one.chat_body("hi", max_tokens=50_000), headers) as reply:
        assert reply.status == 200
        refused = await other.post(CHAT, other.chat_body("hi"), headers)
        assert refused.json["error"]["code"] == "concurrency_limit_exceeded"
    await cluster.settled()
    await other.chat("hi", headers)


async def test_a_killed_process_takes_only_its_own_half_and_returns(nursery):
    key = ClientKey(name="team", key="secret", max_concurrent_requests=12)
    cluster = await start(nursery, "none", client_keys=(key,), worker_max_concurrent_requests=8)
    [worker], headers = cluster.workers, {"x-api-key": "secret"}
    for client in await one_client_each(nursery, cluster):
        await client.chat("counted", headers)
    assert await total(cluster, "requests_total") == 2
    release, outcomes = trio.Event(), []
    worker.engine.faults.extend([Fault(hold=release)] * 12)

    async def chat():
        try:
            outcomes.append((await Client(nursery, cluster.daemon.url).chat("hi", headers)).status)
        except HttpError:
            outcomes.append("cut")

    async def has(running, queued):
        status = await cluster.selector_status()
        return (status.in_flight, status.queued) == (running, queued)

    for _ in range(12):
        nursery.start_soon(chat)
    await eventually(lambda: has(8, 4))
    os.kill(gateway_pids()[1], signal.SIGKILL)
    await eventually(lambda: has(6, 0))
    release.set()
    await eventually(lambda: len(outcomes) == 12)
    assert (outcomes.count("cut"), outcomes.count(200)) == (6, 6)

    await eventually(lambda: len(cluster.core.gateway_processes) == 2)
    assert "signal 9" in (await cluster.actors())["gateway_process:1"].last_error
    assert await total(cluster, "actor_restarts_total", kind="gateway_process") == 1
    assert await total(cluster, "requests_total") == 8  # the dead one's count stays
    await cluster.settled()
    async with trio.open_nursery() as all_at_once:  # and the key has all its room again
        for _ in range(12):
            all_at_once.start_soon(chat)
    assert outcomes[12:] == [200] * 12


async def test_a_process_that_hangs_is_passed_over_and_replaced(nursery, monkeypatch):
    monkeypatch.setattr(processes, "_MISSED_REPORTS", 2)
    monkeypatch.setattr(processes, "_EXIT_SECS", 0.5)
    cluster = await start(nursery, "none")
    os.kill(stopped := gateway_pids()[2], signal.SIGSTOP)
    await eventually(lambda: cluster.daemon.gateway._running[2].stalled)
    for _ in range(3):
        await Client(nursery, cluster.daemon.url).chat("hello")
    await eventually(lambda: has_ended(stopped))

    async def is_counted():
        return "unresponsive" in ((await cluster.actors())["gateway_process:2"].last_error or "")

    await eventually(is_counted)


@pytest.mark.parametrize("then", [None, signal.SIGKILL])
async def test_connections_that_a_frozen_process_has_not_taken_go_to_another(
    nursery, monkeypatch, then
):
    monkeypatch.setattr(processes, "_ANSWER_SECS", 1000)  # so no missed report helps
    if then:
        monkeypatch.setattr(handoff, "_STALL_SECS", 1000)
    cluster = await start(nursery, "none")
    os.kill(frozen := gateway_pids()[2], signal.SIGSTOP)
    waiting = cluster.daemon.gateway._running[2].handoff
    with trio.fail_after(30):
        async with trio.open_nursery() as clients:
            for _ in range(6):
                clients.start_soon(Client(nursery, cluster.daemon.url).chat, "hello")
            if then:
                await eventually(lambda: waiting.handed)
                os.kill(frozen, then)
    if not then:  # once it has thawed, it takes connections again
        os.kill(frozen, signal.SIGCONT)
        await eventually(lambda: not cluster.daemon.gateway._running[2].stalled)
        await Client(nursery, cluster.daemon.url).chat("hello")
        assert waiting.handed == 1


async def test_they_may_take_as_long_to_start_as_an_upgrade_may(nursery, monkeypatch):
    monkeypatch.setattr(processes, "_START_SECS", 0.01)
    cluster = Cluster(nursery, [], gateway_processes=2, upgrade_timeout_secs=100)
    await cluster.start_router()
    assert len(cluster.core.gateway_processes) == 2


async def test_a_new_selector_hears_of_their_bookings(nursery):
    cluster = await start(nursery, "none")
    clients = await one_client_each(nursery, cluster)
    finishes = [await hold_a_chat(nursery, each, cluster.workers[0]) for each in clients]
    await cluster.admin.post("/supervisor/restart", {"name": "selector"})

    async def knows_both():
        restarted = (await cluster.actors())["selector"]
        status = await cluster.selector_status()
        return restarted.restarts and restarted.state == "running" and status.in_flight == 2

    await eventually(knows_both)
    for finish in finishes:
        await finish()
    await cluster.settled()


async def test_they_follow_the_fleet_and_the_configuration(nursery):
    cluster = await start(nursery, "none")
    clients = await one_client_each(nursery, cluster)
    added = await start_worker(nursery, "none", model="other")
    spec = {"url": added.url, "sampling_defaults": {"seed": 2**70}}
    number = (await cluster.admin.post("/workers", spec)).json["id"]
    await cluster.settled([added])
    for client in clients:
        assert (await client.chat("hi", model="other")).worker == added.url
        assert (await client.get("/v1/models/unknown")).status == 404  # asks the trackers
        assert added.engine.received[-1].body["seed"] == 2**70
    assert not any(actor.restarts for actor in (await cluster.actors()).values())
    await cluster.admin.request("DELETE", f"/workers/{number}")
    await cluster.daemon.reload(replace(cluster.config, api_key="new"))

    async def follows(client):
        listed = await client.get("/v1/models", {"x-api-key": "new"})
        assert [card["id"] for card in listed.json["data"]] == ["sim"]
        return (await client.get("/v1/models")).status == 401

    for client in clients:
        await eventually(lambda client=client: follows(client))


async def test_a_request_that_awaits_a_dead_worker_is_sent_elsewhere(nursery):
    cluster = await start(nursery, "none", "none", policy="round_robin")
    for worker in cluster.workers:
        worker.engine.faults.append(Fault(hold=trio.Event()))

    async def fail_the_first():
        await eventually(lambda: not all(each.engine.faults for each in cluster.workers))
        for worker in cluster.workers:
            worker.engine.healthy = bool(worker.engine.faults)
            worker.engine.faults.clear()
        assert not all(each.engine.healthy for each in cluster.workers)

    nursery.start_soon(fail_the_first)
    assert cluster.served(await cluster.client.chat("hello")).engine.healthy


@pytest.mark.parametrize(
    ("fields", "headers"),
    [
        ({"max_tokens": 10**30}, {}),
        ({"max_tokens": 2.5, "lora_path": "é" * 9000}, {}),
        ({"lora_path": "\ud800"}, {}),
        ({"max_tokens": True}, {"x-prompt-tokens": "9" * 30}),
        ({}, {"x-warmroute-strict-priority": "9" * 30, "x-session-id": "\xff"}),
        ({}, {"x-warmroute-pin-worker": "9" * 30, "x-warmroute-pin-rank": "9" * 30}),
    ],
)
async def test_an_odd_request_is_answered_as_by_one_process(nursery, fields, headers):
    worker, statuses = await start_worker(nursery, "none"), []
    for count in (1, 2):
        allowed = {"allow_priority_headers": True, "allow_pin_headers": True}
        cluster = Cluster(nursery, [worker], gateway_processes=count, **allowed)
        await cluster.start_router()
        await cluster.settled()
        body = cluster.client.chat_body("hi", **fields)
        async with cluster.client.open("POST", CHAT, body, headers) as reply:
            statuses.append(reply.status)
    assert statuses[0] == statuses[1] != 500


async def test_they_combine_with_a_cluster(nursery, store):
    workers = [await start_worker(nursery, "none") for _ in range(2)]
    first, second = [
        await replica(nursery, store.url, workers, gateway_processes=2, policy="round_robin")
        for _ in range(2)
    ]
    await sees(first.admin, "live", "live")
    session = {"x-session-id": "s"}
    async with first.client.open(
        "POST", CHAT, first.client.chat_body("hi", max_tokens=50_000), session
    ) as reply:
        await running_in_all(second.admin, 1)
        for _ in range(2):
            assert (await second.client.chat("hi", session)).worker == reply.worker
    await running_in_all(second.admin, 0)


async def test_they_do_the_tls(nursery, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "c")
    both = str(tmp_path / "c")
    cluster = await start(nursery, "none", tls_cert_path=both, tls_key_path=both)
    port = int(cluster.daemon.url.rpartition(":")[2])
    async with await trio.open_ssl_over_tcp_stream(
        "127.0.0.1", port, ssl_context=context, https_compatible=True
    ) as stream:
        await stream.send_all(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 200")


async def test_they_ignore_signals_and_end_with_the_core(nursery):
    worker, (port,) = await start_worker(nursery, "none"), free_ports(1)
    flags = ("--port", port, "--admin-port", 0, "--worker-urls", worker.url)
    async with running(warmroute("serve", "--gateway-processes", 2, *flags)) as daemon:
        await daemon.ready(client := Client(nursery, f"http://127.0.0.1:{port}"))
        pids = gateway_pids(daemon.process.pid)
        assert len(pids) == 2
        finish = await hold_a_chat(nursery, client, worker)
        for pid in pids.values():
            os.kill(pid, signal.SIGTERM)
        await finish()
        daemon.process.kill()
        await eventually(lambda: all(map(has_ended, pids.values())))


@pytest.mark.parametrize("field", ["previous_response_id", "lora_path"])
async def test_a_huge_or_invalid_name_in_a_body_stays_off_the_link(nursery, monkeypatch, field):
    names, arriving = [], CoreEnd.arriving

    def noting(link, message):
        if isinstance(message, Route):
            names.append(message.request.follows_response or message.request.adapter)
        return arriving(link, message)

    monkeypatch.setattr(CoreEnd, "arriving", noting)
    cluster = await start(nursery, "none")
    for name in ("x" * 500_000, "\ud800"):
        body = json.dumps({"input": "a", "max_output_tokens": 1, field: name}).encode()
        assert (await cluster.client.post("/v1/responses", body)).status < 500
    assert len(names) == 2 and max(map(len, names)) <= 1024


CRASHES_ONCE = """
from router.gateway.plan.rediscovery import Rediscovery

async def crash(self, run=Rediscovery.run):
    if vars(self).setdefault("crashed", False):
        await run(self)
    self.crashed = True
    raise ZeroDivisionError

Rediscovery.run = crash
"""


async def test_a_crash_of_a_loop_in_a_process_is_counted_by_the_core(
    nursery, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text(CRASHES_ONCE)
    monkeypatch.syspath_prepend(tmp_path)  # which the processes inherit
    cluster = await start(nursery, "none")
    await cluster.client.chat("Hello")

    restarts = partial(total, cluster, "actor_restarts_total")
    assert await restarts(kind="upkeep", reason="ZeroDivisionError") == await restarts() == 2
    crashes = (await cluster.admin.get("/supervisor")).json["crashes"]
    names = {f"gateway_process:{number}/upkeep:rediscovery" for number in (1, 2)}
    assert {each["actor"] for each in crashes if each["traceback"]} == names
    findings = (await cluster.admin.get("/status")).json["findings"]
    assert "crash" in {each["cause"] for each in findings}
