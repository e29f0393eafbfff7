"""Decodes a body for routing, or refuses the request.

Nearly every JSON body is decoded at once. One that could hold up the streams, or that is not
standard JSON, is decoded in a thread.
"""

import gc
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw
from xxhash import xxh3_64_intdigest

from router.apis import Endpoint
from router.apis.body import DecodedBody, Table, decoded_body
from router.apis.large_json import MAX_JSON_DEPTH, LargeJson, too_deep
from router.apis.turns import Stretch, stretches_of
from router.gateway.large_bodies import LARGE_BYTES, in_body_thread
from router.http.wire import Headers, RefusalError
from router.prompts.media.blobs import abridged
from router.prompts.turn_cache import TurnCache

MAX_FIELDS = 1024  # at the top of a body, where they are listed and edited

_QUICK_VALUES = 60_000  # before decoding, only lists and objects count: they are slowest to make
_SHORT_BYTES = 2**16  # such a body is quicker to decode than to count or to look up
_MAX_MESSAGES = 8192  # of a chat that is looked up


async def decode_body(
    endpoint: Endpoint, headers: Headers, raw: bytes, max_values: int, turn_cache: TurnCache
) -> DecodedBody:
    if endpoint.body == "none":
        return decoded_body(endpoint, raw, {})
    if endpoint.body == "form":
        from router.gateway.accept.multipart import form_fields  # few need its library

        return decoded_body(endpoint, raw, await in_body_thread(form_fields, raw, headers))
    text = await in_body_thread(abridged, raw) if len(raw) > LARGE_BYTES else raw
    if len(text) <= min(LARGE_BYTES, max_values):  # a value takes a byte at least
        try:
            parsed, turns = _at_once(text, endpoint.turns_field, turn_cache)
            _values_in(parsed, MAX_JSON_DEPTH)
            return decoded_body(endpoint, raw, _as_object(parsed), turns)
        except (ValueError, RecursionError):
            pass  # the thread decides, and names the fault
    return decoded_body(
        endpoint, raw, _as_object(await in_body_thread(_in_pieces, text, max_values))
    )


def _at_once(text: bytes, field: str | None, turn_cache: TurnCache) -> tuple[Any, list[Stretch]]:
    """A long chat's messages come apart from the rest, and those seen before stay undecoded."""
    if len(text) < _SHORT_BYTES:
        return _decoded(text), []
    if messages := _messages_in(text, field) if field else []:
        start, end = _offset(messages[0], text), _offset(messages[-1], text) + len(messages[-1])
        text = text[:start] + text[end:]
    spare = _QUICK_VALUES - _brackets_in(text, _QUICK_VALUES)
    parsed = _decoded(text)
    if not messages:
        return parsed, []
    # Salts are kept apart, so that timing tells a client nothing of another's prompts.
    salts = msgspec.json.encode([parsed.get("cache_salt"), parsed.get("extra_key")])
    turns = list(stretches_of(messages, xxh3_64_intdigest(salts), _decoded))
    with turn_cache.memo() as memo:
        for stretch in turns:
            spare -= memo.of(stretch, _validated, most_brackets=spare)
            if spare < 0:
                raise ValueError("too many values")
    return parsed, turns


def _in_pieces(text: bytes, max_values: int) -> Any:
    try:
        return LargeJson(abridged(text), max_values).value()
    except ValueError as error:
        raise RefusalError(400, "invalid_json", f"The body is not valid JSON: {error}.") from None


def _as_object(parsed: Any) -> Table:
    if not isinstance(parsed, dict):
        raise RefusalError(400, "invalid_json", "The body must be a JSON object.")
    if len(parsed) > MAX_FIELDS:
        message = f"The body has over {MAX_FIELDS} fields at its top level."
        raise RefusalError(413, "too_many_json_values", message)
    return parsed


def _decoded(text: bytes) -> Any:
    return msgspec.json.decode(abridged(text))


def _messages_in(text: bytes, field: str) -> list[Raw]:
    with suppress(msgspec.ValidationError):  # the field holds no list
        messages: list[Raw] = _messages_decoder(field).decode(text).messages
        if len(messages) <= _MAX_MESSAGES:
            return messages
    return []


@cache
def _messages_decoder(field: str) -> msgspec.json.Decoder[Any]:
    fields = [("messages", list[Raw])]
    return msgspec.json.Decoder(msgspec.defstruct("Body", fields, rename={"messages": field}))


def _offset(part: Raw, text: bytes) -> int:
    """A `Raw` is a view of the bytes that it was decoded from."""
    inner, outer = (np.frombuffer(each, np.uint8).ctypes.data for each in (part, text))
    return inner - outer


def _validated(stretch: Stretch, most_brackets: int) -> int:
    """How many values it has."""
    _brackets_in(stretch.text, most_brackets)
    return _values_in(stretch.messages, MAX_JSON_DEPTH - 1)  # their list lies in the body


def _brackets_in(text: bytes, most: int) -> int:
    """At least as many as it has lists and objects, unless it is too short for that to matter."""
    if len(text) < _SHORT_BYTES:
        return 0
    folded = np.frombuffer(text, np.uint8) | ord("[") ^ ord("{")  # they differ in one bit
    if (brackets := int(np.count_nonzero(folded == ord("{")))) > most:
        raise ValueError("too many brackets")
    return brackets


def _values_in(value: Any, most_depth: int) -> int:
    """Also refuses one that is nested too deeply."""
    level, values = [value], 0
    for _ in range(most_depth):
        if not (level := gc.get_referents(*level)):  # the values in its lists and objects
            return values
        values += len(level)
    if any(isinstance(each, list | dict) for each in level):
        raise too_deep()
    return values
