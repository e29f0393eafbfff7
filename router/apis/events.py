"""What a stream's server-sent events say, found by searching their bytes. None is decoded."""

import re

from router.apis.api import Api
from router.http.wire import Headers

MAX_HELD_BYTES = 2**20
BLANK_LINES = (b"\n\n", b"\n\r\n")

# Each pattern holds a bare quote or line break, which generated text cannot.
_ERROR = re.compile(
    rb'\n(?:data: ?\{ ?"(?:error": ?["{]|(?:object|type)": ?"error")'
    rb"|event: ?(?:error|response\.failed)\r?\n|error:)"
)
_ABORT = re.compile(rb'"finish_reason": ?"(?:abort|error)"')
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
    events = data[: end_of_events(data)]
    return bool(
        api.content.search(events)
        or api.last_event.search(events)
        or error_in(events)
        or b"\n:" in b"\n" + events
    )


def error_in(events: bytes, before: re.Pattern[bytes] | None = None) -> bytes | None:
    """An engine's error event and what follows it, unless `before` matches ahead of it."""
    if not (error := _ERROR.search(b"\n" + events)):
        return None
    return None if before and before.search(events, 0, error.start()) else events[error.start() :]


def failure_in(events: bytes) -> bytes | None:
    """As `error_in`, but also a chunk with which an engine gives up, as when it is stopped."""
    if abort := _ABORT.search(events):
        before = events[: end_of_events(events[: abort.start()])]
        return (error_in(before) or b"") + events[len(before) :]
    return error_in(events)


def stated_status(error: bytes) -> int:
    """The status that an error event gives, as a number or by name."""
    if code := _ERROR_CODE.search(error):
        return int(code[1])
    name = _ERROR_NAME.search(error)
    return _ERROR_NAMES[name[1]] if name else 500


def end_of_events(data: bytes | bytearray, start: int = 0) -> int:
    end = 0
    for blank_line in BLANK_LINES:
        if (found := data.rfind(blank_line, start)) >= 0:
            end = max(end, found + len(blank_line))
    return end
