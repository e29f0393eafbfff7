"""The entries of a worker's /v1/models."""

from itertools import islice
from typing import Any

from messages.fleet import ANONYMOUS
from router.engines.client import as_count, as_name, as_table, as_tables

Card = dict[str, Any]

_MAX_MODELS = 4096  # adapters included
_MAX_DETAILS = 32  # in one card's aliases, tags or meta


def read_cards(reply: object) -> list[Card]:
    """The lasting fields of each entry. vLLM makes up `created` and `permission` on every call."""
    cards: dict[str, Card] = {}
    for entry in as_tables(as_table(reply).get("data"), _MAX_MODELS):
        if name := as_name(entry.get("id")):
            parent = as_name(entry.get("parent"))
            card = {
                "id": name,
                "object": "model",
                "created": 0,
                "owned_by": as_name(entry.get("owned_by")) or ANONYMOUS,
                "root": as_name(entry.get("root")),
                "parent": parent if parent != name else None,
                "max_model_len": as_count(entry.get("max_model_len")),
                "aliases": _names(entry.get("aliases")),
                "tags": _names(entry.get("tags")),
                "meta": _scalars(entry.get("meta")),
            }
            cards.setdefault(name, {key: value for key, value in card.items() if value is not None})
    return [cards[name] for name in sorted(cards)]


def context_tokens(cards: list[Card]) -> int | None:
    """The longest, so that a worker of several models is never passed over wrongly."""
    windows = (
        card.get("max_model_len") or as_count(card.get("meta", {}).get("n_ctx")) for card in cards
    )
    return max(filter(None, windows), default=None)


def _names(value: object) -> list[str] | None:
    return list(filter(as_name, value[:_MAX_DETAILS])) if isinstance(value, list) else None


def _scalars(table: object) -> Card | None:
    return {
        key: value
        for key, value in islice(as_table(table).items(), _MAX_DETAILS)
        if as_name(key)
        and (as_name(value) or (isinstance(value, int | float) and abs(value) < 2**63))
    } or None
