"""Looks through a parsed body for its media, and measures the rest.

A long chat's earlier turns are looked through once, and then found in the turn cache.
"""

import math
from collections.abc import Iterator
from typing import Any

from msgspec import Struct, json, msgpack
from xxhash import xxh3_128_digest

from router.gateway.accept.large_bodies import aside
from router.process.threads import checkpoint
from router.prompts.media.blobs import digest_in
from router.prompts.media.names import MEDIA_FIELDS, MEDIA_TYPES
from router.prompts.rough.flatten import TooLarge
from router.prompts.turn_cache import Recall, TurnCache
from router.prompts.turns import Stretch, Turns

BYTES_A_TOKEN = 4

_QUICK_VALUES = 4096  # a longer look is for a thread
# Anywhere else, as in a tool's schema, what looks like media may reach the model as text.
_PROMPT_FIELDS = ("messages", "input", "prompt")
_NOTABLE = frozenset({*MEDIA_FIELDS, "source", "uuid"})

Json = dict[str, Any]


class Survey(Struct, array_like=True):
    media_tokens: int = 0  # an allowance
    names_media: bool = False  # the client has chosen the id under which an engine caches an item
    text_bytes: int = 0  # of all but media; these two are found only by a measuring survey
    digests: list[str] = []  # in that text; each may stand for a long string


_decode = msgpack.Decoder(Survey).decode


class Surveyor(Struct):
    parsed: Json
    cache: TurnCache
    tenant: str
    _media: Survey | None = None

    async def media(self) -> Survey:
        self._media = self._media or await self._survey(measures=False)
        return self._media

    async def measure(self) -> Survey:
        return await self._survey(measures=True)

    async def _survey(self, measures: bool) -> Survey:
        with self.cache.recalling(self.tenant) as recall:
            try:
                return _Look(_QUICK_VALUES, measures).through(self.parsed, recall)
            except TooLarge:
                return await aside(_Look(math.inf, measures).through, self.parsed, recall)


class _Look:
    def __init__(self, budget: float, measures: bool) -> None:
        self._budget, self._measures = budget, measures

    def through(self, body: Json, recall: Recall) -> Survey:
        rest = {name: each for name, each in body.items() if type(each) is not Turns}
        if self._measures and len(rest) < len(body):  # a chat's tools are many, and seldom change
            key = ("measured", xxh3_128_digest(json.encode(rest)))
            found = _decode(recall.get(key, lambda: msgpack.encode(self._at(rest))))
        else:
            found = self._at(rest)
        for name in body.keys() - rest.keys():
            for stretch in body[name].stretches:
                entry = ("survey", self._measures, stretch.digest)
                more = _decode(recall.get(entry, self._at_stretch, stretch))
                found.media_tokens += more.media_tokens
                found.names_media |= more.names_media
                found.text_bytes += more.text_bytes
                found.digests += more.digests
        return found

    def _at_stretch(self, stretch: Stretch) -> bytes:
        return msgpack.encode(self._at({"messages": stretch.items}))

    def _at(self, body: Json) -> Survey:
        found, media = Survey(), set()
        features = body.get("features")  # of a prompt whose media its client has processed
        found.names_media = isinstance(features, dict) and bool(features.get("mm_hashes"))
        prompts = [body.get(name) for name in _PROMPT_FIELDS]
        others = [each for name, each in body.items() if name not in _PROMPT_FIELDS]
        parts = list(self._notable_parts(prompts))
        found.names_media |= any(map(_is_named, (*parts, *self._notable_parts(others))))
        for part in (body, *parts):
            for name, tokens in _media_in(part):
                found.media_tokens += tokens
                media.add((id(part), name))
        if self._measures:
            self._measure(body, media, found)
        return found

    def _notable_parts(self, pending: list[Any]) -> Iterator[Json]:
        for value in self._emptying(pending):
            if type(value) is dict:
                if not _NOTABLE.isdisjoint(value):
                    yield value
                for name in ("content", "output"):
                    if (inner := value.get(name)) and type(inner) is not str:
                        pending.append(inner)
            elif type(value) is list and value and type(value[0]) is not int:
                pending += value

    def _measure(self, body: Json, media: set[tuple[int, str]], found: Survey) -> None:
        pending: list[Any] = [body]
        for value in self._emptying(pending):
            if type(value) is str:
                size = len(value if value.isascii() else value.encode(errors="surrogatepass"))
                found.text_bytes += size + 1
                found.digests += digest_in(value)
            elif type(value) is list:
                found.text_bytes += 1
                pending += value
            elif type(value) is dict:
                for name, item in value.items():
                    if (id(value), name) not in media:
                        pending += name, item
            else:
                found.text_bytes += BYTES_A_TOKEN  # it may be a token's id

    def _emptying(self, pending: list[Any]) -> Iterator[Any]:
        while pending:
            self._budget -= 1
            if len(pending) > self._budget:
                raise TooLarge
            if self._budget == math.inf:
                checkpoint()
            yield pending.pop()


def _media_in(part: Json) -> Iterator[tuple[str, int]]:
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


def _is_named(part: Json) -> bool:
    """With a `uuid`, a part's fields say what it is, whatever its type, and they may be null."""
    if part.get("uuid") is None:
        return False
    return part.get("type") in MEDIA_TYPES or not MEDIA_FIELDS.keys().isdisjoint(part.keys())
