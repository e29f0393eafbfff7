"""The dashboard in a real browser."""

from functools import partial
from typing import get_args

from msgspec.structs import replace

from actors.runtime.replies import ask
from messages.routing import Announce, HoldReason
from messages.supervision import RestartChild
from tests.support.browser import needs_chromium, open_browser
from tests.support.client import document
from tests.support.cluster import start_cluster
from tests.support.pressure import finish, held_turn, start_crowded_cluster
from tests.support.waiting import eventually

pytestmark = needs_chromium

MARKUP = "<img src=x onerror=alert(1)>"


async def test_a_crash_appears_live_and_markup_stays_text(nursery, tmp_path, monkeypatch):
    cluster = await start_cluster(nursery, "bridge", engine={"model": f"m{MARKUP}"})
    cluster.client.model = f"m{MARKUP}"
    worker = cluster.registered(cluster.workers[0])
    await cluster.admin.request("PATCH", f"/workers/{worker.id}", {"labels": {"note": MARKUP}})

    def fail(*_):
        raise ValueError(MARKUP)

    async with open_browser(tmp_path) as browser:
        await browser.go(cluster.daemon.admin_url)
        await browser.sees("#workers", f"note={MARKUP}")
        await browser.sees("#pools", f"m{MARKUP}")
        await browser.sees("#workers", "131,072 / ")

        await ask(
            cluster.core.supervisor, partial(RestartChild, f"subscriber:{worker.id}", "drill")
        )
        await browser.sees("#crashes", "drill")
        assert "All is well" in await browser.text("#findings")

        monkeypatch.setattr(cluster.core.caller, "announce", fail)
        for _ in range(3):
            cluster.core.gateway.deliver(Announce())
        await browser.sees("#findings", f"Crash loop in gateway ValueError: {MARKUP}")
        await browser.sees("#crashes", MARKUP)
        await browser.click("#actors [data-action=showCrashes][data-value=gateway]")
        await browser.sees("#dialog", "raise ValueError(MARKUP)")
        await browser.press("Escape")

        reply = await cluster.client.chat(document("a"), {"x-request-id": "a/b"})
        await browser.click("[data-action=explain][data-value='a/b']")
        await browser.sees("#dialog", f"m{MARKUP}")
        await browser.sees("#dialog .chosen", reply.worker.removeprefix("http://"))
        await browser.sees("#dialog thead", "Cost of prefill")

        assert await browser.evaluate("document.images.length") == 1  # the logo
        await browser.resize(360, 800)
        assert await browser.evaluate("document.documentElement.scrollWidth") <= 360
        assert browser.complaints == []


async def test_an_operator_signs_in_and_works_by_keyboard(nursery, tmp_path):
    cluster = await start_cluster(nursery, "none", "none", admin_token="sesame")
    worker = cluster.workers[1]
    await cluster.client.chat("hello", {"x-request-id": "first"})
    async with open_browser(tmp_path) as browser:
        await browser.go(cluster.daemon.admin_url)
        await browser.sees("#login", "admin_token")
        for token, place, text in (
            ("wrong", "#login", "not accepted"),
            ("sesame", "#findings", "2 workers are routed approximately"),
        ):
            await browser.type(token)
            await browser.press("Enter")
            await browser.sees(place, text)

        row = f"#workers [data-key='{worker.url}']"
        await browser.tab_to(f"{row} button")
        await browser.press("Enter")
        await browser.sees(row, "Resume")  # and the button keeps the focus
        assert cluster.registered(worker).draining
        await browser.press("Enter")
        await browser.sees(row, "Drain")
        assert not cluster.registered(worker).draining

        await browser.tab_to("[data-action=restart][data-value=selector]")
        await browser.press("Enter")
        await browser.sees("#dialog", "Sessions forget their workers")
        await browser.tab_to("[data-action=confirm]")
        await browser.press("Enter")
        await browser.sees("#crashes", "selector\nrestarted by an operator")
        assert (await cluster.actors())["selector"].restarts == 1

        await browser.tab_to("[data-action=explain]")
        await browser.press("Enter")
        await browser.sees("#dialog", "Request first")
        await browser.press("Escape")
        await eventually(partial(browser.has_focus, "[data-action=explain]"))

        await browser.click("#request-id")
        await browser.type("unknown")
        await browser.press("Enter")
        await browser.sees("#toast", "no recent request")
        await browser.click("#worker-search")
        await browser.type("absent")
        await browser.sees("#workers", "No worker matches")
        assert browser.complaints == []


