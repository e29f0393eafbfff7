"""The dashboard's buttons, dialogs and layout, in a real browser."""

import json
from functools import partial

import pytest
import trio
from msgspec.structs import replace

from actors.runtime.replies import ask
from actors.runtime.supervisor import Child
from messages.config import ClientKey, DiscoverySettings, ModelSettings
from messages.routing import Announce, TransferHint
from messages.supervision import RestartChild
from router.admin import explanations
from router.discovery.source import Source
from tests.e2e.dashboard.page import CUT_OFF, look_up
from tests.support.browser import needs_chromium
from tests.support.client import document
from tests.support.cluster import Cluster, start_cluster, start_worker
from tests.support.replicas import replica, sees
from tests.support.sim.engine import Fault
from tests.support.waiting import eventually

pytestmark = needs_chromium

LONG_MODEL = "example-organisation/Large-Language-Model-70B-Instruct-2507-FP8-dynamic-v"
LABELS = {"topology.kubernetes.io/zone": "europe-west4-a", "app.kubernetes.io/name": "vllm-70b"}


def drained(cluster):
    return [worker for worker in cluster.workers if cluster.registered(worker).draining]


def button(worker):
    return f"#workers button[aria-label$=' {worker.url}']"


async def sign_in(browser, cluster, token):
    await browser.go(cluster.daemon.admin_url)
    await browser.sees("#login", "admin_token")
    await browser.type(token)
    await browser.press("Enter")
    await browser.sees("#link", "Live")


async def test_a_double_click_drains_one_worker(nursery, browser):
    cluster = await start_cluster(nursery, *["zmq"] * 4)
    await browser.go(cluster.daemon.admin_url)
    point = await browser.point_at(button(cluster.workers[2]))
    await browser.click_at(point)
    await browser.sees("#findings", "draining")  # a banner has come, above the table
    await browser.click_at(point, nth=2)
    await trio.sleep(0.5)
    assert drained(cluster) == [cluster.workers[2]]


async def test_a_row_that_has_just_moved_takes_no_click(nursery, browser):
    cluster = await start_cluster(nursery, *["none"] * 3)
    first = f"#workers tbody tr:first-child[data-key='{cluster.workers[2].url}']"
    await browser.go(cluster.daemon.admin_url)
    await browser.point_at(button(cluster.workers[0]))
    # However slow this machine is, the click comes an instant after the move.
    await browser.evaluate("performance.now = (now => () => now)(performance.now())")
    await cluster.workers[2].server.stop()
    await eventually(partial(browser.count, first))
    await browser.click_at(await browser.point_at(f"{first} button"))
    await browser.sees("#toast", "had just moved")
    assert drained(cluster) == []


async def test_a_disconnected_page_changes_nothing(nursery, browser):
    cluster = await start_cluster(nursery, "none", "none")
    await browser.go(cluster.daemon.admin_url)
    await browser.sees("#workers", "Drain")
    await browser.evaluate("WebSocket = class { close() {} }; sent = 0; fetch = () => sent++")
    await cluster.router.stop()
    await browser.sees("#link", "Disconnected")
    await browser.click_at(await browser.point_at(button(cluster.workers[0])))
    assert await browser.evaluate("sent") == 0
    assert await browser.count("main .changes:not([aria-disabled])") == 0


async def test_draining_the_last_worker_asks_first_in_a_cluster(nursery, browser, store):
    workers = [await start_worker(nursery, "none") for _ in range(2)]
    a, b = [await replica(nursery, store.url, workers, gateway_processes=n) for n in (2, 1)]
    await sees(a.admin, "live", "live")
    await browser.go(a.daemon.admin_url)
    await browser.click(button(workers[0]))
    await browser.click(button(workers[1]))  # perhaps before the page has heard of the first
    await browser.sees("#dialog", "the last available worker of sim")
    await browser.sees("#dialog", "503, on every replica")
    await browser.click("#dialog .cancel")
    await eventually(partial(browser.has_focus, button(workers[1])))
    await eventually(lambda: drained(b) == workers[:1])
    await browser.click(button(workers[1]))
    await browser.click("[data-action=confirm]")
    await browser.sees("#findings h2", "No worker is available")
    await browser.go(b.daemon.admin_url)
    await browser.sees("#findings h2", "No worker is available")


