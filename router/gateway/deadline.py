"""A request's time limit, which a hold suspends, and the moments for its keep-alives."""

import math

import trio

from actors.runtime.deadlines import Timer
from messages.config import Config
from messages.routing import Queued
from router.gateway.relay import keep_alive
from router.gateway.request import OpenRequest
from router.http.wire import RefusalError


class Deadline(Timer):
    """Runs for as long as its `with` block."""

    _waiting_since = _held_since = _keep_alive_at = math.inf

    def __init__(self, request: OpenRequest, config: Config) -> None:
        self._request, self._config = request, config
        self._times_out_at = request.began + config.request_timeout_secs
        self._tick_at = request.began + keep_alive.EVERY_SECS
        self.deadline = min(self._times_out_at, self._tick_at)

    def __enter__(self) -> None:
        self._request.attempt.on_wait = self._note_wait
        self.start()

    def __exit__(self, *error: object) -> None:
        self.stop()
        self._request.attempt.on_wait = None

    def _note_wait(self, queued: Queued | None) -> None:
        """Learn that it waits in the selector's queue, or, with None, that it no longer does."""
        request, now = self._request, trio.current_time()
        if queued is None:
            request.queued_secs += max(now - self._waiting_since, 0)
            self._times_out_at += max(now - self._held_since, 0)
            self._waiting_since = self._held_since = self._keep_alive_at = math.inf
        else:
            self._waiting_since = min(self._waiting_since, now)
            if queued.is_held:
                self._held_since = min(self._held_since, now)
            wanted = queued.is_held or self._config.keep_alive_in_queue
            if wanted and request.streamed and not request.exchange.status:
                self._keep_alive_at = self._waiting_since + keep_alive.AFTER_SECS
        self._set_deadline()

    def _set_deadline(self) -> None:
        # A hold has its own limit, and ends with the request being sent.
        times_out_at = self._times_out_at if self._held_since == math.inf else math.inf
        self.deadline = min(times_out_at, self._keep_alive_at, self._tick_at)

    def expire(self) -> None:
        request = self._request
        if request.interruption:
            return
        if self._tick_at <= self.deadline:
            self._tick_at = trio.current_time() + keep_alive.EVERY_SECS
            self._set_deadline()
            if request.on_tick:
                request.on_tick()
            return
        if self._keep_alive_at <= self.deadline:
            self._keep_alive_at = math.inf
            self._set_deadline()
            event = request.endpoint.api.keep_alive(request.exchange.headers)
            request.stream_keep_alive = keep_alive.KeepAlive(request.exchange, request.id, event)
            return
        if not request.answer_status and (booking := request.attempt.booking):
            # The worker never answered, but the client may have asked for that long an answer.
            request.attempt.finish("declined")
            request.attempt.blame(booking.worker, proven=False)
        seconds = self._config.request_timeout_secs
        message = f"The request took over {seconds:g} s (request_timeout_secs)."
        request.interrupt(RefusalError(504, "request_timeout", message))
