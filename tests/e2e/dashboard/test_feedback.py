"""The page says what it is doing, and keeps what was asked for in view. In a real browser."""

from contextlib import AsyncExitStack
from functools import partial

from tests.e2e.dashboard.page import look_up
from tests.e2e.moves.draining import LONG, begun, patch, two_workers
from tests.support.browser import needs_chromium
from tests.support.cluster import start_cluster
from tests.support.streams import CHAT
from tests.support.waiting import eventually

pytestmark = needs_chromium


def is_on_screen(browser, selector):
    box = f"document.querySelector('{selector}').getBoundingClientRect()"
    return browser.evaluate(f"{box}.top >= 0 && {box}.bottom <= innerHeight")


async def test_an_open_explanation_follows_its_request_and_keeps_its_close(nursery, browser):
    cluster, first, second = await two_workers(nursery)
    await browser.resize(390, 600)
    await browser.go(cluster.daemon.admin_url)
    await browser.sees("#link", "Live")
    async with AsyncExitStack() as stack:
        reply = await begun(stack, cluster, CHAT, LONG, {"x-request-id": "mine"})
        await look_up(browser, "mine")
        await browser.sees("#dialog .timeline", "Open for")
        await patch(cluster, second, draining=False)
        await patch(cluster, first, draining=True, moving=True)
        await reply.read()
    await browser.sees("#dialog .timeline", "Took")
    await browser.sees("#dialog .timeline", "Moving")
    assert await browser.evaluate("dialog.scrollTop = 9999; dialog.scrollTop")
    assert await is_on_screen(browser, "#dialog [data-action=close]")


async def test_show_brings_its_rows_into_view_and_its_filter_ends_with_it(nursery, browser):
    cluster = await start_cluster(nursery, *["none"] * 3)
    await browser.resize(390, 700)
    await browser.go(cluster.daemon.admin_url)
    await patch(cluster, cluster.workers[1], draining=True)
    await browser.click("[data-action=showFinding]")
    await eventually(lambda: has_rows(browser, 1))
    assert await is_on_screen(browser, "#workers tbody tr")
    await patch(cluster, cluster.workers[1], draining=False)
    await eventually(lambda: has_rows(browser, 3))

    await browser.click("#pools [data-action=findWorkers]")
    await patch(cluster, cluster.workers[1], draining=True)
    await browser.sees("#findings", "draining")
    assert "sim" in await browser.evaluate("document.getElementById('worker-search').value")


async def has_rows(browser, count):
    return await browser.count("#workers tbody tr") == count


async def test_a_list_that_stands_still_says_so(nursery, browser):
    cluster, *_ = await two_workers(nursery, max_concurrent_requests=1)
    await browser.go(cluster.daemon.admin_url)
    async with AsyncExitStack() as stack:
        await begun(stack, cluster, CHAT, LONG)
        nursery.start_soon(cluster.client.chat, "hello", {"x-request-id": "queued"})
        await browser.sees("#waiting", "queued")
        await browser.point_at("#waiting td")
        await browser.sees("#waiting-paused", "Paused")


async def test_a_finger_stops_the_list_and_opens_no_row_that_has_just_moved(nursery, browser):
    cluster = await start_cluster(nursery, "none")
    await cluster.client.chat("hello", {"x-request-id": "first"})
    await browser.go(cluster.daemon.admin_url)
    point = await browser.point_at("#decisions [data-value=first]")
    await browser.send("Input.dispatchMouseEvent", type="mouseMoved", x=1, y=1)
    # However slow this machine is, the tap comes an instant after the move.
    await browser.evaluate("clock = performance.now(); performance.now = () => clock")
    await cluster.client.chat("hello", {"x-request-id": "second"})
    await browser.sees("#decisions", "second")
    await browser.tap(point)
    await browser.sees("#toast", "had just moved")
    await cluster.client.chat("hello", {"x-request-id": "third"})
    await browser.sees("#paused", "Paused")
    await browser.evaluate("clock += 30000")
    await browser.sees("#decisions", "third")


async def test_an_overlong_token_is_refused_like_any_other(nursery, browser):
    cluster = await start_cluster(nursery, "none", admin_token="right")
    await browser.go(cluster.daemon.admin_url)
    await browser.sees("#login", "admin_token")
    await browser.type("x" * 100_000)
    await browser.press("Enter")
    await browser.sees("#login-error", "not accepted")
    await browser.type("right")
    await browser.press("Enter")
    await browser.sees("#link", "Live")


async def test_a_drain_that_gets_no_answer_says_that_it_waits(nursery, browser):
    cluster = await start_cluster(nursery, "none", "none")
    await browser.go(cluster.daemon.admin_url)
    await eventually(partial(browser.count, "[data-action=drain]"))
    await browser.evaluate("fetch = () => new Promise(() => {})")
    await browser.click("[data-action=drain]")
    await browser.sees("#toast", "Waiting for the router")
