"""The path of a request through the gateway, and whether the gateway takes requests at all."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import trio
from msgspec.structs import replace

from actors.runtime.replies import NoAnswer, ask
from messages.limits import Leave
from messages.load import InspectSelector, SelectorStatus
from messages.routing import StopAdmitting
from router.apis import find_endpoint, require_get
from router.gateway.accept.cors import allow_origin, answer_preflight, is_preflight
from router.gateway.accept.keys import Keys
from router.gateway.dispatch.dispatcher import Dispatcher
from router.gateway.plan.models import MODELS_PATH, Rediscovery, answer_models
from router.gateway.plan.planner import make_plan
from router.gateway.relay.meter import Meter
from router.gateway.relay.relay import Relay, error_in_place_of_stream
from router.gateway.report.request_log import CLIENT_LEFT, PROBES, RequestLog
from router.gateway.report.trace import outline
from router.gateway.request import OpenRequest
from router.http.client import HttpClient
from router.http.compression import inflated
from router.http.link import LinkError
from router.http.server import Exchange, HttpServer
from router.http.wire import JSON, Headers, RefusalError, internal_error
from router.process.metrics import Metrics
from router.process.threads import working_for
from router.process.tracing import tracer
from router.prompts import Prompts
from router.tree import CoreAccess

if TYPE_CHECKING:
    from router.gateway.report.spans import Spans

_FAREWELL_SECS = 1.0
_HANDOVER_SECS = 0.25
_LAST_IDLE_SECS = 2.0


def _span_starter() -> "Callable[[str, Headers], Spans] | None":
    if not (found := tracer()):
        return None
    from router.gateway.report.spans import Spans  # it needs the extra

    return partial(Spans, found)


class Gateway:
    def __init__(
        self, core: CoreAccess, client: HttpClient, prompts: Prompts, metrics: Metrics
    ) -> None:
        self.draining = False
        self._unready = False
        self._keeps_alive = True
        self._core = core
        self._prompts = prompts
        self._metrics = metrics
        self._dispatcher = Dispatcher(core, client, metrics)
        self.transports = self._dispatcher.transports
        self._keys = Keys(core)
        self._rediscovery = Rediscovery(core.fleet)
        self._log = RequestLog(core.config, metrics)
        self._server = HttpServer(self._handle, core.config, self._refused)
        self._start_spans = _span_starter()
        self._open: set[OpenRequest] = set()
        self._drained = trio.Event()
        self.had_initial_workers = False
        metrics.open_connections.set_function(lambda: self._server.open_connections)
        metrics.held_bytes.set_function(lambda: self._server.bodies.total)

    @property
    def open_connections(self) -> int:
        return self._server.open_connections

    async def serve(self, listeners: Sequence[trio.abc.Listener[Any]]) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._server.serve, listeners)
            nursery.start_soon(self._rediscovery.run)
            nursery.start_soon(self._log.run)

    def go_unready(self) -> None:
        """Serve as before, but fail /readiness, and make clients connect anew."""
        self._unready = True
        self._end_keep_alive()

    async def hand_over(self) -> None:
        """Make clients connect anew, to the socket's next owner, and refuse none meanwhile."""
        self._end_keep_alive()
        await trio.sleep(_HANDOVER_SECS)  # for requests that are on their way
        self._server.close_idle()

    async def see_out(self) -> None:
        """Serve the connections that are open until each has ended, and refuse nothing.

        A client that was promised keep-alive gets one more answer, unless it stays idle.
        """
        self._keeps_alive = False
        with trio.move_on_after(self._core.config.value.request_timeout_secs):
            await trio.sleep(_HANDOVER_SECS)  # for connections that are on their way
            while self.open_connections:
                self._server.close_idle_after(_LAST_IDLE_SECS)
                await trio.sleep(_HANDOVER_SECS)

    async def drain(self) -> None:
        """Refuse new work, and return once open requests have ended or been broken off."""
        self.draining = True
        self._core.selector.deliver(StopAdmitting())
        self._end_keep_alive()
        if self._open:
            with trio.move_on_after(self._core.config.value.shutdown_grace_period_secs):
                await self._drained.wait()
            for request in self._open:
                request.interrupt()
            with trio.move_on_after(_FAREWELL_SECS):
                await self._drained.wait()

    async def unready_reason(self) -> str | None:
        """Why /readiness answers 503, or None if it answers 200."""
        if self.draining or self._unready:
            return "The router is shutting down."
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

    def _end_keep_alive(self) -> None:
        self._keeps_alive = False
        for request in self._open:
            request.exchange.keep_alive = False

    async def _handle(self, exchange: Exchange) -> None:
        if not self._keeps_alive:
            exchange.keep_alive = False
        if "origin" in exchange.headers:
            allow_origin(exchange, self._core.config.value)
        if exchange.path in PROBES and not is_preflight(exchange):
            await self._answer_probe(exchange)
            return
        request = OpenRequest(exchange, self._core.config.value.request_timeout_secs)
        if self._start_spans:
            request.spans = self._start_spans(exchange.method, exchange.headers)
        self._open.add(request)
        request.start()
        status = CLIENT_LEFT
        try:
            await self._pass_on(request)
        except RefusalError as refusal:
            status = refusal.status
            await request.refuse(refusal)
        except Exception:
            status = 500
            request.use_envelope()
            if request.keep_alive and not request.relay:
                await request.refuse(internal_error())
            raise
        finally:
            if request.interrupted:
                await self._break_off(request)
            self._close(request, exchange.status or status)

    async def _break_off(self, request: OpenRequest) -> None:
        with trio.move_on_after(_FAREWELL_SECS, shield=True), suppress(LinkError):
            if request.relay:
                await request.relay.break_off(self._interruption())
            elif not request.exchange.finished:
                await request.refuse(self._interruption())

    async def _pass_on(self, request: OpenRequest) -> None:
        exchange, core, metrics = request.exchange, self._core, self._metrics
        if is_preflight(exchange):
            request.counted = False
            await answer_preflight(exchange)
            return
        if lists_models := exchange.path == MODELS_PATH or exchange.path.startswith(
            f"{MODELS_PATH}/"
        ):
            request.route, request.counted = MODELS_PATH, False
        if key := self._keys.identify(exchange.headers):
            request.key_name = key.name
            working_for.set(key.name)
            exchange.tenant = key.name if core.config.value.has_several_keys else None
        cache_secrets = self._keys.cache_secrets  # a reload may take the key out of later ones
        if lists_models:
            await answer_models(exchange, self._rediscovery, core.config.value, key)
            return
        if exchange.headers.get("upgrade", "").lower() == "websocket":
            message = "The router serves no websockets; use HTTP."
            raise RefusalError(426, "websocket_not_supported", message)
        endpoint, stored_id = find_endpoint(exchange.method, exchange.path)
        request.route = endpoint.name
        if self.draining:
            raise self._interruption()
        if key and (ticket := self._keys.ticket(key)):
            request.ticket = ticket
            await self._keys.enter(ticket, needs_tokens=stored_id is None)
        plan = await make_plan(
            exchange,
            endpoint,
            request.id,
            await self._read_body(exchange),
            core,
            self._prompts,
            stored_id=stored_id,
            key=key,
            cache_secrets=cache_secrets,
            rediscovery=self._rediscovery,
            metrics=metrics,
            is_observed=bool(self._log.readers or request.spans or core.config.value.record_trace),
        )
        request.model, request.streamed = plan.request.model, plan.request.streamed
        request.stores = plan.stores
        request.keep_alive_in_queue = core.config.value.keep_alive_in_queue
        if request.spans:
            plan = replace(plan, spans=request.spans)
        if endpoint.prefills and core.config.value.record_trace:
            request.outline = outline(plan.request, core.key.recording)
        on_earlier = None
        if plan.billing:
            request.meter = meter = Meter(plan)
            ticket = request.ticket if key and key.tokens_per_minute else None
            if plan.request.follows_response:
                on_earlier = partial(self._reserve_continuation, meter, ticket)
            elif ticket:
                await self._keys.reserve(ticket, meter.reservation)
        with core.attempt() as attempt:
            request.attempt, attempt.on_wait = attempt, request.note_wait
            answer = await self._dispatcher.dispatch(plan, attempt, request.note_send, on_earlier)
            try:
                metrics.released_bytes += len(plan.body)
                hides_usage = plan.asks_usage_of(answer.booking.worker)
                del plan  # nothing is retried from here on, and a stream may last for minutes
                self._server.bodies.release(exchange)
                request.worker = answer.booking.worker.url
                if request.keep_alive:
                    if not answer.streamed:
                        attempt.finish("declined")
                        raise error_in_place_of_stream(answer)
                    await request.keep_alive.finish()
                request.relay = Relay(
                    request, endpoint, answer, attempt, core.config.value, metrics, hides_usage
                )
                await request.relay.run()
            finally:
                answer.response.release()

    async def _reserve_continuation(
        self, meter: Meter, ticket: Leave | None, earlier_tokens: int | None
    ) -> None:
        meter.continues(earlier_tokens)
        if ticket:
            await self._keys.reserve(ticket, meter.reservation)

    async def _read_body(self, exchange: Exchange) -> bytes:
        body = await exchange.read_body()
        if coding := exchange.headers.pop("content-encoding", None):
            grows_to = partial(self._server.bodies.hold, exchange, config=self._core.config.value)
            return await inflated(body, coding, grows_to)
        return body

    def _close(self, request: OpenRequest, status: int) -> None:
        self._open.remove(request)
        request.close()
        if self.draining and not self._open:
            self._drained.set()
        finished = self._log.report(request, status)
        if request.ticket:
            meter = request.meter
            self._keys.leave(request.ticket, meter.charge(finished) if meter and finished else 0)

    def _refused(self, exchange: Exchange, refusal: RefusalError) -> None:
        allow_origin(exchange, self._core.config.value)
        request = OpenRequest(exchange, 0)
        request.note_refusal(refusal)
        self._log.report(request, refusal.status)

    def _interruption(self) -> RefusalError:
        if self.draining:
            return RefusalError(503, "shutting_down", "The router is shutting down.")
        seconds = self._core.config.value.request_timeout_secs
        message = f"The request took over {seconds:g} s (request_timeout_secs)."
        return RefusalError(504, "request_timeout", message)

    async def _answer_probe(self, exchange: Exchange) -> None:
        require_get(exchange)
        if exchange.path == "/readiness" and (reason := await self.unready_reason()):
            raise RefusalError(503, "not_ready", reason)
        await exchange.respond(200, JSON, b'{"status":"ok"}')
