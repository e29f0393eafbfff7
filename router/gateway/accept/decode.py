"""Decodes a body for routing, or refuses the request."""

import re
from contextlib import suppress
from typing import Any

from messages.config import Config
from router.apis import Endpoint
from router.apis.body import DecodedBody, routing_fields
from router.gateway.accept.known_turns import parse_conversation
from router.gateway.accept.large_bodies import LARGE_BYTES, aside, sized_for
from router.gateway.accept.large_json import (
    MAX_JSON_DEPTH,
    QUICK_BRACKETS,
    LargeJson,
    brackets_in,
    check_depth,
    decoded,
    too_deep,
)
from router.http.wire import RefusalError
from router.prompts import Prompts
from router.prompts.media.blobs import abridged
from router.prompts.turn_cache import TurnCache

MAX_FIELDS = 1024  # at the top of a body, where they are listed and edited

_ALWAYS_QUICK_BYTES = 2**17
_LONG_CHAT_BYTES = 2**16  # a shorter one is quicker to decode whole, and has nothing to abridge
_FORM_MODEL = re.compile(
    rb'; name="?model"?\r\n(?:[^\r\n]{1,200}\r\n){0,4}\r\n([^\r\n]{1,512})\r\n'
)
_FORM_STEP_BYTES = 2**18
_FORM_FIELD_BYTES = 2048


async def decode_body(
    endpoint: Endpoint, raw: bytes, config: Config, prompts: Prompts, tenant: str
) -> DecodedBody:
    parsed = {}
    if endpoint.body != "none":
        parsed = await parse_body(endpoint, raw, config.max_json_values, prompts.turn_cache, tenant)
    return DecodedBody(endpoint, raw, parsed, routing_fields(endpoint, parsed))


async def parse_body(
    endpoint: Endpoint, body: bytes, max_values: int, cache: TurnCache, tenant: str
) -> dict[str, Any]:
    """For routing only: long base64 strings are abridged, and a long chat's list is `Turns`."""
    if endpoint.body == "form":
        return await sized_for(body, _form_model, body)
    if len(body) < min(_LONG_CHAT_BYTES, max_values):
        return _json_object(body, max_values, False)
    if large := len(body) > LARGE_BYTES:
        body = await aside(abridged, body)
    if endpoint.turns_field and _LONG_CHAT_BYTES <= len(body) <= min(LARGE_BYTES, max_values):
        with suppress(ValueError, RecursionError, RefusalError), cache.recalling(tenant) as recall:
            parsed = parse_conversation(body, endpoint.turns_field, recall)
            if len(parsed) <= MAX_FIELDS:
                return parsed
    return await read_json_object(body if large else abridged(body), max_values)


async def read_json_object(body: bytes, max_values: int) -> dict[str, Any]:
    """Decode a body of any size without holding up streams, or raise `RefusalError`."""
    if len(body) > min(LARGE_BYTES, max_values) or (
        len(body) > _ALWAYS_QUICK_BYTES and brackets_in(body) > QUICK_BRACKETS
    ):
        return await aside(_json_object, body, max_values, True)
    return _json_object(body, max_values, False)


def _form_model(body: bytes) -> dict[str, Any]:
    return {"model": field[1].decode(errors="replace")} if (field := form_field(body)) else {}


def form_field(body: bytes) -> re.Match[bytes] | None:
    for start in range(0, len(body), _FORM_STEP_BYTES):  # other threads run between the steps
        if field := _FORM_MODEL.search(body, start, start + _FORM_STEP_BYTES + _FORM_FIELD_BYTES):
            return field
    return None


def _json_object(body: bytes, max_values: int, large: bool) -> dict[str, Any]:
    try:
        parsed = LargeJson(body, max_values).value() if large else decoded(body)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        raise RefusalError(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise RefusalError(400, "invalid_json", "The body must be a JSON object.")
    if len(parsed) > MAX_FIELDS:
        message = f"The body has over {MAX_FIELDS} fields at its top level."
        raise RefusalError(413, "too_many_json_values", message)
    if not large and _could_be_too_deep(body):
        check_depth(parsed)
    return parsed


def _could_be_too_deep(body: bytes) -> bool:
    brackets = 0
    for bracket in b"{[":
        at = -1
        # `find` scans many times faster than `count`, and stops early.
        while brackets <= MAX_JSON_DEPTH and (at := body.find(bracket, at + 1)) >= 0:
            brackets += 1
    return brackets > MAX_JSON_DEPTH
