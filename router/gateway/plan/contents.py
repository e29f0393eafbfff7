"""Looks through a body for its media, and measures the rest."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from router.apis.body import DecodedBody, Table
from router.apis.turns import Stretch
from router.gateway.large_bodies import LARGE_BYTES, in_body_thread
from router.process.threads import checkpoint
from router.prompts.budget import Budget, OverBudget
from router.prompts.media.blobs import unabridged_length
from router.prompts.media.names import MEDIA_FIELDS, MEDIA_TYPES
from router.prompts.turn_cache import Memo, TurnCache

_QUICK_VALUES = 4096  # a longer look is for a thread
# Anywhere else, as in a tool's schema, what looks like media may reach the model as text.
_PROMPT_FIELDS = ("messages", "input", "prompt")
_NOTABLE = frozenset({*MEDIA_FIELDS, "source", "uuid"})


class Contents(NamedTuple):
    text_bytes: int  # of all but media, as compact JSON
    media_tokens: int  # an allowance
    named_media: int  # items whose client has chosen the id under which an engine caches them


async def contents_of(body: DecodedBody, turn_cache: TurnCache) -> Contents:
    with turn_cache.memo() as memo:
        if len(body.raw) <= LARGE_BYTES:
            with suppress(OverBudget):
                return _of_body(body, memo, Budget(_QUICK_VALUES))
        return await in_body_thread(_of_body, body, memo, Budget(math.inf))


def _of_body(body: DecodedBody, memo: Memo, budget: Budget) -> Contents:
    found = [_of_table(body.parsed, budget)]
    found += (memo.of(stretch, _of_stretch, budget=budget) for stretch in body.turns)
    return Contents(*map(sum, zip(*found, strict=True)))


def _of_stretch(stretch: Stretch, budget: Budget) -> Contents:
    return _of_table({"messages": stretch.messages}, budget)


def _of_table(body: Table, budget: Budget) -> Contents:
    prompts = [body.get(name) for name in _PROMPT_FIELDS]
    others = [each for name, each in body.items() if name not in _PROMPT_FIELDS]
    parts = list(_notable_parts(prompts, budget))
    named = sum(map(_is_named, (*parts, *_notable_parts(others, budget))))
    features = body.get("features")  # of a prompt whose media its client has processed
    named += isinstance(features, dict) and bool(features.get("mm_hashes"))
    media = [found for part in (body, *parts) for found in _media_in(part)]
    text_bytes = _length(body) - sum(_length(item) for item, _ in media)
    return Contents(text_bytes, sum(tokens for _, tokens in media), named)


def _length(value: Any) -> int:
    return unabridged_length(msgspec.json.encode(value))


def _notable_parts(pending: list[Any], budget: Budget) -> Iterator[Table]:
    while pending:
        checkpoint()
        if type(value := pending.pop()) is dict:
            if not _NOTABLE.isdisjoint(value):
                yield value
            for name in ("content", "output"):
                if (inner := value.get(name)) and type(inner) is not str:
                    pending.append(inner)
        elif type(value) is list and value and type(value[0]) is not int:
            budget.spend(len(value))
            pending += value


def _media_in(part: Table) -> Iterator[tuple[Any, int]]:
    """The values of its fields that hold media, each with its allowance."""
    for name in MEDIA_FIELDS.keys() & part.keys():
        if item := part[name]:
            is_several = isinstance(item, list) and name != "input_embeds"
            yield item, MEDIA_FIELDS[name] * (len(item) if is_several else 1)
    if isinstance(source := part.get("source"), dict):
        if part.get("type") == "image":
            yield source, MEDIA_FIELDS["image"]
        elif part.get("type") == "document" and source.get("media_type") == "application/pdf":
            yield source, MEDIA_FIELDS["file"]


def _is_named(part: Table) -> bool:
    """With a `uuid`, a part's fields say what it is, whatever its type, and they may be null."""
    if part.get("uuid") is None:
        return False
    return part.get("type") in MEDIA_TYPES or not MEDIA_FIELDS.keys().isdisjoint(part.keys())
