"""Keeps the feeds' updates undecoded while their indexer is behind.

Decoded keys take five times the memory, and every garbage collection visits each of them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from trio.lowlevel import RunVar

from actors.runtime.pacing import Line
from messages.cache import MAX_KEYS_PER_EVENT, CacheEvent

MOST_SENDING = 32
_KEYS_AN_EVENT = 4  # what an event without keys takes in memory

_backlogs: RunVar[WeakValueDictionary[tuple[str, ...], "Backlog"] | None] = RunVar("backlogs")


class Backlog:
    """Of the subscribers whose workers serve the same models. Others are not held up."""

    def __init__(self) -> None:
        self._sending = 0
        self.line = Line(lambda: self._sending >= MOST_SENDING)  # join it before decoding

    @classmethod
    def of(cls, models: tuple[str, ...]) -> "Backlog":
        if (backlogs := _backlogs.get(None)) is None:
            _backlogs.set(backlogs := WeakValueDictionary())
        return backlogs.setdefault(models, cls())

    @contextmanager
    def sending(self) -> Iterator[None]:
        self._sending += 1
        try:
            yield
        finally:
            self._sending -= 1


def portions(events: list[CacheEvent]) -> Iterator[list[CacheEvent]]:
    """An indexer's mailbox counts messages, so each must be small for it to bound memory."""
    start = keys = 0
    for at, event in enumerate(events):
        if keys >= MAX_KEYS_PER_EVENT:
            yield events[start:at]
            start, keys = at, 0
        keys += _KEYS_AN_EVENT + event.size
    yield events[start:]
