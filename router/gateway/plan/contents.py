"""Looks through a body for its media, and measures the rest."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from router.apis.body import DecodedBody, Table
from router.apis.turns import Stretch
from router.gateway.large_bodies import LARGE_BYTES, in_body_thread
from router.process.threads import checkpoint
from router.prompts.budget import Budget, OverBudget
from router.prompts.media.blobs import hidden_bytes
from router.prompts.media.names import MEDIA_FIELDS, MEDIA_TYPES
from router.prompts.turn_cache import Memo, TurnCache

T = TypeVar("T")
Look = Callable[[Table, Budget], T]

BYTES_A_TOKEN = 4

_QUICK_VALUES = 4096  # a longer look is for a thread
_STEP_CHARACTERS = 2**18  # other threads run between the steps
# Anywhere else, as in a tool's schema, what looks like media may reach the model as text.
_PROMPT_FIELDS = ("messages", "input", "prompt")
_NOTABLE = frozenset({*MEDIA_FIELDS, "source", "uuid"})


class FoundMedia(NamedTuple):
    tokens: int  # an allowance
    named: int  # items whose client has chosen the id under which an engine caches them


async def media_of(body: DecodedBody, turn_cache: TurnCache) -> FoundMedia:
    found = await _look_through(body, _media, turn_cache)
    return FoundMedia(*map(sum, zip(*found, strict=True)))


async def text_bytes_of(body: DecodedBody, turn_cache: TurnCache) -> int:
    """Of all but media. Text that imitates an abridged string cannot raise it without bound."""
    most = BYTES_A_TOKEN * len(body.raw)
    return min(sum(await _look_through(body, _text_bytes, turn_cache)), most)


async def _look_through(body: DecodedBody, look: Look[T], turn_cache: TurnCache) -> list[T]:
    with turn_cache.memo() as memo:
        if len(body.raw) <= LARGE_BYTES:
            with suppress(OverBudget):
                return _in_body(body, look, memo, Budget(_QUICK_VALUES))
        return await in_body_thread(_in_body, body, look, memo, Budget(math.inf))


def _in_body(body: DecodedBody, look: Look[T], memo: Memo, budget: Budget) -> list[T]:
    turns = (memo.of(stretch, _in_stretch, look, budget=budget) for stretch in body.turns)
    return [look(body.parsed, budget), *turns]


def _in_stretch(stretch: Stretch, look: Look[T], budget: Budget) -> T:
    return look({"messages": stretch.messages}, budget)


def _media(body: Table, budget: Budget) -> FoundMedia:
    others = [each for name, each in body.items() if name not in _PROMPT_FIELDS]
    parts = _prompt_parts(body, budget)
    named = sum(map(_is_named, (*parts, *_notable_parts(others, budget))))
    features = body.get("features")  # of a prompt whose media its client has processed
    named += isinstance(features, dict) and bool(features.get("mm_hashes"))
    tokens = sum(tokens for part in (body, *parts) for _, tokens in _media_in(part))
    return FoundMedia(tokens, named)


def _text_bytes(body: Table, budget: Budget) -> int:
    parts = (body, *_prompt_parts(body, budget))
    media = {(id(part), name) for part in parts for name, _ in _media_in(part)}
    pending: list[Any] = [body]
    total = 0
    while pending:
        checkpoint()
        if type(value := pending.pop()) is str:
            total += _string_bytes(value) + 1
        elif type(value) is list:
            budget.spend(len(value))
            total += 1
            pending += value
        elif type(value) is dict:
            budget.spend(2 * len(value))
            for name, item in value.items():
                if (id(value), name) not in media:
                    pending += name, item
        else:
            total += BYTES_A_TOKEN  # it may be a token's id
    return total


def _string_bytes(text: str) -> int:
    if text.isascii():
        return len(text) + (hidden_bytes(text.encode()) if "~" in text else 0)
    total = 0
    for start in range(0, len(text), _STEP_CHARACTERS):
        checkpoint()
        total += len(text[start : start + _STEP_CHARACTERS].encode())
    return total


def _prompt_parts(body: Table, budget: Budget) -> list[Table]:
    return list(_notable_parts([body.get(name) for name in _PROMPT_FIELDS], budget))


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


def _media_in(part: Table) -> Iterator[tuple[str, int]]:
    """Its fields that hold media, each with its allowance."""
    for name in MEDIA_FIELDS.keys() & part.keys():
        if item := part[name]:
            is_several = isinstance(item, list) and name != "input_embeds"
            yield name, MEDIA_FIELDS[name] * (len(item) if is_several else 1)
    if isinstance(source := part.get("source"), dict):
        if part.get("type") == "image":
            yield "source", MEDIA_FIELDS["image"]
        elif part.get("type") == "document" and source.get("media_type") == "application/pdf":
            yield "source", MEDIA_FIELDS["file"]


def _is_named(part: Table) -> bool:
    """With a `uuid`, a part's fields say what it is, whatever its type, and they may be null."""
    if part.get("uuid") is None:
        return False
    return part.get("type") in MEDIA_TYPES or not MEDIA_FIELDS.keys().isdisjoint(part.keys())
