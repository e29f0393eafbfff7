"""A line for each request that fails, up to a number that no one client can use up for others."""

from collections import Counter

import structlog
import trio

_LINES = 20  # for one key and status
_PERIOD_SECS = 10.0

_log = structlog.get_logger()


class RequestLog:
    def __init__(self) -> None:
        self._counts = Counter[tuple[str | None, int]]()

    def has_room(self, client: str | None, status: int) -> bool:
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
