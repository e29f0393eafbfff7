"""Follows a stream of server-sent events by searching its bytes. No event is decoded."""

import re
from collections import deque

import msgspec

from messages.routing import Usage
from router.gateway.endpoints import Dialect
from router.gateway.usage import TAIL_BYTES, Counts, token_counts, usage_from
from router.http.wire import Headers, Rejection

_MAX_HELD_BYTES = 2**20
_READS_KEPT = 8  # of whole events: enough for the finish reason, the usage and the last event

# Each pattern holds a bare quote or line break, which generated text cannot.
_GENERATED: dict[Dialect, re.Pattern[bytes]] = {
    "openai": re.compile(rb"^data:", re.MULTILINE),
    "responses": re.compile(rb'"type": ?"response\.[\w.]+\.delta"'),
    "messages": re.compile(rb'"type": ?"content_block_delta"'),
}
_LAST: dict[Dialect, re.Pattern[bytes]] = {
    "openai": re.compile(rb"\[DONE\]\r?\n"),
    "responses": re.compile(rb'"type": ?"response\.(?:completed|incomplete|cancelled|failed)"'),
    "messages": re.compile(rb'"type": ?"message_stop"'),
}
_FINISH_REASON = re.compile(rb'"finish_reason": ?["{]|"stop": ?true|"transcript\.text\.done"')
_ERROR = re.compile(
    rb'\n(?:data: ?\{ ?"(?:error": ?["{]|(?:object|type)": ?"error")'
    rb"|event: ?(?:error|response\.failed)\r?\n|error:)"
)
_ERROR_CODE = re.compile(rb'"code": ?([45]\d\d)\b')


def is_event_stream(headers: Headers) -> bool:
    return (
        headers.get("content-type", "").startswith("text/event-stream")
        and headers.get("content-encoding", "identity") == "identity"
    )


def has_whole_event(data: bytes) -> bool:
    """Or so much of one that waiting for its end would be costly."""
    return b"\n\n" in data or b"\n\r\n" in data or len(data) > TAIL_BYTES


def error_status(events: bytes, *, first_only: bool = False) -> int | None:
    """The status that an engine's error event stands for, if there is one."""
    events = b"\n" + events
    if not (error := _ERROR.match(events) if first_only else _ERROR.search(events)):
        return None
    code = _ERROR_CODE.search(events, error.start())
    return int(code[1]) if code else 500


class EventStream:
    def __init__(self, dialect: Dialect) -> None:
        self.generating = False  # a generated chunk has passed
        self.ended = False  # the dialect's last event has passed
        self._dialect = dialect
        self._find_last = _LAST[dialect].search
        self._held = bytearray()
        self._recent = deque[bytes](maxlen=_READS_KEPT)
        self._opening_counts: Counts = {}

    def feed(self, data: bytes) -> bytes:
        """Return the whole events so far. Half of one would garble an error event after it."""
        if self._held or not data.endswith(b"\n\n"):
            data = self._whole_events(data)
        if not self.generating:
            generated = _GENERATED[self._dialect].search(data)
            self.generating = generated is not None
            if self._dialect == "messages":  # it counts the prompt in its first event
                self._opening_counts |= token_counts(data[: generated and generated.start()])
        if self._find_last(data):
            self.ended = True
        if data:
            self._recent.append(data if len(data) <= TAIL_BYTES else data[-TAIL_BYTES:])
        return data

    @property
    def _tail(self) -> bytes:
        return b"".join(self._recent)[-TAIL_BYTES:]

    def finish(self) -> bytes:
        """The body is complete. Return a last event that lacks only its blank line."""
        rest = bytes(self._held)
        self._held.clear()
        if rest and self._find_last(rest + b"\n"):
            self.feed(rest + b"\n\n")
            return rest
        if not self.ended and self._dialect == "openai":
            self.ended = _FINISH_REASON.search(self._tail) is not None
        return rest if self.ended else b""

    def error_status(self) -> int | None:
        return error_status(self._tail)

    def usage(self) -> Usage | None:
        return usage_from(self._opening_counts | token_counts(self._tail))

    def error_event(self, rejection: Rejection) -> bytes:
        between_events = not self._tail or self._tail.endswith((b"\n\n", b"\n\r\n"))
        opening = b"" if between_events else b"\n\n"
        error = rejection.error
        if self._dialect == "openai":
            return b"%bdata: %b\n\n" % (opening, rejection.body)
        event = {"type": "error", "code": error["code"], "message": error["message"]}
        data = msgspec.json.encode({**event, "error": error})
        return b"%bevent: error\ndata: %b\n\n" % (opening, data)

    def _whole_events(self, data: bytes) -> bytes:
        held = self._held
        start = max(len(held) - 2, 0)
        held += data
        end = 0
        for blank_line in (b"\n\n", b"\n\r\n"):
            if (found := held.rfind(blank_line, start)) >= 0:
                end = max(end, found + len(blank_line))
        if len(held) - end > _MAX_HELD_BYTES:
            end = len(held)
        whole = bytes(held[:end])
        del held[:end]
        return whole
