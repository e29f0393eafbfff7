"""Serves the page, and keeps each open one current over a websocket.

A browser sends a `Wish` first, and another whenever its view changes. It is sent only the latest
board, so one that reads slowly skips boards and holds up nothing but its own task.
"""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import trio
from msgspec import Struct
from quart import Blueprint, Quart, Response, abort, current_app, websocket

from actors.runtime.mailbox import Mailbox
from messages.fleet import Changed
from messages.supervision import Watching
from router.admin.dashboard.sampler import Sampler
from router.admin.dashboard.tables import Json, View, worker_table
from router.admin.guard import may_change, public, token_matches

blueprint = Blueprint("dashboard", __name__)

PROTOCOL_VERSION = 5
MAX_PAGES = 64
BAD_MESSAGE, BAD_TOKEN, TOO_MANY_PAGES = 4400, 4401, 4429  # close codes

_FIRST_WISH_SECS = 10.0
_SEND_SECS = 30.0
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_ASSETS = {
    path.name: (path.read_bytes(), f"{_TYPES[path.suffix]}; charset=utf-8")
    for path in Path(__file__).with_name("static").iterdir()
    if path.suffix in _TYPES
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)


class Wish(Struct, frozen=True):
    token: str = ""
    view: View = View()
    refresh: bool = False  # it has just changed something


class _Closing(Exception):
    """Its argument is the close code."""


def install_dashboard(app: Quart, sampler: Sampler) -> None:
    app.register_blueprint(blueprint)
    app.extensions["dashboard"] = sampler, trio.CapacityLimiter(MAX_PAGES)


@blueprint.get("/")
@blueprint.get("/dashboard/<name>")
@public
async def asset(name: str = "index.html") -> Response:
    content, kind = _ASSETS.get(name) or abort(404)
    return Response(content, headers={"Content-Security-Policy": _POLICY}, content_type=kind)


@blueprint.websocket("/dashboard/live")
@public
async def live() -> None:
    sampler, pages = current_app.extensions["dashboard"]
    await websocket.accept()
    code = BAD_MESSAGE
    try:
        with trio.fail_after(_FIRST_WISH_SECS):
            page = _Page(sampler, await _receive_wish())
        if not pages.available_tokens:
            raise _Closing(TOO_MANY_PAGES)
        async with pages:
            await page.serve()
    except* _Closing as closing:
        code = next(e.args[0] for e in closing.exceptions if isinstance(e, _Closing))
    except* trio.TooSlowError:
        pass
    await websocket.close(code)


async def _receive_wish() -> Wish:
    with suppress(ValueError, RecursionError):
        wish = msgspec.json.decode(await websocket.receive(), type=Wish)
        if not token_matches(wish.token):
            raise _Closing(BAD_TOKEN)
        return wish
    raise _Closing(BAD_MESSAGE)


@dataclass
class _Page:
    _sampler: Sampler
    _wish: Wish

    async def serve(self) -> None:
        with self._sampler.board.changes() as stale:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._send_boards, stale)
                while True:
                    self._wish = await _receive_wish()
                    self._sampler.inbox.offer(Watching(self._wish.refresh))
                    stale.offer(Changed())

    async def _send_boards(self, stale: Mailbox[Changed]) -> None:
        tables: Json = {}
        tabled: object = None
        while True:
            if not token_matches(self._wish.token):  # a reload may have changed it
                raise _Closing(BAD_TOKEN)
            self._sampler.inbox.offer(Watching())
            if board := self._sampler.board.value:
                overview, view = board.overview, self._wish.view
                if tabled != (overview, view):
                    tabled = overview, view
                    workers = worker_table(overview.survey, view)
                    tables = {"workers": workers, "actors": overview.actors.table(view)}
                head = {"version": PROTOCOL_VERSION, "now": time.time(), "view": view}
                head["may_change"] = may_change(self._wish.token)
                decisions = board.notable if view.notable else board.decisions
                latest = {"points": board.points, "decisions": decisions}
                message = msgspec.json.encode(head | overview.summary | tables | latest)
                with trio.fail_after(_SEND_SECS):
                    await websocket.send(message.decode())
            await trio.sleep(0.1)  # typing in a filter must not keep the router busy
            await stale.receive()
