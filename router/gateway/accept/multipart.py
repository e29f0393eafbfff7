"""Reads a form part by part, as an engine will. Routing alone makes do with a quicker search."""

from collections.abc import Iterator

from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.http import parse_options_header
from werkzeug.sansio import multipart

from router.http.wire import RefusalError

_MOST_PARTS = 128
_MOST_HEADER_CHARACTERS = 2**15  # of all parts together, since they are slow to parse
_STEP_BYTES = 2**14  # other threads run between the steps


def require_only_model(body: bytes, content_type: str, model: str | None) -> None:
    """Otherwise the router could check one name, and the engine use another."""
    try:
        kind, options = parse_options_header(content_type)
        if kind.lower() != "multipart/form-data" or not options.get("boundary"):
            raise ValueError("another kind of body")
        named = _models(body, options["boundary"])
    except (ValueError, RequestEntityTooLarge):
        message = f"The body must be a multipart form of at most {_MOST_PARTS} plain parts."
        raise RefusalError(400, "malformed_request", message) from None
    if named != ([model.encode()] if model else []):
        message = "The form must name its model once, in a plain field called 'model'."
        raise RefusalError(400, "invalid_model", message)


def _models(body: bytes, boundary: str) -> list[bytearray]:
    found: list[bytearray] = []
    in_model, spare = False, _MOST_HEADER_CHARACTERS
    for event in _events(body, boundary):
        if isinstance(event, multipart.Field | multipart.File):
            spare -= sum(len(name) + len(value) + 4 for name, value in event.headers)
            if spare < 0:
                raise ValueError("too many headers")
            if len(event.headers.getlist("content-disposition")) > 1:
                raise ValueError("a part has several names")
            if in_model := event.name == "model":
                found.append(bytearray())
        elif in_model and isinstance(event, multipart.Data):
            found[-1] += event.data
    return found


def _events(body: bytes, boundary: str) -> Iterator[multipart.Event]:
    decoder = multipart.MultipartDecoder(boundary.encode(), 2 * _STEP_BYTES, max_parts=_MOST_PARTS)
    for start in range(0, len(body) + _STEP_BYTES, _STEP_BYTES):
        decoder.receive_data(body[start : start + _STEP_BYTES] or None)
        while not isinstance(event := decoder.next_event(), multipart.NeedData):
            if isinstance(event, multipart.Epilogue):
                return
            yield event
