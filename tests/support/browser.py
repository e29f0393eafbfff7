"""Headless Chromium, driven through its DevTools protocol."""

import base64
import json
import os
import shutil
from contextlib import asynccontextmanager
from itertools import count

import pytest
import trio
from trio_websocket import open_websocket_url

from tests.support.command import running
from tests.support.waiting import eventually

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--remote-debugging-port=0",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
)
_KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27}


@asynccontextmanager
async def open_browser(folder):
    async with running(
        ["chromium", *_FLAGS, f"--user-data-dir={folder}", "about:blank"]
    ) as program:
        announced = folder / "DevToolsActivePort"
        await eventually(lambda: announced.exists() and "\n" in announced.read_text(), timeout=60)
        port, path = announced.read_text().split()
        url = f"ws://127.0.0.1:{port}{path}"
        async with open_websocket_url(url, max_message_size=2**26, message_queue_size=999) as link:
            browser = Browser(link)
            await browser.open_tab()
            yield browser
        program.process.terminate()
        await program.wait()


class Browser:
    def __init__(self, link):
        self.complaints = []  # uncaught exceptions, and what the page's policy refused
        self._link = link
        self._ids = count(1)
        self._session = {}

    async def open_tab(self):
        target = await self.send("Target.createTarget", url="about:blank")
        self._session = await self.send("Target.attachToTarget", flatten=True, **target)
        await self.send("Runtime.enable")
        await self.send("Log.enable")
        await self.resize(1440, 1000)

    async def send(self, method, **params):
        number = next(self._ids)
        command = {"id": number, "method": method, "params": params, **self._session}
        with trio.fail_after(60):
            await self._link.send_message(json.dumps(command))
            while (message := json.loads(await self._link.get_message())).get("id") != number:
                source = message.get("params", {}).get("entry", {}).get("source")
                if message.get("method") == "Runtime.exceptionThrown" or source == "security":
                    self.complaints.append(message["params"])
        assert "result" in message, message
        return message["result"]

    async def go(self, url):
        await self.send("Page.navigate", url=url)

    async def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        await self.send("Emulation.setDeviceMetricsOverride", **size)

    async def evaluate(self, expression):
        reply = await self.send("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    async def text(self, selector):
        """What is visible of the first element that matches."""
        # Nothing is painted until every style sheet is in, yet one alone can unhide an element.
        visible = "document.readyState == 'complete' && e?.checkVisibility()"
        return await self.evaluate(f"(e => {visible} ? e.innerText : '')({_find(selector)})")

    async def sees(self, selector, text):
        async def is_shown():
            shown = await self.text(selector)
            assert text in shown, f"{selector} shows {shown!r}"
            return True

        await eventually(is_shown)

    async def click(self, selector):
        middle = f"""(e => {{
            if (!e) return null;
            e.scrollIntoView({{block: "center"}});
            const box = e.getBoundingClientRect();
            return box.width && {{x: box.x + box.width / 2, y: box.y + box.height / 2}};
        }})({_find(selector)})"""
        hit = "document.elementFromPoint({x}, {y})"

        async def is_clicked():
            if not (point := await self.evaluate(middle)):
                return False
            await self.send("Input.dispatchMouseEvent", type="mouseMoved", **point)
            # One step, since a live page may move between a press and its release.
            return await self.evaluate(
                f"(e => e.contains({hit.format(**point)}) && !e.focus() && !e.click())"
                f"({_find(selector)})"
            )

        await eventually(is_clicked)

    async def point_at(self, selector):
        """Move the mouse there, and rest as a person would. Gives the place."""
        middle = f"""(e => {{
            e?.scrollIntoView({{block: "nearest"}});
            const box = e?.getBoundingClientRect();
            return box?.width && {{x: box.x + box.width / 2, y: box.y + box.height / 2}};
        }})({_find(selector)})"""
        point = await eventually(lambda: self.evaluate(middle))
        await self.send("Input.dispatchMouseEvent", type="mouseMoved", **point)
        await trio.sleep(0.8)
        return point

    async def click_at(self, point, nth=1):
        """Whatever is there by now. `nth` is 2 for the second half of a double click."""
        for kind in ("mousePressed", "mouseReleased"):
            await self.send(
                "Input.dispatchMouseEvent", type=kind, button="left", clickCount=nth, **point
            )

    async def tap(self, point):
        await self.send("Emulation.setTouchEmulationEnabled", enabled=True)
        await self.send("Input.dispatchTouchEvent", type="touchStart", touchPoints=[point])
        await self.send("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])

    async def count(self, selector):
        return await self.evaluate(f"document.querySelectorAll({json.dumps(selector)}).length")

    async def screenshot(self, path):
        size = (await self.send("Page.getLayoutMetrics"))["cssContentSize"]
        whole = {"clip": size | {"scale": 1}, "captureBeyondViewport": True}
        picture = await self.send("Page.captureScreenshot", **whole)
        await trio.Path(path).write_bytes(base64.b64decode(picture["data"]))

    async def type(self, text):
        await self.send("Input.insertText", text=text)

    async def press(self, key):
        event = {"key": key, "code": key, "windowsVirtualKeyCode": _KEY_CODES[key]}
        text = "\r" if key == "Enter" else ""
        await self.send("Input.dispatchKeyEvent", type="keyDown", text=text, **event)
        await self.send("Input.dispatchKeyEvent", type="keyUp", **event)

    async def tab_to(self, selector):
        for _ in range(100):
            await self.press("Tab")
            if await self.has_focus(selector):
                return
        raise AssertionError(f"Tab never reaches {selector}")

    async def has_focus(self, selector):
        return await self.evaluate(f"document.activeElement.matches({json.dumps(selector)})")


def _find(selector):
    return f"document.querySelector({json.dumps(selector)})"
