"""Follows a stream of server-sent events by searching its bytes. No event is decoded."""

import re
from collections import deque

from messages.routing import Usage
from router.apis import Api
from router.apis.usage import TAIL_BYTES
from router.http.wire import Headers, RefusalError

MAX_HELD_BYTES = 2**20

_READS_KEPT = 8  # of whole events: enough for the finish reason, the usage and the last event
_BLANK_LINES = (b"\n\n", b"\n\r\n")

# Each pattern holds a bare quote or line break, which generated text cannot.
_ERROR = re.compile(
    rb'\n(?:data: ?\{ ?"(?:error": ?["{]|(?:object|type)": ?"error")'
    rb"|event: ?(?:error|response\.failed)\r?\n|error:)"
)
_ERROR_CODE = re.compile(rb'"code": ?([45]\d\d)\b')
_ERROR_NAMES = {
    b"invalid_request_error": 400,
    b"invalid_prompt": 400,
    b"context_length_exceeded": 400,
    b"authentication_error": 401,
    b"permission_error": 403,
    b"not_found_error": 404,
    b"request_too_large": 413,
    b"rate_limit_error": 429,
    b"rate_limit_exceeded": 429,
    b"overloaded_error": 503,
    b"server_is_overloaded": 503,
    b"timeout_error": 504,
}
_ERROR_NAME = re.compile(rb'"(?:type|code)": ?"(%b)"' % b"|".join(_ERROR_NAMES))


def is_event_stream(headers: Headers) -> bool:
    return (
        headers.get("content-type", "").startswith("text/event-stream")
        and headers.get("content-encoding", "identity") == "identity"
    )


def is_past_opening(api: Api, data: bytes) -> bool:
    """Whether a stream has shown more than that it began. A comment asks to be passed on."""
    events = data[: _end_of_events(data)]
    return bool(
        api.content.search(events)
        or api.last_event.search(events)
        or error_in(events)
        or b"\n:" in b"\n" + events
    )


def has_whole_event(data: bytes) -> bool:
    return _end_of_events(data) > 0


def error_in(events: bytes, before: re.Pattern[bytes] | None = None) -> bytes | None:
    """An engine's error event and what follows it, unless `before` matches ahead of it."""
    if not (error := _ERROR.search(b"\n" + events)):
        return None
    return None if before and before.search(events, 0, error.start()) else events[error.start() :]


def stated_status(error: bytes) -> int:
    """The status that an error event gives, as a number or by name."""
    if code := _ERROR_CODE.search(error):
        return int(code[1])
    name = _ERROR_NAME.search(error)
    return _ERROR_NAMES[name[1]] if name else 500


class EventStream:
    def __init__(self, api: Api) -> None:
        self.generating = False  # a generated chunk has passed
        self.ended = False  # the API's last event has passed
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
        gap = b"" if not tail or tail.endswith(_BLANK_LINES) else b"\n\n"
        return gap + self._api.error_events(refusal, self._opening, tail)

    def _shows_finish(self, events: bytes) -> bool:
        return bool(self._api.finish and self._api.finish.search(events))

    def _whole_events(self, data: bytes) -> bytes:
        held = self._held
        start = max(len(held) - 2, 0)
        held += data
        end = _end_of_events(held, start)
        if len(held) - end > MAX_HELD_BYTES:
            end = len(held)
        whole = bytes(held[:end])
        del held[:end]
        return whole


def _end_of_events(data: bytes | bytearray, start: int = 0) -> int:
    end = 0
    for blank_line in _BLANK_LINES:
        if (found := data.rfind(blank_line, start)) >= 0:
            end = max(end, found + len(blank_line))
    return end
