"""Finds the model in a form, which it reads part by part as an engine will."""

from collections.abc import Iterator
from typing import NamedTuple

from werkzeug import datastructures
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.http import parse_options_header
from werkzeug.sansio import multipart

from router.http.wire import Headers, RefusalError
from router.process.threads import checkpoint

_MOST_PARTS = 128
_MOST_HEADER_CHARACTERS = 2**15  # of all parts together, since they are slow to parse
_STEP_BYTES = 2**14  # other threads run between the steps


class _FormPart(NamedTuple):
    name: str
    head: bytes
    data: list[bytes]  # in pieces


class _FormDecoder(multipart.MultipartDecoder):
    def _parse_headers(self, data: bytes | bytearray) -> datastructures.Headers:
        """As Latin-1, which keeps every byte: a file's name may be in any encoding."""
        return super()._parse_headers(data.decode("latin-1").encode())


def form_fields(body: bytes, headers: Headers) -> dict[str, str]:
    """Those that routing needs. A body of another kind has none."""
    if not (boundary := boundary_of(headers)):
        return {}
    try:
        parts = _parts(body, boundary, only="model")
        names = [b"".join(part.data) for part in parts]
    except (ValueError, RequestEntityTooLarge):
        raise malformed_form() from None
    if len(names) > 1:  # the router could check one, and the engine use another
        raise RefusalError(400, "invalid_model", "The form must name its model only once.")
    return {"model": names[0].decode(errors="replace")} if names else {}


def form_with_model(body: bytes, headers: Headers, model: str) -> bytes:
    """The same form, which named another model."""
    boundary = boundary_of(headers)
    pieces = []
    for part in _parts(body, boundary):
        pieces += [b"--%b\r\n" % boundary, part.head]
        pieces += [*([model.encode()] if part.name == "model" else part.data), b"\r\n"]
    return b"".join([*pieces, b"--%b--\r\n" % boundary])


def boundary_of(headers: Headers) -> bytes:
    """Empty unless the body is a multipart form."""
    kind, options = parse_options_header(headers.get("content-type"))
    return options.get("boundary", "").encode() if kind.lower() == "multipart/form-data" else b""


def malformed_form() -> RefusalError:
    message = f"The body must be a multipart form of at most {_MOST_PARTS} plain parts."
    return RefusalError(400, "malformed_request", message)


def _parts(body: bytes, boundary: bytes, only: str | None = None) -> Iterator[_FormPart]:
    spare = _MOST_HEADER_CHARACTERS
    for event in _events(body, boundary):
        if isinstance(event, multipart.Field | multipart.File):
            spare -= len(str(event.headers))
            if spare < 0 or len(event.headers.getlist("content-disposition")) > 1:
                raise ValueError("too many headers")
            part = _FormPart(event.name, str(event.headers).encode("latin-1"), [])
        elif isinstance(event, multipart.Data) and only in (None, part.name):
            part.data.append(event.data)
            if not event.more_data:
                yield part


def _events(body: bytes, boundary: bytes) -> Iterator[multipart.Event]:
    decoder = _FormDecoder(boundary, 2 * _STEP_BYTES, max_parts=_MOST_PARTS)
    for start in range(0, len(body) + _STEP_BYTES, _STEP_BYTES):
        checkpoint()
        decoder.receive_data(body[start : start + _STEP_BYTES] or None)
        while not isinstance(event := decoder.next_event(), multipart.NeedData):
            if isinstance(event, multipart.Epilogue):
                return
            yield event
