"""The entries of a worker's /v1/models."""

import math
from itertools import islice
from typing import Any

import msgspec

from messages.fleet import ANONYMOUS
from router.engines.client import as_count, as_name, as_table, as_tables

Card = dict[str, Any]

_MAX_MODELS = 4096  # adapters included
_MAX_ALIASES = 32
_MAX_FIELDS = 256
_MAX_CARD_BYTES = 2**14
_MAX_DEPTH = 8
_MADE_UP = ("created", "permission")  # by vLLM, on every call


def read_cards(reply: object) -> list[Card]:
    """Every lasting field of each entry. Those that routing reads are checked."""
    cards: dict[str, Card] = {}
    for entry in as_tables(as_table(reply).get("data"), _MAX_MODELS):
        if (name := as_name(entry.get("id"))) and name not in cards:
            parent = as_name(entry.get("parent"))
            checked = {
                "id": name,
                "object": "model",
                "created": 0,
                "owned_by": as_name(entry.get("owned_by")) or ANONYMOUS,
                "parent": parent if parent != name else None,
                "max_model_len": as_count(entry.get("max_model_len")),
                "aliases": _names(entry.get("aliases")),
            }
            cards[name] = {key: value for key, value in checked.items() if value is not None}
            cards[name] |= _other_fields(entry, {*checked, *_MADE_UP})
    return [cards[name] for name in sorted(cards)]


def context_tokens(cards: list[Card]) -> int | None:
    """The longest, so that a worker of several models is never passed over wrongly."""
    windows = (
        card.get("max_model_len") or as_count(as_table(card.get("meta")).get("n_ctx"))
        for card in cards
    )
    return max(filter(None, windows), default=None)


def _names(value: object) -> list[str] | None:
    return list(filter(as_name, value[:_MAX_ALIASES])) if isinstance(value, list) else None


def _other_fields(entry: Card, known: set[str]) -> Card:
    kept: Card = {}
    room: float = _MAX_CARD_BYTES
    for key, value in islice(entry.items(), _MAX_FIELDS):
        if key not in known and (size := _packed_size(key, value)) <= room:
            kept[key], room = value, room - size
    return kept


def _packed_size(key: str, value: object) -> float:
    """Infinite for what could not be sent to a gateway process."""
    try:
        size = len(msgspec.msgpack.encode((key, value)))
    except (OverflowError, RecursionError):
        return math.inf
    return size if size <= _MAX_CARD_BYTES and _is_shallow(value, _MAX_DEPTH) else math.inf


def _is_shallow(value: object, levels: int) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return all(levels and _is_shallow(each, levels - 1) for each in inner)
