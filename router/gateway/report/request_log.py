"""Counts each request, passes on its record, and logs failures, up to a number for each client."""

from collections import Counter
from collections.abc import Callable

import structlog
import trio

from actors.runtime.snapshots import Published
from messages.config import Config
from messages.requests import FinishedRequest
from router.gateway.report.trace import trace_row
from router.gateway.request import OpenRequest
from router.process.metrics import Metrics
from router.process.token_counts import counts_usage

CLIENT_LEFT = 499
PROBES = ("/health", "/readiness")

_LINES = 20  # for one key and status
_PERIOD_SECS = 10.0

_log = structlog.get_logger()


class RequestLog:
    def __init__(self, config: Published[Config], metrics: Metrics) -> None:
        self._config, self._metrics = config, metrics
        self._counts = Counter[tuple[str | None, int]]()
        self._configured: Config | None = None
        self._readers: list[Callable[[FinishedRequest], None]] = []

    @property
    def readers(self) -> list[Callable[[FinishedRequest], None]]:
        """What wants each request's record. With none, the request path makes none."""
        if (config := self._config.value) is not self._configured:
            self._configured, self._readers = config, []
            self._metrics.access_log.write_to(config.access_log)
            self._metrics.recording.write_to(config.record_trace)
            if counts_usage(config):
                self._readers.append(self._metrics.tokens.add)
            if config.access_log:
                self._readers.append(self._metrics.access_log.write)
        return self._readers

    def report(self, request: OpenRequest, status: int) -> FinishedRequest | None:
        """Gives the request's record, if it had a meter or there are readers."""
        seconds, finished = trio.current_time() - request.began, None
        if request.counted:
            self._metrics.request_ended(request.route, request.model, status, seconds)
        wanted = (readers := self.readers) or request.meter or request.spans
        if wanted and request.exchange.path not in PROBES:
            finished = request.finished(status, seconds)
            for read in readers:
                read(finished)
            if request.spans:
                request.spans.end(finished)
            if request.outline and (row := trace_row(request.outline, finished)):
                self._metrics.recording.write(row)
        self._log_outcome(request, status, seconds)
        return finished

    def _log_outcome(self, request: OpenRequest, status: int, seconds: float) -> None:
        if request.keep_alive and request.refusal:  # the client has a 200, and an error event
            self._metrics.broken_responses.labels(request.refusal).inc()
            status = request.refusal_status
        broke = request.relay.failure if request.relay else None
        failed, refused = status >= 500 or broke, 400 <= status < CLIENT_LEFT
        # Even a line that is filtered out costs microseconds.
        if self._config.value.log_level != "debug" and not (
            (failed or refused) and self._has_room(request.key_name, status)
        ):
            return
        write = _log.warning if failed else _log.info if refused else _log.debug
        write(
            "request failed" if failed else "request refused" if refused else "request",
            request=request.id,
            method=request.exchange.method,
            route=request.route,
            status=status,
            code=request.refusal,
            error=request.cause or broke,
            model=request.model or None,
            worker=request.worker,
            client=request.key_name,
            seconds=round(seconds, 4),
        )

    def _has_room(self, client: str | None, status: int) -> bool:
        self._counts[client, status] += 1
        return self._counts[client, status] <= _LINES

    async def run(self) -> None:
        while True:
            await trio.sleep(_PERIOD_SECS)
            for (client, status), count in self._counts.items():
                if count > _LINES:
                    write = _log.info if 400 <= status < 500 else _log.warning
                    write("requests not logged", client=client, status=status, count=count - _LINES)
            self._counts.clear()
