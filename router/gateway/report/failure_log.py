"""Logs requests that failed or were refused, up to a number for each client."""

from collections import Counter

import structlog
import trio

from actors.runtime.snapshots import Published
from messages.config import Config
from router.gateway.request import OpenRequest

CLIENT_LEFT = 499

_LINES = 20  # for one key and status
_PERIOD_SECS = 10.0

_log = structlog.get_logger()


class FailureLog:
    def __init__(self, config: Published[Config]) -> None:
        self._config = config
        self._counts = Counter[tuple[str | None, int]]()

    def write(self, request: OpenRequest, status: int, seconds: float) -> None:
        failed = status >= 500 or (request.answer_status and request.error_code)
        refused = 400 <= status < CLIENT_LEFT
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
            route=request.endpoint.name,
            status=status,
            code=request.error_code,
            error=request.error_message,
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
