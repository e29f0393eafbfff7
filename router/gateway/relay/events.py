"""Follows a stream of server-sent events as it passes: its first content, its end, its errors."""

from collections import deque

from messages.routing import Usage
from router.apis import Api
from router.apis.events import BLANK_LINES, MAX_HELD_BYTES, end_of_events, error_in, failure_in
from router.apis.usage import TAIL_BYTES
from router.http.wire import RefusalError

_READS_KEPT = 8  # of whole events: enough for the finish reason, the usage and the last event


class EventStream:
    def __init__(self, api: Api) -> None:
        self.generating = False  # a generated chunk has passed
        self.ended = False  # the API's last event has passed
        self.withholds_errors = False  # an engine's error event, and what follows, then go to:
        self.withheld = b""
        self._api = api
        self._find_last = api.last_event.search
        self._held = bytearray()
        self._opening = b""
        self._recent = deque[bytes](maxlen=_READS_KEPT)
        # What was seen in reads too long to keep. A last event may repeat the whole prompt.
        self._error: bytes | None = None
        self._finished = False

    def feed(self, data: bytes) -> bytes:
        """Return the whole events so far. Half of one would garble an error event after it."""
        if self._held or not data.endswith(b"\n\n"):
            data = self._whole_events(data)
        if self.withholds_errors and (self.withheld or b'"error"' in data or b'"abort"' in data):
            data = self._before_error(data)
        if not self.generating:
            content = self._api.content.search(data)
            self.generating = content is not None
            self._opening = (self._opening + data[: content and content.start()])[:TAIL_BYTES]
        if self._find_last(data):
            self.ended = True
        if len(data) > TAIL_BYTES:
            self._error = self._error or error_in(data)
            self._finished = self._finished or self._shows_finish(data)
            self._recent.append(data[-TAIL_BYTES:])
        elif data:
            self._recent.append(data)
        return data

    def _before_error(self, events: bytes) -> bytes:
        error = events if self.withheld else failure_in(events) or b""
        self.withheld = (self.withheld + error)[:MAX_HELD_BYTES]
        return events[: len(events) - len(error)]

    def begin_anew(self) -> None:
        """What follows comes from another worker."""
        self._held.clear()
        self.withheld = b""

    @property
    def latest(self) -> bytes | None:
        """The same object until further events have passed."""
        return self._recent[-1] if self._recent else None

    @property
    def is_over(self) -> bool:
        """The engine has ended it, well or with an error event."""
        return self.ended or self.error() is not None

    @property
    def _tail(self) -> bytes:
        return b"".join(self._recent)

    def finish(self) -> bytes:
        """The body is complete. Return a last event that lacks only its blank line."""
        rest = bytes(self._held)
        self._held.clear()
        if rest and self._find_last(rest + b"\n"):
            self.feed(rest + b"\n\n")
            return rest
        self.ended = self.ended or self._finished or self._shows_finish(self._tail)
        return rest if self.ended else b""

    def error(self) -> bytes | None:
        """The engine's own error event, if it has sent one."""
        return self._error or error_in(self._tail)

    def usage(self) -> Usage | None:
        return self._api.usage(self._opening, self._tail)

    def error_events(self, refusal: RefusalError) -> bytes:
        tail = self._tail
        gap = b"" if not tail or tail.endswith(BLANK_LINES) else b"\n\n"
        return gap + self._api.error_events(refusal, self._opening, tail)

    def _shows_finish(self, events: bytes) -> bool:
        return bool(self._api.finish and self._api.finish.search(events))

    def _whole_events(self, data: bytes) -> bytes:
        held = self._held
        start = max(len(held) - 2, 0)
        held += data
        end = end_of_events(held, start)
        if len(held) - end > MAX_HELD_BYTES:
            end = len(held)
        whole = bytes(held[:end])
        del held[:end]
        return whole
