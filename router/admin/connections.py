"""The admin port's open connections, and which of them makes room when it is full."""

import math
from dataclasses import dataclass, field
from operator import attrgetter

import structlog
import trio

log = structlog.get_logger()

_LOG_EVERY_SECS = 10.0


@dataclass(eq=False)
class AdminConnection:
    used_at: float
    life: trio.CancelScope = field(default_factory=trio.CancelScope)
    trusted: bool = False  # it has shown the admin token, or made a request where none is needed
    answering: int = 0  # requests that have arrived whole, and are not yet answered


class AdminConnections:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._open: set[AdminConnection] = set()
        self._logged_at = -math.inf
        self._closed = 0

    def admit(self, now: float) -> AdminConnection | None:
        """None if every place is taken by a request that deserves its answer."""
        if len(self._open) >= self._limit:
            self._note_full(now)
            strangers = [each for each in self._open if not each.trusted]
            idle = [each for each in self._open if each.trusted and not each.answering]
            # The larger group gives way, so a flood of either kind only displaces its own.
            if not (group := max(strangers, idle, key=len)):
                return None
            self.close(min(group, key=attrgetter("used_at")))
        self._open.add(connection := AdminConnection(now))
        return connection

    def close(self, connection: AdminConnection) -> None:
        connection.life.cancel()
        self._open.discard(connection)

    def _note_full(self, now: float) -> None:
        self._closed += 1
        if now >= self._logged_at + _LOG_EVERY_SECS:
            log.warning("the admin port is full", limit=self._limit, closed=self._closed)
            self._logged_at, self._closed = now, 0
