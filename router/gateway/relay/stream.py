"""Relays a stream of events, from one worker after another if it has to move."""

from collections.abc import Awaitable, Callable

import trio

from messages.config import Config
from messages.requests import MoveCause
from router.engines import engine_for
from router.gateway.dispatch.blame import FAULTS, OVERLOADS
from router.gateway.dispatch.send import Answer, event_status
from router.gateway.move.mover import Mover
from router.gateway.move.relocation import Resumed
from router.gateway.move.seam import Seam
from router.gateway.relay import keep_alive
from router.gateway.relay.events import EventStream
from router.gateway.relay.relay import Relay
from router.gateway.relay.stream_usage import without_usage_chunk, without_usage_fields
from router.gateway.request import OpenRequest
from router.http.client import HttpError, HttpTimeout
from router.http.link import LinkError
from router.http.wire import RefusalError
from router.process.metrics import Metrics

_RESUME_SECS = 1.0  # for a worker's bytes that waited while its stream was paused


class StreamRelay(Relay):
    _seam: Seam | None = None  # once the stream has been moved
    _order: MoveCause | None = None  # to move
    _is_silent = False
    _latest: bytes | None = None  # events, at the last tick

    def __init__(
        self,
        request: OpenRequest,
        answer: Answer,
        config: Config,
        metrics: Metrics,
        mover: Mover,
    ) -> None:
        super().__init__(request, answer, config, metrics)
        self._mover, self._kept = mover, mover.kept
        self._events = EventStream(request.endpoint.api)
        self._chunks = self._reported_chunks = 0
        # What sees a stream's events, in order. After the first token, most streams need none.
        self._watchers = [
            watcher
            for watcher, is_wanted in (
                (StreamRelay._await_id, self._awaits_id),
                (StreamRelay._await_first_token, answer.status == 200),
                (StreamRelay._report_progress, answer.booking.progress_every),
                (StreamRelay._meter_events, self._meter),
                (StreamRelay._amend, answer.amend),
            )
            if is_wanted
        ]

    async def _relay(self) -> None:
        events = self._events
        if not self._exchange.status:  # else keep-alives have begun the response
            self._exchange.start(200, self._headers())
        self._request.on_tick = self._tick
        events.withholds_errors = self._kept.plan is not None and self._answer.status == 200
        try:
            rest = await self._copy_despite_breaks()
        finally:
            self._request.on_tick = None
            self._finish_stream(events)  # also when cancelled: clients hang up at the last event
        await self._exchange.end(rest)

    async def _copy_despite_breaks(self) -> bytes:
        while True:
            try:
                return await self._copy_events(self._events)
            except HttpError as error:
                if self._events.is_over:
                    return b""
                self._worker_failed(error)
                timed_out = isinstance(error, HttpTimeout)
                if not await self._recover("worker_timeout" if timed_out else "worker_failed"):
                    raise

    async def _copy_events(self, events: EventStream) -> bytes:
        """From one worker after another, unless one fails. Gives what is left to write."""
        while not (self._seam and self._seam.is_over):
            if self._order:
                cause, self._order = self._order, None
                left = self._answer.booking.worker
                await self._switch(await self._mover.while_flowing(left, cause, self._copy_during))
                self._order = None
                continue
            await self._copy()
            if events.withheld:
                await self._judge_error(events)
            elif self._answer.response.complete:
                rest = self._meter_events(events.finish())
                if not events.is_over:
                    raise HttpError("the stream ended before its last event")
                return rest
        return b""

    async def _copy(self) -> None:
        """Until the response is complete, or something wants attention."""
        response = self._answer.response
        if response.errand:
            response.errand.move = self._order_move
        # The task that reads from the worker calls `_inspect_events`, and writes the result.
        await response.copy_to(self._exchange, self._inspect_events)
        if self._seam and self._seam.fault:
            raise HttpError(self._seam.fault)
        if self._is_silent:
            self._is_silent = False
            await self._exchange.send(self._request.endpoint.api.keep_alive(self._exchange.headers))

    async def _copy_during(self, work: Callable[[], Awaitable[None]]) -> bool:
        """False if the stream came to an end first. Only the copying may raise."""
        response, is_done, failure = self._answer.response, False, None

        async def run() -> None:
            nonlocal is_done
            await work()
            is_done = True
            response.call_away()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(run)
            try:
                while not (is_done or response.complete or (self._events.withheld)):
                    await self._copy()
            except (HttpError, LinkError) as error:
                failure = error
            nursery.cancel_scope.cancel()
        if failure:
            raise failure
        return is_done and not response.complete and not (self._events.is_over)

    def _order_move(self, cause: MoveCause) -> None:
        if self._mover.is_worth_asking() and not self._order:
            self._order = cause
            self._answer.response.call_away()

    def _tick(self) -> None:
        self._is_silent, self._latest = self._events.latest is self._latest, self._events.latest
        if self._is_silent:
            self._attempt.silent_secs += keep_alive.EVERY_SECS
            self._answer.response.call_away()
        else:
            self._attempt.silent_secs = 0.0

    async def _judge_error(self, events: EventStream) -> None:
        """The client gets an engine's error event only if the stream cannot go on elsewhere."""
        error, booking = events.withheld, self._answer.booking
        if event_status(booking, error) in (*FAULTS, *OVERLOADS):
            self._finish_with_error(error)
            if await self._recover("worker_error"):
                return
        events.withholds_errors, events.withheld = False, b""
        await self._exchange.send(self._pass_events(events.feed(error)))

    async def _recover(self, cause: MoveCause) -> bool:
        left = self._answer.booking.worker
        return await self._switch(await self._mover.after_break(left, cause))

    async def _switch(self, resumed: Resumed | None) -> bool:
        """To the second worker, if there is one."""
        request, idle_secs = self._request, self._config.idle_timeout_secs
        if resumed is None:
            response = self._answer.response
            response.deadline = max(response.deadline, trio.current_time() + _RESUME_SECS)
            return False
        if resumed.answer:
            self._leave_worker()
            self._answer, request.worker = resumed.answer, resumed.answer.booking.worker.url
            self._attempt = request.attempt = resumed.attempt
            self._attempt.first_token()
            self._answer.response.expect_bytes_every(idle_secs)
            self._retire(StreamRelay._amend)
        self._seam, self._order = resumed.seam, None
        request.error_code = request.error_message = None
        request.hides_usage = self._events.withholds_errors = False
        self._events.begin_anew()
        await self._exchange.send(self._pass_events(self._events.feed(resumed.events)))
        return True

    def _finish_stream(self, events: EventStream) -> None:
        self._request.had_last_event = events.ended
        usage = told = self._answer.response.usage() or events.usage()
        if self._seam:  # the selector booked the old prompt, so the new one's counts would mislead
            usage, told = self._seam.usage, None
        if error := events.error():
            self._finish_with_error(error)
        elif events.ended:
            self._attempt.finish("ok", told)
        if self._meter:
            self._meter.note(usage)
            self._meter.saw_end = events.ended

    def _finish_with_error(self, error: bytes) -> None:
        booking = self._answer.booking
        status, is_new = event_status(booking, error), self._attempt.booking
        self._attempt.finish("declined")
        # An error that opened the stream has been judged already.
        is_fault = status in FAULTS and self._answer.status == 200
        if is_fault and is_new and self._request.endpoint.prefills:
            self._attempt.blame(booking.worker, proven=False)
        self._request.error_code = "worker_error"
        self._request.error_message = f"The worker sent an error event with status {status}."

    def _inspect_events(self, data: bytes) -> bytes:
        if seam := self._seam:
            data = seam.feed(data)
        data = self._events.feed(data)
        if self._events.withheld or (seam and seam.fault):
            self._answer.response.call_away()
        return self._pass_events(data)

    def _pass_events(self, data: bytes) -> bytes:
        self._kept.add(data)
        for watcher in self._watchers:
            data = watcher(self, data)
        return data

    def _retire(self, watcher: object) -> None:
        self._watchers = [each for each in self._watchers if each is not watcher]

    def _await_id(self, events: bytes) -> bytes:
        self._look_for_id(events)
        if not self._awaits_id:
            self._retire(StreamRelay._await_id)
        return events

    def _await_first_token(self, events: bytes) -> bytes:
        if self._events.generating:
            self._retire(StreamRelay._await_first_token)
            self._request.first_token_secs = seconds = trio.current_time() - self._request.began
            self._metrics.first_token(self._request.model, self._request.key_name, seconds)
            self._attempt.first_token()
            self._answer.response.expect_bytes_every(self._config.idle_timeout_secs)
        return events

    def _report_progress(self, events: bytes) -> bytes:
        if self._events.generating:
            self._chunks += events.count(b"data:")  # an event stands for a token
            if self._chunks - self._reported_chunks >= self._answer.booking.progress_every:
                self._reported_chunks = self._chunks
                self._attempt.progress(self._chunks)
        return events

    def _meter_events(self, events: bytes) -> bytes:
        has_counts = self._meter and self._meter.read_events(events)
        if not (self._meter and self._request.hides_usage):
            return events
        if has_counts:
            events = without_usage_chunk(events)
        engine = engine_for(self._answer.booking.worker.facts.framework)
        return without_usage_fields(events) if engine.stream_usage == "every_chunk" else events

    async def _break_off(self, reason: RefusalError) -> None:
        """With an error event, unless it has had its last."""
        if self._exchange.finished:
            return
        if self._events.ended:
            await self._exchange.end()
        else:
            await super()._break_off(reason)
            await self._exchange.end(self._events.error_events(reason))
