"""Asks an engine for a stream's counts where the client did not, and keeps them from the client."""

import re
from typing import Any

from router.apis import is_on
from router.apis.usage import USAGE_OBJECT

_USAGE_CHUNK = re.compile(
    rb'^data:(?!.*"choices": ?\[ ?\{)(?=.*"usage": ?\{).*(?:\n\r?\n|\n?\Z)', re.MULTILINE
)
_FIELD = rb'"usage": ?(?:null|%b)' % USAGE_OBJECT
_USAGE_FIELD = re.compile(rb", ?%b|%b, ?" % (_FIELD, _FIELD))


def options_with_usage(given: Any) -> dict[str, bool] | None:
    """What to send in place of a client's `stream_options`; None to leave them alone."""
    if given is None:
        return {"include_usage": True}
    if not isinstance(given, dict) or is_on(given.get("include_usage")):
        return None  # the engine judges odd ones
    switches = {name: on for name, on in given.items() if name.isascii() and isinstance(on, bool)}
    return switches | {"include_usage": True}


def without_usage_chunk(events: bytes) -> bytes:
    return _USAGE_CHUNK.sub(b"", events)


def without_usage_fields(events: bytes) -> bytes:
    return _USAGE_FIELD.sub(b"", events) if b'"usage"' in events else events
