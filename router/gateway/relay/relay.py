"""Copies a worker's response to the client, and reports on it to the selector."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from messages.config import Config
from messages.requests import MoveCause
from router.apis.usage import TAIL_BYTES, response_id
from router.engines import engine_for
from router.gateway.accept.cors import without_cors
from router.gateway.dispatch.blame import FAULTS, OVERLOADS
from router.gateway.dispatch.send import Answer, event_status
from router.gateway.move.mover import Mover
from router.gateway.move.relocation import Resumed
from router.gateway.move.seam import Seam
from router.gateway.relay.errors import FAREWELL_SECS, error_in_place_of_stream
from router.gateway.relay.events import EventStream
from router.gateway.relay.keep_alive import KeepAlive
from router.gateway.relay.stream_usage import without_usage_chunk, without_usage_fields
from router.gateway.request import OpenRequest
from router.http.client import HttpError, HttpTimeout
from router.http.link import LinkError
from router.http.wire import Headers, RefusalError, end_to_end
from router.process.metrics import Metrics


class Relay:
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
        mover: Mover | None,
    ) -> None:
        self._mover, self._kept = mover, mover.kept if mover else None
        self._request, self._answer, self._config, self._metrics = request, answer, config, metrics
        self._exchange, self._attempt = request.exchange, request.attempt
        self._meter = request.meter if answer.status < 400 else None
        self._events = EventStream(request.endpoint.api) if answer.streamed else None
        self._awaits_id = request.stores and answer.status == 200
        self._tail = b""
        self._chunks = self._reported_chunks = 0
        # What sees a stream's events, in order. After the first token, most streams need none.
        self._watchers = [
            watcher
            for watcher, is_wanted in (
                (Relay._look_for_id, self._awaits_id),
                (Relay._await_first_token, answer.status == 200),
                (Relay._report_progress, answer.booking.progress_every),
                (Relay._meter_events, self._meter),
                (Relay._amend, answer.amend),
            )
            if is_wanted
        ]

    async def run(self) -> None:
        request, answer = self._request, self._answer
        if answer.prefill and self._meter:
            self._meter.prefilled_elsewhere(answer.prefill_usage)
        try:
            if request.stream_keep_alive:
                await self._take_over_from(request.stream_keep_alive)
            request.answer_status = answer.status
            await (self._relay_events(self._events) if self._events else self._relay_body())
        except HttpError as error:
            await self._break_off(self._worker_failed(error))
        finally:
            self._leave_worker()
            request.on_tick = None
            if self._kept:
                self._kept.give_up()
            if request.interruption and request.answer_status:
                with trio.move_on_after(FAREWELL_SECS, shield=True), suppress(LinkError):
                    await self._break_off(request.interruption)

    def _leave_worker(self) -> None:
        if errand := self._answer.response.errand:
            errand.move = None
        self._answer.response.release()
        self._attempt.finish("cancelled")

    async def _take_over_from(self, keep_alive: KeepAlive) -> None:
        if not self._events:
            self._attempt.finish("declined")
            raise error_in_place_of_stream(self._answer)
        await keep_alive.finish()

    def _headers(self) -> Headers:
        request, answer = self._request, self._answer
        headers = end_to_end(answer.response.headers)
        if "origin" in self._exchange.headers:
            headers = without_cors(headers)
        headers["x-request-id"] = request.id
        headers["x-warmroute-worker"] = answer.booking.worker.url
        if answer.status < 400:  # or a refused request would be a free look into the cache
            headers["x-warmroute-cached-tokens"] = str(request.predicted_cached_tokens)
        if answer.prefill:
            headers["x-warmroute-prefill-worker"] = answer.prefill.worker.url
        if self._events:
            headers["x-accel-buffering"] = "no"
        return headers

    async def _relay_body(self) -> None:
        response = self._answer.response
        if response.complete:
            body = self._inspect_body(response.take())
            self._finish_body()
            await self._exchange.respond(response.status, self._headers(), self._amend(body))
        else:
            self._exchange.start(response.status, self._headers())
            await response.copy_to(self._exchange, self._inspect_body)
            self._finish_body()
            await self._exchange.end()

    def _inspect_body(self, data: bytes) -> bytes:
        if self._awaits_id:
            self._look_for_id(data)
        if self._meter:
            self._meter.read_body(data)
        self._tail = self._tail[-TAIL_BYTES:] + data[-TAIL_BYTES:]
        return data

    def _finish_body(self) -> None:
        usage = self._request.endpoint.api.usage(b"", self._tail)
        self._attempt.finish(self._answer.outcome, usage)
        if self._meter:
            self._meter.note(usage)
            self._meter.saw_end = True

    async def _relay_events(self, events: EventStream) -> None:
        if not self._exchange.status:  # else keep-alives have begun the response
            self._exchange.start(200, self._headers())
        self._request.on_tick = self._tick
        events.withholds_errors = bool(self._kept and self._kept.plan)
        try:
            while True:
                try:
                    rest = await self._copy_events(events)
                    break
                except HttpError as error:
                    if events.is_over:
                        rest = b""
                        break
                    self._worker_failed(error)
                    timed_out = isinstance(error, HttpTimeout)
                    if not await self._recover("worker_timeout" if timed_out else "worker_failed"):
                        raise
        finally:
            self._finish_stream(events)  # also when cancelled: clients hang up at the last event
        await self._exchange.end(rest)

    async def _copy_events(self, events: EventStream) -> bytes:
        """From one worker after another, unless one fails. Gives what is left to write."""
        while not (self._seam and self._seam.is_over):
            if self._order and self._mover:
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
        if response.errand and self._mover:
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
                while not (
                    is_done or response.complete or (self._events and self._events.withheld)
                ):
                    await self._copy()
            except (HttpError, LinkError) as error:
                failure = error
            nursery.cancel_scope.cancel()
        if failure:
            raise failure
        return is_done and not response.complete and not (self._events and self._events.is_over)

    def _order_move(self, cause: MoveCause) -> None:
        if self._mover and self._mover.is_worth_asking() and not self._order:
            self._order = cause
            self._answer.response.call_away()

    def _tick(self) -> None:
        assert self._events
        self._is_silent, self._latest = self._events.latest is self._latest, self._events.latest
        if self._is_silent:
            self._answer.response.call_away()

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
        resumed = await self._mover.after_break(left, cause) if self._mover else None
        return await self._switch(resumed)

    async def _switch(self, resumed: Resumed | None) -> bool:
        """To the second worker, if there is one."""
        request, idle_secs = self._request, self._config.idle_timeout_secs
        if resumed is None:
            self._answer.response.expect_bytes_every(idle_secs)  # it was paused
            return False
        assert self._events
        if resumed.answer:
            self._leave_worker()
            self._answer, request.worker = resumed.answer, resumed.answer.booking.worker.url
            self._attempt = request.attempt = resumed.attempt
            self._attempt.first_token()
            self._answer.response.expect_bytes_every(idle_secs)
            self._retire(Relay._amend)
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
        assert self._events
        if seam := self._seam:
            data = seam.feed(data)
        data = self._events.feed(data)
        if self._events.withheld or (seam and seam.fault):
            self._answer.response.call_away()
        return self._pass_events(data)

    def _pass_events(self, data: bytes) -> bytes:
        if self._kept:
            self._kept.add(data)
        for watcher in self._watchers:
            data = watcher(self, data)
        return data

    def _retire(self, watcher: object) -> None:
        self._watchers = [each for each in self._watchers if each is not watcher]

    def _look_for_id(self, data: bytes) -> bytes:
        if stored := response_id(data):
            self._awaits_id = False
            self._retire(Relay._look_for_id)
            self._attempt.response_stored(stored)
        return data

    def _await_first_token(self, events: bytes) -> bytes:
        if self._events and self._events.generating:
            self._retire(Relay._await_first_token)
            self._request.first_token_secs = seconds = trio.current_time() - self._request.began
            self._metrics.first_token(self._request.model, seconds)
            self._attempt.first_token()
            self._answer.response.expect_bytes_every(self._config.idle_timeout_secs)
        return events

    def _report_progress(self, events: bytes) -> bytes:
        if self._events and self._events.generating:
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

    def _amend(self, data: bytes) -> bytes:
        return self._answer.amend(data) if self._answer.amend else data

    def _worker_failed(self, error: HttpError) -> RefusalError:
        worker, timed_out = self._answer.booking.worker, isinstance(error, HttpTimeout)
        # An engine also breaks off when a request makes it raise.
        if not timed_out and self._attempt.booking:
            self._attempt.blame(worker, proven=False)
        self._attempt.finish("failed" if timed_out else "declined")
        code = "worker_timeout" if timed_out else "worker_failed"
        return RefusalError(502, code, f"The worker {worker.url} failed: {error}.")

    async def _break_off(self, reason: RefusalError) -> None:
        """End a stream with an error event. Any other response is left to be cut."""
        if self._exchange.finished:
            return
        if self._events and self._events.ended:
            await self._exchange.end()
            return
        self._request.error_code, self._request.error_message = reason.code, str(reason)
        if self._events:
            await self._exchange.end(self._events.error_events(reason))
