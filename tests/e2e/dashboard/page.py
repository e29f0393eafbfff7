"""Steps on the dashboard that several tests take."""

import json

# Whatever scrolls sideways, or shows only a part of a name.
CUT_OFF = """[document.documentElement, ...document.querySelectorAll(".scroll, td, dialog")]
    .filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.innerText.slice(0, 80))"""


async def look_up(browser, request_id):
    await browser.evaluate(
        f"document.getElementById('request-id').value = {json.dumps(request_id)}"
    )
    await browser.click("#request-id")
    await browser.press("Enter")
