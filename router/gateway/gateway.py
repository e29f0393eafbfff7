"""The gateway's own routes, the path of a relayed request, and draining."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import unquote

import msgspec
import structlog
import trio

from actors.attempt import Attempt
from actors.runtime.replies import NoAnswer, ask
from messages.limits import Leave
from messages.load import InspectSelector, SelectorStatus
from messages.routing import StopAdmitting
from router.apis import api_for, find_endpoint, wrong_method
from router.gateway.cors import allow_origin, answer_preflight, is_preflight
from router.gateway.dispatch import Dispatcher
from router.gateway.headers import request_id
from router.gateway.keys import Keys
from router.gateway.models import Rediscovery, model_cards, not_served
from router.gateway.plan import PromptReader, make_plan
from router.gateway.relay import Relay, Summary
from router.gateway.request_log import RequestLog
from router.http.client import HttpClient
from router.http.compression import inflated
from router.http.link import LinkError
from router.http.server import Exchange, HttpServer
from router.http.wire import JSON, RefusalError
from router.process.metrics import Metrics
from router.tree import Core

_PROBES = ("/health", "/readiness")
_MODELS = "/v1/models"
_CLIENT_LEFT = 499
_FAREWELL_SECS = 1.0
_HANDOVER_SECS = 0.25
_SWEEP_SECS = 0.25

_log = structlog.get_logger()


class _Passage:
    """One request: how to stop it, and what has become known of it."""

    def __init__(self, exchange: Exchange, timeout: float) -> None:
        self.exchange = exchange
        self.id = request_id(exchange.headers)
        self.began = trio.current_time()
        self.deadline = self.began + timeout
        self.interrupted = False
        self.counted = True  # in the metrics, which are of relayed requests
        self.route = "other"
        self.model = ""
        self.key_name: str | None = None
        self.ticket: Leave | None = None
        self.worker: str | None = None
        self.attempt: Attempt | None = None
        self.relay: Relay | None = None
        self.refusal: str | None = None  # the code of our own error
        self.cause: str | None = None  # its message, if the fault is not the client's

    def interrupt(self) -> None:
        self.interrupted = True
        self.exchange.interrupt()

    def refuse(self, refusal: RefusalError) -> None:
        self.refusal = refusal.code
        self.cause = str(refusal) if refusal.status >= 500 else None
        refusal.headers["x-request-id"] = self.id
        self.use_envelope()

    def use_envelope(self) -> None:
        self.exchange.error_body = api_for(self.exchange.path).error_body

    def time_out(self) -> None:
        if self.attempt and not self.relay and (booking := self.attempt.booking):
            # The worker never answered, but the client may have asked for that long an answer.
            self.attempt.finish("declined")
            self.attempt.blame(booking.worker, proven=False)
        self.interrupt()


class Gateway:
    def __init__(
        self, core: Core, client: HttpClient, prompts: PromptReader, metrics: Metrics
    ) -> None:
        self.draining = False
        self._keeps_alive = True
        self._core = core
        self._client = client
        self._prompts = prompts
        self._metrics = metrics
        self._dispatcher = Dispatcher(core, client, metrics)
        self._keys = Keys(core)
        self._rediscovery = Rediscovery(core.fleet)
        self._log = RequestLog()
        self._server = HttpServer(self._handle, core.config, self._refused)
        self._open: set[_Passage] = set()
        self._drained = trio.Event()
        self._had_initial_workers = False
        metrics.open_connections.set_function(lambda: self._server.open_connections)
        metrics.held_bytes.set_function(lambda: self._server.bodies.total)

    async def serve(self, listeners: Sequence[trio.abc.Listener[Any]]) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._server.serve, listeners)
            nursery.start_soon(self._rediscovery.run)
            nursery.start_soon(self._log.run)
            while True:  # a sweep, since a cancel scope would add a twentieth to a request's cost
                await trio.sleep(_SWEEP_SECS)
                now = trio.current_time()
                for passage in self._open:
                    if passage.deadline <= now:
                        passage.time_out()

    async def hand_over(self) -> None:
        """Make clients connect anew, to the socket's next owner, and refuse none meanwhile."""
        self._end_keep_alive()
        await trio.sleep(_HANDOVER_SECS)  # for requests that are on their way
        self._server.close_idle()

    async def drain(self) -> None:
        """Refuse new work, and return once open requests have ended or been broken off."""
        self.draining = True
        self._core.selector.deliver(StopAdmitting())
        self._end_keep_alive()
        if self._open:
            with trio.move_on_after(self._core.config.value.shutdown_grace_period_secs):
                await self._drained.wait()
            for passage in self._open:
                passage.interrupt()
            with trio.move_on_after(_FAREWELL_SECS):
                await self._drained.wait()

    async def unready_reason(self) -> str | None:
        """Why /readiness answers 503, or None if it answers 200."""
        if self.draining:
            return "The router is shutting down."
        try:
            status: SelectorStatus = await ask(self._core.selector, InspectSelector, timeout=2)
        except NoAnswer:
            return "The router's selector is not answering."
        needed = 1 if self._had_initial_workers else self._core.config.value.min_initial_workers
        if status.available_workers < needed:
            return f"Workers available: {status.available_workers}; needed: {needed}."
        if not status.serving:
            return "The available workers lack a role: a prefill worker needs a decode worker."
        self._had_initial_workers = True
        return None if self._prompts.ready else "Tokenizers are still loading."

    def _end_keep_alive(self) -> None:
        self._keeps_alive = False
        for passage in self._open:
            passage.exchange.keep_alive = False

    async def _handle(self, exchange: Exchange) -> None:
        if not self._keeps_alive:
            exchange.keep_alive = False
        if "origin" in exchange.headers:
            allow_origin(exchange, self._core.config.value)
        if exchange.path in _PROBES and not is_preflight(exchange):
            await self._answer_probe(exchange)
            return
        passage = _Passage(exchange, self._core.config.value.request_timeout_secs)
        self._open.add(passage)
        status = _CLIENT_LEFT
        try:
            await self._pass_on(passage)
        except RefusalError as refusal:
            status = refusal.status
            passage.refuse(refusal)
            await exchange.refuse(refusal)
        except Exception:
            status = 500
            passage.use_envelope()
            raise
        finally:
            if passage.interrupted:
                await self._break_off(passage)
            self._close(passage, exchange.status or status)

    async def _break_off(self, passage: _Passage) -> None:
        with trio.move_on_after(_FAREWELL_SECS, shield=True), suppress(LinkError):
            if passage.relay:
                await passage.relay.break_off(self._interruption())
            elif not passage.exchange.status:
                passage.refuse(refusal := self._interruption())
                await passage.exchange.refuse(refusal)

    async def _pass_on(self, passage: _Passage) -> None:
        exchange, core, metrics = passage.exchange, self._core, self._metrics
        if is_preflight(exchange):
            passage.counted = False
            await answer_preflight(exchange)
            return
        if lists_models := exchange.path == _MODELS or exchange.path.startswith(f"{_MODELS}/"):
            passage.route, passage.counted = _MODELS, False
        if key := self._keys.identify(exchange.headers):
            passage.key_name = key.name
            exchange.tenant = key.name if self._keys.several else None
        if lists_models:
            await self._answer_models(exchange)
            return
        if exchange.headers.get("upgrade", "").lower() == "websocket":
            message = "The router serves no websockets; use HTTP."
            raise RefusalError(426, "websocket_not_supported", message)
        endpoint, stored_id = find_endpoint(exchange.method, exchange.path)
        passage.route = endpoint.name
        if self.draining:
            raise self._interruption()
        if key and (ticket := self._keys.ticket(key)):
            passage.ticket = ticket
            await self._keys.enter(ticket)
        plan = await make_plan(
            exchange,
            endpoint,
            passage.id,
            await self._read_body(exchange),
            core,
            self._prompts,
            stored_id=stored_id,
            key=key,
            rediscovery=self._rediscovery,
            metrics=metrics,
        )
        passage.model = plan.request.model
        summary = Summary(passage.id, passage.began, endpoint, passage.model)
        with core.attempt() as attempt:
            passage.attempt = attempt
            answer = await self._dispatcher.dispatch(plan, attempt)
            try:
                metrics.released_bytes += len(plan.body)
                del plan  # nothing is retried from here on, and a stream may last for minutes
                self._server.bodies.release(exchange)
                passage.worker = answer.booking.worker.url
                passage.relay = Relay(
                    exchange, summary, answer, attempt, core.config.value, metrics
                )
                await passage.relay.run()
            finally:
                self._client.release(answer.upstream)

    async def _read_body(self, exchange: Exchange) -> bytes:
        body = await exchange.read_body()
        if coding := exchange.headers.pop("content-encoding", None):
            grows_to = partial(self._server.bodies.hold, exchange, config=self._core.config.value)
            return await inflated(body, coding, grows_to)
        return body

    def _close(self, passage: _Passage, status: int) -> None:
        self._open.remove(passage)
        if passage.ticket:
            self._keys.leave(passage.ticket)
        if self.draining and not self._open:
            self._drained.set()
        self._report(passage, status)

    def _refused(self, exchange: Exchange, refusal: RefusalError) -> None:
        allow_origin(exchange, self._core.config.value)
        passage = _Passage(exchange, 0)
        passage.refuse(refusal)
        self._report(passage, refusal.status)

    def _report(self, passage: _Passage, status: int) -> None:
        seconds = trio.current_time() - passage.began
        if passage.counted:
            self._metrics.request_ended(passage.route, passage.model, status, seconds)
        broke = passage.relay.failure if passage.relay else None
        failed, refused = status >= 500 or broke, 400 <= status < _CLIENT_LEFT
        # Even a line that is filtered out costs microseconds.
        if self._core.config.value.log_level != "debug" and not (
            (failed or refused) and self._log.has_room(passage.key_name, status)
        ):
            return
        write = _log.warning if failed else _log.info if refused else _log.debug
        write(
            "request failed" if failed else "request refused" if refused else "request",
            request=passage.id,
            method=passage.exchange.method,
            route=passage.route,
            status=status,
            code=passage.refusal,
            error=passage.cause or broke,
            model=passage.model or None,
            worker=passage.worker,
            client=passage.key_name,
            seconds=round(seconds, 4),
        )

    def _interruption(self) -> RefusalError:
        if self.draining:
            return RefusalError(503, "shutting_down", "The router is shutting down.")
        seconds = self._core.config.value.request_timeout_secs
        message = f"The request took over {seconds:g} s (request_timeout_secs)."
        return RefusalError(504, "request_timeout", message)

    async def _answer_probe(self, exchange: Exchange) -> None:
        _require_get(exchange)
        if exchange.path == "/readiness" and (reason := await self.unready_reason()):
            raise RefusalError(503, "not_ready", reason)
        await exchange.respond(200, JSON, b'{"status":"ok"}')

    async def _answer_models(self, exchange: Exchange) -> None:
        _require_get(exchange)
        if name := unquote(exchange.path.removeprefix(_MODELS).removeprefix("/")):
            await self._rediscovery.look_for(name)
        cards = model_cards(fleet := self._core.fleet.value)
        if name and name not in cards:
            raise not_served(fleet, name)
        content = cards[name] if name else {"object": "list", "data": list(cards.values())}
        await exchange.respond(200, JSON, msgspec.json.encode(content))


def _require_get(exchange: Exchange) -> None:
    if exchange.method not in ("GET", "HEAD"):
        raise wrong_method(exchange.path, ("GET", "HEAD"))