async def test_every_crash_can_be_studied_after_a_restart(nursery, browser, monkeypatch):
    cluster = await start_cluster(nursery, "bridge")
    for name in ("first", "second"):
        monkeypatch.setattr(cluster.core.caller, "announce", lambda *_, name=name: {}[name])
        cluster.core.gateway.deliver(Announce())
        await browser.go(cluster.daemon.admin_url)
        await browser.sees("#crashes", name)
    for restarts in range(3, 8):
        await browser.click("[data-action=restart][data-value=gateway]")
        await eventually(lambda n=restarts: has_events(browser, n))
    await browser.click("#actors [data-action=showCrashes][data-value=gateway]")
    await browser.sees("#dialog", "KeyError: 'first'")
    await browser.sees("#dialog", "KeyError: 'second'")
    await browser.press("Escape")

    await ask(cluster.core.supervisor, partial(RestartChild, "subscriber:1", "drill"))
    await browser.click("#crashes [data-value='subscriber:1']")
    await browser.sees("#dialog pre", "in _follow_bridge")


async def test_an_actor_that_is_backing_off_can_be_started(nursery, browser, monkeypatch):
    cluster = await start_cluster(nursery, "none")
    monkeypatch.setattr(Child, "backoff", 3600)
    monkeypatch.setattr(cluster.core.caller, "announce", lambda *_: 1 / 0)
    cluster.core.gateway.deliver(Announce())
    await browser.go(cluster.daemon.admin_url)
    await browser.sees("#actors [data-key=gateway]", "restarting")
    await browser.click("[data-action=startNow][data-value=gateway]")
    await browser.sees("#actors [data-key=gateway]", "running")


async def has_events(browser, count):
    return await browser.count("#crashes li") == count


@pytest.mark.parametrize("processes", [1, 2])
async def test_legs_retries_and_failures_are_told_apart(nursery, browser, processes):
    roles = ("prefill", "decode", "decode")
    workers = [await start_worker(nursery, "none", role=role) for role in roles]
    cluster = Cluster(nursery, workers, gateway_processes=processes)
    await cluster.start_router()
    await cluster.settled()
    workers[2].engine.faults = workers[1].engine.faults
    workers[1].engine.faults.append(Fault(status=500))
    for name in ("retried", "..", "."):
        await cluster.client.chat("hello", {"x-request-id": name})
    await cluster.settled()
    await browser.go(cluster.daemon.admin_url)
    await browser.sees("#decisions", "retried")

    for odd in ("..", "."):
        await look_up(browser, odd)
        await browser.sees("#dialog", "One attempt, in 2 legs")
        assert await browser.text("#dialog-title") == f"Request {odd}"
        await browser.press("Escape")
    await look_up(browser, " ")
    await browser.sees("#toast", "Enter a request id")

    await browser.evaluate(
        "(e => { e.value = 'notable'; e.onchange({target: e}) })"
        "(document.getElementById('decision-kind'))"
    )
    await eventually(lambda: has_none(browser, "#decisions [data-value='..']"))
    await browser.click("#decisions [data-value=retried]")
    await browser.sees("#dialog", "Attempt 2, a retry, in 2 legs")
    await browser.sees("#dialog .leg.bad h4", "error 500")
    await browser.sees("#dialog .why", "gone longest without a request")
    await browser.sees("#dialog .meanings", "decoding How much the requests")
    await browser.sees("#dialog .chosen", "ms")
    assert await browser.count("#dialog .leg.bad .good") == 0


async def test_a_credit_a_copy_and_a_guess_are_drawn(nursery, browser, monkeypatch):
    cluster = await start_cluster(nursery, "none", "none")
    labelled = cluster.workers[1]
    await cluster.admin.request("PATCH", f"/workers?url={labelled.url}", {"labels": {"a": "b"}})
    hint = TransferHint(1, cluster.workers[0].url, 0, "127.0.0.1", 1, 2048)
    explain = explanations.explain
    monkeypatch.setattr(
        explanations,
        "explain",
        lambda record: replace(explain(record), transfer_hint=hint, index_fallback=True),
    )
    await cluster.client.chat(document("a"), {"x-warmroute-prefer-labels": "a=b"})
    await browser.go(cluster.daemon.admin_url)
    await browser.click("#decisions [data-action=explain]")
    await browser.sees("#dialog .why", "Its main advantage: preference")
    await browser.sees("#dialog", "2,048 tokens from 127.0.0.1")
    await browser.sees("#dialog", "the remote index did not answer")
    assert await browser.count("#dialog .chosen .credit rect:not([width='0%'])") == 1