async def test_the_page_follows_a_lost_engine_and_a_lost_router(nursery, tmp_path):
    cluster = await start_cluster(nursery, "none")
    async with open_browser(tmp_path) as browser:
        await browser.go(cluster.daemon.admin_url)
        await browser.sees("#findings", "All is well")
        await cluster.workers[0].server.stop()
        await browser.sees("#findings h2", "No worker is available")
        await browser.sees("#workers", "unhealthy")

        await cluster.router.stop()
        await browser.sees("#link", "Disconnected")
        await browser.sees("#offline", "Reconnecting")

        await cluster.workers[0].server.start()
        port = int(cluster.daemon.admin_url.rpartition(":")[2])
        cluster.config = replace(cluster.config, admin_port=port)
        await cluster.start_router()
        await browser.sees("#findings", "All is well")
        assert (await browser.text("#link"), await browser.text("#offline")) == ("Live", "")
        assert browser.complaints == []


async def test_the_page_shows_who_is_held_and_what_would_end_it(nursery, tmp_path, monkeypatch):
    async with open_browser(tmp_path) as browser:
        cluster = await start_crowded_cluster(nursery, monkeypatch)
        await browser.go(cluster.daemon.admin_url)
        await browser.sees("#working-sets", "of 13,600 tokens")
        await browser.sees("#waiting", "No request is waiting")
        async with held_turn(cluster, "newcomer") as replies:
            await browser.sees("#findings", "1 cold prompt is held for sim")
            await browser.sees("#working-sets", "About 1 more worker would end the waiting")
            await browser.sees("#waiting", "newcomer")
            await browser.click("#waiting [data-action=explain]")
            await browser.sees("#dialog", "Still waiting cold prompt: it would evict")
            await browser.press("Escape")
            await browser.resize(360, 800)
            assert await browser.evaluate("document.documentElement.scrollWidth") <= 360
            await browser.resize(1440, 1000)
            await finish(cluster, "a")
            await finish(cluster, "b")
            await eventually(lambda: replies)
        await browser.sees("#waiting", "No request is waiting")
        await browser.click("#decisions [data-value='newcomer']")
        await browser.sees("#dialog", "Why it waited\ncold prompt")

        for second in range(16):
            await cluster.client.chat(f"It is 09:00:{second:02}.\n{'Be brief. ' * 200}")
        await browser.sees("#findings", "Move what changes")
        assert browser.complaints == []


async def test_the_printed_address_signs_in_with_the_token_that_the_router_made(nursery, tmp_path):
    cluster = await start_cluster(nursery, "none", api_key="k")
    async with open_browser(tmp_path) as browser:
        await browser.go(cluster.daemon.dashboard_url)
        await browser.sees("#workers", "Drain")
        assert await browser.evaluate("location.hash") == ""


async def test_every_reason_to_wait_has_plain_words(nursery, tmp_path):
    cluster = await start_cluster(nursery, "none")
    async with open_browser(tmp_path) as browser:
        await browser.go(cluster.daemon.admin_url)
        await browser.sees("#workers", "ready")
        module = "new URL('pressure.js', document.querySelector('script[type=module]').src)"
        await browser.evaluate(f"import({module}).then(m => window.why = m.whyWaiting)")
        await eventually(partial(browser.evaluate, "!!window.why"))
        for reason in get_args(HoldReason):
            assert len((await browser.evaluate(f"why('{reason}')")).split()) > 3, reason
