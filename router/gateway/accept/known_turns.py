"""Parses a long conversation without decoding the messages that an earlier turn has shown valid."""

from functools import cache
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from router.gateway.accept.large_json import (
    MAX_JSON_DEPTH,
    QUICK_BRACKETS,
    brackets_in,
    check_depth,
)
from router.prompts.media.blobs import abridged
from router.prompts.turn_cache import Recall
from router.prompts.turns import Stretch, Turns

_MAX_MESSAGES = 8192


def parse_conversation(body: bytes, field: str, recall: Recall) -> dict[str, Any]:
    """The body's fields, with `Turns` in `field`. It raises for whatever is not plain and quick.

    That is `ValueError`, `RecursionError` or `RefusalError`, and a full parse then decides.
    """
    messages = _finder(field).decode(body).messages
    if not 1 < len(messages) <= _MAX_MESSAGES:
        raise ValueError("not a conversation")
    start, end = _offset(messages[0], body), _offset(messages[-1], body) + len(messages[-1])
    rest = body[:start] + body[end:]
    spare = QUICK_BRACKETS - _brackets(rest, QUICK_BRACKETS)
    parsed: dict[str, Any] = _decoded(rest)
    recall.get(
        ("shallow", xxh3_128_digest(rest)), _shallow, parsed
    )  # tools nest, and seldom change
    salts = msgspec.json.encode([parsed.get("cache_salt"), parsed.get("extra_key")])
    turns = parsed[field] = Turns(messages, xxh3_64_intdigest(salts), _decoded)
    for stretch in turns.stretches:
        spare -= int(recall.get(("valid", stretch.digest), _checked, stretch, spare))
    if spare < 0:  # `Turns.decoded` must be quick too
        raise ValueError("too many brackets")
    return parsed


@cache
def _finder(field: str) -> msgspec.json.Decoder[Any]:
    fields = [("messages", list[Raw])]
    return msgspec.json.Decoder(msgspec.defstruct("Body", fields, rename={"messages": field}))


def _offset(part: Raw, body: bytes) -> int:
    """A `Raw` is a view of the bytes that it was decoded from."""
    inner, outer = (np.frombuffer(each, np.uint8).ctypes.data for each in (part, body))
    return inner - outer


def _shallow(parsed: dict[str, Any]) -> bytes:
    check_depth(parsed)
    return b""


def _checked(stretch: Stretch, most_brackets: int) -> bytes:
    """How many brackets it has, once it is seen to be valid."""
    brackets, items = _brackets(stretch.text, most_brackets), stretch.items
    if brackets + 2 > MAX_JSON_DEPTH:
        check_depth({"": items})
    return b"%d" % brackets


def _brackets(text: bytes, most: int) -> int:
    if (brackets := brackets_in(text)) > most:
        raise ValueError("too many brackets")
    return brackets


def _decoded(text: bytes) -> Any:
    return msgspec.json.decode(abridged(text))
