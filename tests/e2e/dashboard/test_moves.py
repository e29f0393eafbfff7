"""Moving streams and ending a request, in a real browser."""

from contextlib import AsyncExitStack

from tests.e2e.dashboard.page import CUT_OFF, look_up
from tests.e2e.moves.draining import LONG, begun, patch, two_workers
from tests.support.browser import needs_chromium
from tests.support.streams import CHAT, heard

pytestmark = needs_chromium


async def test_one_stream_moves_and_the_other_is_ended(nursery, browser):
    cluster, first, second = await two_workers(nursery)
    row = f"#workers tr[data-key='{first.url}']"
    await browser.go(cluster.daemon.admin_url)
    await browser.sees("#link", "Live")
    async with AsyncExitStack() as stack:
        moves = await begun(stack, cluster, CHAT, LONG, {"x-request-id": "moves"})
        stays = await begun(stack, cluster, CHAT, LONG, {"x-request-id": "stays"}, n=2)
        await patch(cluster, second, draining=False)
        await browser.sees("#findings", "2 of 2")
        await browser.click(f"{row} [data-action=drainAndMove]")
        assert heard(CHAT, (await moves.read()).events).text == " sim" * LONG
        await browser.sees(row, "moving streams")
        await look_up(browser, "moves")
        await browser.sees("#dialog", "A move, since its worker is being drained")
        assert "retry" not in await browser.text("#dialog")
        await browser.press("Escape")
        await look_up(browser, "stays")
        await browser.sees("#dialog", "declined: several answers")
        assert not await browser.evaluate(CUT_OFF)
        await browser.click("#dialog [data-action=endRequest]")
        await browser.click("#dialog [data-action=confirm]")
        assert (await stays.read()).events[-1]["error"]["code"] == "ended_by_operator"
    await browser.sees(row, "idle")
    await browser.click(f"{row} [data-action=resume]")
    await browser.sees(row, "ready")
