"""The dashboard's verdict in a real browser, held against /readiness and `warmroute status`."""

import json
import os
import signal
from functools import partial

import pytest
import trio
from msgspec.structs import replace

from router.sim import dialects
from tests.support.browser import needs_chromium
from tests.support.client import Client, document
from tests.support.cluster import Cluster, start_cluster, start_worker
from tests.support.command import free_ports, running, warmroute
from tests.support.faults import CHAT, view
from tests.support.processes import gateway_pids
from tests.support.sim.engine import Fault
from tests.support.status import status
from tests.support.waiting import eventually

pytestmark = needs_chromium

each_layout = pytest.mark.parametrize("processes", [1, 2])


async def all_agree(browser, admin_url, client, headline, overall, readiness):
    await browser.sees("#findings h2", headline)
    code, output = await status("--url", admin_url, "--json")
    report = json.loads(output)
    assert (report["status"], code) == (overall, {"ok": 0, "impaired": 3, "down": 4}[overall])
    verdict = report["verdict"]
    assert headline in verdict["headline"] and verdict["ready"] == (readiness == 200)
    assert (await client.get("/readiness")).status == readiness


async def watch(browser, cluster):
    await browser.go(cluster.daemon.admin_url)
    await browser.sees("#findings h2", "All is well")
    return browser, cluster.daemon.admin_url, cluster.client


@each_layout
async def test_a_model_without_its_decode_worker_is_down(nursery, browser, processes):
    workers = [await start_worker(nursery, "none", role=role) for role in ("prefill", "decode")]
    cluster = Cluster(nursery, workers, gateway_processes=processes)
    await cluster.start_router()
    seen = await watch(browser, cluster)
    await cluster.admin.request("PATCH", f"/workers?url={workers[1].url}", {"draining": True})
    await all_agree(*seen, "No decode worker is available for sim", "down", 503)
    assert (await cluster.client.post(CHAT, cluster.client.chat_body("hi"))).status == 503


@each_layout
async def test_any_reason_to_be_unready_is_shown(nursery, browser, processes):
    worker = await start_worker(nursery, "none")
    cluster = Cluster(nursery, [worker], min_initial_workers=2, gateway_processes=processes)
    await cluster.start_router()
    await browser.go(cluster.daemon.admin_url)
    await browser.sees("#findings", "Workers available: 1; needed: 2.")
    await all_agree(browser, cluster.daemon.admin_url, cluster.client, "not ready", "down", 503)


@each_layout
async def test_a_worker_that_answers_401_is_named(nursery, browser, processes):
    cluster = await start_cluster(
        nursery, "none", "none", policy="round_robin", gateway_processes=processes
    )
    seen, locked = await watch(browser, cluster), cluster.workers[0]
    locked.engine.faults.extend([Fault(status=401)] * 3)
    for _ in range(6):
        await cluster.client.post(CHAT, cluster.client.chat_body("hi"))
    await all_agree(*seen, "1 worker is answering 401 to every request", "impaired", 200)
    await browser.sees(f"#workers [data-key='{locked.url}']", "answers 401")
    await browser.click(f"#workers button[aria-label$=' {cluster.workers[1].url}']")
    await browser.sees("#dialog", "the last available worker of sim")
    await browser.click("#dialog .cancel")
    for _ in range(2):
        await cluster.client.chat("hi")
    await browser.sees("#findings h2", "All is well")


async def start_pair(nursery, framework="vllm"):
    roles = ("prefill", "decode")
    workers = [await start_worker(nursery, "none", role=r, framework=framework) for r in roles]
    cluster = Cluster(nursery, workers)
    await cluster.start_router()
    await cluster.settled()
    return cluster


@pytest.mark.parametrize(
    ("framework", "retry"), [("vllm", ["decode"]), ("sglang", ["decode", "prefill"])]
)
async def test_a_prefill_workers_errors_are_its_own(nursery, browser, framework, retry):
    cluster = await start_pair(nursery, framework)
    seen, faults = await watch(browser, cluster), cluster.workers[0].engine.faults
    faults.append(Fault(status=503))
    await cluster.client.chat("hi", {"x-request-id": "retried"})
    legs = (await cluster.admin.get("/explanations/retried")).json["attempts"]
    expected = [(1, "decode"), (1, "prefill"), *((2, role) for role in retry)]
    assert [(leg["attempt"], leg["role"]) for leg in legs] == expected
    assert legs[1]["outcome"]["reply"] == "503"

    faults.extend([Fault(status=401)] * 3)
    for _ in range(3):
        await cluster.client.post(CHAT, cluster.client.chat_body("hi"))
    await all_agree(*seen, "1 worker is answering 401 to every request", "impaired", 200)


async def test_only_a_404_to_a_chat_counts_against_a_worker(nursery):
    cluster = await start_cluster(nursery, "none")
    (worker,) = cluster.workers
    lost = {"model": "sim", "input": "hi", "previous_response_id": "resp_gone"}
    chat = cluster.client.chat_body("hi")
    worker.engine.faults.extend([Fault(status=404)] * 9)
    for route, body in [(CHAT, chat)] * 9 + [("/v1/responses", lost)] * 10:
        assert (await cluster.client.post(route, body)).status == 404
    assert (await cluster.admin.get("/status")).json["headline"] == "All is well"
    worker.engine.faults.append(Fault(status=404))
    await cluster.client.post(CHAT, chat)

    async def is_named():
        return (await view(cluster, worker))["rejects_with"] == "404"

    await eventually(is_named)


