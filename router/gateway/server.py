"""Whether the gateway takes requests at all: its connections, its readiness and its shutdown."""

import os
from collections.abc import Sequence
from typing import Any

import trio

from actors.runtime.replies import NoAnswer, ask
from messages.load import InspectSelector, SelectorStatus
from messages.requests import RequestFilter, RequestView
from messages.routing import StopAdmitting
from router.apis import require_get
from router.gateway.accept.acceptor import shutting_down
from router.gateway.accept.cors import allow_origin, is_preflight
from router.gateway.gateway import Gateway
from router.gateway.relay.errors import FAREWELL_SECS, note_refusal
from router.gateway.report.reporter import ENDED_BY_OPERATOR, PROBES
from router.gateway.request import OpenRequest
from router.http.client import HttpClient
from router.http.server import Exchange, HttpServer
from router.http.wire import JSON, RefusalError
from router.process.metrics import Metrics
from router.prompts import Prompts
from router.tree import CoreAccess

_HANDOVER_SECS = 0.25
_LAST_IDLE_SECS = 2.0


class GatewayServer:
    def __init__(
        self, core: CoreAccess, client: HttpClient, prompts: Prompts, metrics: Metrics
    ) -> None:
        self._core, self._prompts = core, prompts
        self._http = HttpServer(self._handle, core.config, self._refused)
        self._gateway = gateway = Gateway(core, client, prompts, metrics, self._http.bodies)
        self.transports = gateway.dispatcher.transports
        # Loops that must run beside `serve`, by name.
        self.upkeep = {
            "rediscovery": gateway.rediscovery.run,
            "failure_log": gateway.reporter.log.run,
        }
        self.had_initial_workers = False
        self._unready = False
        self._keeps_alive = True
        self._open: set[OpenRequest] = set()
        self._drained = trio.Event()
        metrics.open_connections = lambda: self._http.open_connections
        metrics.held_bytes = lambda: self._http.bodies.total
        metrics.kept_bytes = lambda: gateway.kept_room.total

    @property
    def open_connections(self) -> int:
        return self._http.open_connections

    @property
    def draining(self) -> bool:
        return self._gateway.acceptor.draining

    async def serve(self, listeners: Sequence[trio.abc.Listener[Any]]) -> None:
        await self._http.serve(listeners)

    async def _handle(self, exchange: Exchange) -> None:
        """Every request begins here, once its head has arrived."""
        if not self._keeps_alive:
            exchange.keep_alive = False
        if "origin" in exchange.headers:
            allow_origin(exchange, self._core.config.value)
        if exchange.path in PROBES and not is_preflight(exchange):
            await self._answer_probe(exchange)
            return
        self._open.add(request := OpenRequest(exchange, self._core.attempt()))
        try:
            await self._gateway.serve(request)
        finally:
            self._open.remove(request)
            if not self._open and self.draining:
                self._drained.set()

    def _refused(self, exchange: Exchange, refusal: RefusalError) -> None:
        """The HTTP server itself has refused a request's head."""
        allow_origin(exchange, self._core.config.value)
        request = OpenRequest(exchange, self._core.attempt())
        note_refusal(request, refusal)
        self._gateway.reporter.report(request)

    async def _answer_probe(self, exchange: Exchange) -> None:
        require_get(exchange)
        if exchange.path == "/readiness" and (reason := await self.unready_reason()):
            raise RefusalError(503, "not_ready", reason)
        await exchange.respond(200, JSON, b'{"status":"ok"}')

    async def unready_reason(self) -> str | None:
        """Why /readiness answers 503, or None if it answers 200."""
        if self.draining or self._unready:
            return str(shutting_down())
        try:
            status: SelectorStatus = await ask(self._core.selector, InspectSelector, timeout=2)
        except NoAnswer:
            return "The router's selector is not answering."
        needed = 1 if self.had_initial_workers else self._core.config.value.min_initial_workers
        if status.available_workers < needed:
            return f"Workers available: {status.available_workers}; needed: {needed}."
        if not status.serving:
            return "The available workers lack a role: a prefill worker needs a decode worker."
        self.had_initial_workers = True
        return None if self._prompts.ready else "Tokenizers are still loading."

    async def find_requests(self, wanted: RequestFilter, ends_them: bool) -> list[RequestView]:
        found = []
        for request in self._open:
            matches = wanted.request_id in (None, request.id) and wanted.worker in (
                None,
                request.worker,
            )
            if not matches or request.interruption or request.exchange.finished:
                continue
            view = _view_of(request)
            if wanted.handles is None or view.handle in wanted.handles:
                found.append(view)
                if ends_them:  # with a status that clients do not retry
                    message = "The router's operator ended this request."
                    request.interrupt(RefusalError(410, ENDED_BY_OPERATOR, message))
        return found

    def go_unready(self) -> None:
        """Serve as before, but fail /readiness, and make clients connect anew."""
        self._unready = True
        self._end_keep_alive()

    async def hand_over(self) -> None:
        """Make clients connect anew, to the socket's next owner, and refuse none meanwhile."""
        self._end_keep_alive()
        await trio.sleep(_HANDOVER_SECS)  # for requests that are on their way
        self._http.close_idle()

    async def see_out(self) -> None:
        """Serve the connections that are open until each has ended, and refuse nothing.

        A client that was promised keep-alive gets one more answer, unless it stays idle.
        """
        self._keeps_alive = False
        with trio.move_on_after(self._core.config.value.request_timeout_secs):
            await trio.sleep(_HANDOVER_SECS)  # for connections that are on their way
            while self.open_connections:
                self._http.close_idle_after(_LAST_IDLE_SECS)
                await trio.sleep(_HANDOVER_SECS)

    async def drain(self) -> None:
        """Refuse new work, and return once open requests have ended or been broken off."""
        self._gateway.acceptor.draining = True
        self._core.selector.deliver(StopAdmitting())
        self._end_keep_alive()
        if self._open:
            with trio.move_on_after(self._core.config.value.shutdown_grace_period_secs):
                await self._drained.wait()
            for request in self._open:
                request.interrupt(shutting_down())
            with trio.move_on_after(FAREWELL_SECS):
                await self._drained.wait()

    def _end_keep_alive(self) -> None:
        self._keeps_alive = False
        for request in self._open:
            request.exchange.keep_alive = False


def _view_of(request: OpenRequest) -> RequestView:
    return RequestView(
        request_id=request.id,
        handle=f"{os.getpid()}-{int(request.began * 1e9):x}",
        key=request.key_name,
        model=request.model or None,
        worker=request.worker,
        age_secs=round(trio.current_time() - request.began, 3),
        began=request.began,
        moves=request.moves,
    )