async def has_none(browser, selector):
    return not await browser.count(selector)


async def test_the_list_moves_on_and_focus_survives_after_a_dialog(nursery, browser):
    cluster = await start_cluster(nursery, "none")
    await cluster.client.chat("hello", {"x-request-id": "first"})
    await browser.go(cluster.daemon.admin_url)
    await browser.sees("#decisions", "first")
    await browser.click("#decisions [data-value=first]")
    await browser.sees("#dialog", "It was the only candidate")
    for number in range(20):
        await cluster.client.chat("hello", {"x-request-id": f"later-{number}"})
    await trio.sleep(1.5)  # a board or two
    await browser.press("Escape")
    await browser.send("Input.dispatchMouseEvent", type="mouseMoved", x=1, y=1)
    await browser.sees("#decisions", "later-19")
    assert await browser.has_focus("main *")


async def test_a_viewer_sees_no_button_that_would_be_refused_and_signs_out(nursery, browser):
    cluster = await start_cluster(nursery, "none", admin_token="write", admin_read_token="read")
    await sign_in(browser, cluster, "read")
    await browser.sees("#read-only", "Read-only")
    assert "Drain" not in (text := await browser.text("main")) and "Restart\n" not in text
    assert await browser.count("main .changes") == 0
    await browser.click("#sign-out")
    await browser.sees("#login", "admin_token")
    assert await browser.evaluate("sessionStorage.length") == 0
    assert cluster.workers[0].url[7:] not in await browser.evaluate("document.body.textContent")
    await sign_in(browser, cluster, "write")
    await browser.sees("#workers", "Drain")


async def start_platform(nursery, folder, monkeypatch):
    """Long names and labels, with a canary, keys, a failing source and a withdrawn worker."""
    models = [f"{LONG_MODEL}{n}" for n in (1, 1, 1, 2)]
    workers = [await start_worker(nursery, "zmq", model=model) for model in models]
    specs = [replace(each.spec, labels=LABELS | {"version": "v1"}) for each in workers]
    specs[1] = replace(specs[1], labels=LABELS | {"version": "v2"})
    (listed := folder / "workers.json").write_text(json.dumps([{"url": workers[2].url}]))
    (broken := folder / "half-written.json").write_text("[{")
    cluster = Cluster(
        nursery,
        workers,
        workers=(specs[0], specs[1], specs[3]),
        discovery=(DiscoverySettings(file=str(listed)), DiscoverySettings(file=str(broken))),
        models={models[0]: ModelSettings(shares={"version=v2": 0.3})},
        client_keys=(ClientKey(name="search-and-recommendations-team-staging", key="k" * 20),),
    )
    await cluster.start_router()
    await cluster.settled(workers[:2])
    cluster.client.model = models[0]
    for number in range(12):
        headers = {"authorization": f"Bearer {'k' * 20}"}
        await cluster.client.chat(document(f"topic {number % 4}"), headers)
    found = Source.found  # as a source does for a terminating pod
    monkeypatch.setattr(
        Source, "found", lambda self, specs: found(self, specs, {workers[2].url: None})
    )
    listed.write_text(listed.read_text() + "\n")
    return cluster


async def test_a_platform_with_long_names_fits_a_laptop_and_a_phone(
    nursery, browser, tmp_path, monkeypatch
):
    cluster = await start_platform(nursery, tmp_path, monkeypatch)
    await browser.go(cluster.daemon.dashboard_url)
    await browser.sees("#workers", "withdrawn by its source")
    assert await browser.count(button(cluster.workers[2])) == 0
    await browser.sees("#sources", "half-written.json")
    await browser.sees("#sides", "version=v2")
    await browser.sees("#tokens", "team-staging")
    for width in (1280, 800, 390):
        await browser.resize(width, 900)
        await browser.click("#decisions [data-action=explain]")
        await browser.sees("#dialog", "Prompt tokens")
        assert await browser.evaluate(CUT_OFF) == []
        assert width != 1280 or await browser.count(".stacked") == 0
        await browser.press("Escape")
    await browser.click("#worker-search")
    await browser.type("#1")
    await eventually(lambda: has_none(browser, "#workers tbody tr + tr"))