async def test_a_frozen_gateway_process_is_named(nursery):
    cluster = await start_cluster(nursery, "none", gateway_processes=2)

    async def says(headline):
        verdict = (await cluster.admin.get("/status")).json
        return verdict["headline"] == headline and verdict["findings"][0]["level"]

    os.kill(frozen := gateway_pids()[2], signal.SIGSTOP)
    try:
        await eventually(partial(says, "gateway_process:2 does not answer"))
    finally:
        os.kill(frozen, signal.SIGCONT)
    await eventually(partial(says, "All is well"))


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize(
    ("details", "headline", "overall", "caption"),
    [
        ({"cached_tokens": 0}, "reporting no cached tokens", "impaired", "0% reported; 9"),
        (None, "cache hits are unconfirmed", "ok", "% predicted, not confirmed"),
    ],
)
async def test_hits_that_the_engine_does_not_confirm_are_no_headline(
    nursery, browser, monkeypatch, details, headline, overall, caption, paired
):
    usage = dialects.CompletionDialect.usage
    monkeypatch.setattr(
        dialects.CompletionDialect,
        "usage",
        lambda self: usage(self) | {"prompt_tokens_details": details},
    )
    cluster = await (start_pair(nursery) if paired else start_cluster(nursery, "none"))
    seen = await watch(browser, cluster)
    for _ in range(14):
        await cluster.client.chat(document("a"))
    await all_agree(*seen, headline, overall, 200)
    await browser.sees(".chart:last-child figcaption", caption)


@each_layout
async def test_a_rejected_reload_and_a_shutdown_are_shown(nursery, browser, tmp_path, processes):
    worker, (port, admin_port) = await start_worker(nursery, "none"), free_ports(2)
    good = f"port = {port}\nadmin_port = {admin_port}\nworker_urls = ['{worker.url}']\n"
    good += f"shutdown_delay_secs = 60\ngateway_processes = {processes}\n"
    (path := tmp_path / "warmroute.toml").write_text(good)
    async with running(warmroute("serve", "--config", path)) as program:
        await program.ready(client := Client(nursery, f"http://127.0.0.1:{port}"))
        await browser.go(admin_url := f"http://127.0.0.1:{admin_port}")
        path.write_text(good + "polcy = 'random'\n")
        program.process.send_signal(signal.SIGHUP)
        await all_agree(browser, admin_url, client, "reload was rejected", "impaired", 200)
        await browser.sees("#findings", "polcy")
        path.write_text(good)
        program.process.send_signal(signal.SIGHUP)
        await browser.sees("#findings h2", "All is well")

        program.process.terminate()
        await all_agree(browser, admin_url, client, "The router is shutting down", "down", 503)
        await browser.sees("#findings", "shutdown_delay_secs (60 s)")
        program.process.send_signal(signal.SIGINT)
        await browser.sees("#offline", "The router has shut down.")


async def test_an_idle_routers_shutdown_is_not_taken_for_a_crash(nursery, browser):
    worker, (port, admin_port) = await start_worker(nursery, "none"), free_ports(2)
    flags = ("--port", port, "--admin-port", admin_port, "--worker-urls", worker.url)
    async with running(warmroute("serve", *flags)) as program:
        await program.ready(Client(nursery, f"http://127.0.0.1:{port}"))
        await browser.go(f"http://127.0.0.1:{admin_port}")
        await browser.sees("#findings h2", "All is well")
        program.process.terminate()
        await browser.sees("#offline", "The router has shut down.")


async def test_a_bridge_that_is_back_leaves_no_alarm(nursery, browser):
    cluster = await start_cluster(nursery, "bridge")
    seen, worker = await watch(browser, cluster), cluster.workers[0]
    await worker.bridge.stop()

    async def has_retried():
        return (await cluster.actors())["subscriber:1"].restarts >= 4

    await eventually(has_retried)
    await browser.sees("#findings", "feed down")
    await worker.bridge.start()
    await all_agree(*seen, "All is well", "ok", 200)


async def test_a_frozen_bridge_is_not_blamed_on_the_engine(nursery, browser):
    worker, (port,) = await start_worker(nursery, "zmq"), free_ports(1)
    spec = replace(worker.spec, kv_events=f"ws://127.0.0.1:{port}", kv_replay=None)
    flags = ("--source", worker.events, "--replay", worker.replay, "--port", port)
    async with running(warmroute("bridge", *flags)) as bridge:
        cluster = Cluster(nursery, [worker], workers=(spec,))
        await cluster.start_router()
        await cluster.settled()
        await cluster.client.chat(document("before"))
        await cluster.settled()
        await watch(browser, cluster)
        bridge.process.send_signal(signal.SIGSTOP)
        with trio.fail_after(60):
            for number in range(1000):
                await cluster.client.chat(document(f"topic {number}", 500))
                degraded = (await view(cluster, worker))["degraded"] or {}
                assert "--kv-events-config" not in degraded.get("remedy", "")
                if degraded.get("cause") == "feed_down":
                    break
                await trio.sleep(0.2)
        assert "the bridge has stalled" in degraded["detail"]
        await browser.sees("#findings", "Check that the bridge")
        bridge.process.send_signal(signal.SIGCONT)
        await browser.sees("#findings h2", "All is well")
