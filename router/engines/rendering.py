"""Asks a worker for the tokens of a prompt with media, and for where the media lie among them."""

from itertools import pairwise

import msgspec

from actors.blockkeys import pack_tokens
from messages.media import MAX_MEDIA, Features, MediaSpan
from router.engines.client import Declined, EngineClient

Rendered = tuple[bytes, list[MediaSpan]]

# The answers to media that cannot be read, such as a data URL that is not base64.
_BAD_MEDIA = (500, 501)


class _Reply(msgspec.Struct):
    token_ids: list[int]
    features: Features


async def render(client: EngineClient, route: str, body: bytes) -> Rendered:
    """`body` is a request for `route`, with the engine's `render_fields`."""
    try:
        answer = await client.post(f"{route}/render", body, _BAD_MEDIA)
        reply = msgspec.json.decode(answer, type=_Reply)
        return pack_tokens(reply.token_ids), spans_of(reply.features, len(reply.token_ids))
    except (ValueError, OverflowError, RecursionError):  # a client's odd media can cause these
        raise Declined(f"{route}/render answered without usable tokens and media") from None


def spans_of(features: Features, tokens: int) -> list[MediaSpan]:
    """In the prompt's order. Raises `ValueError` with the reason."""
    hashes, places = features.mm_hashes, features.mm_placeholders
    if sum(map(len, hashes.values())) > MAX_MEDIA:
        raise ValueError(f"a prompt has at most {MAX_MEDIA} media")
    if any(len(hashes.get(kind, ())) != len(places.get(kind, ())) for kind in {*hashes, *places}):
        raise ValueError("mm_hashes and mm_placeholders must list the same items")
    spans = sorted(
        MediaSpan(place.offset, place.length, identifier)
        for kind in hashes
        for identifier, place in zip(hashes[kind], places.get(kind, ()), strict=True)
    )
    for span, following in pairwise([*spans, MediaSpan(tokens, 0, "")]):
        if span.offset + span.length > following.offset:
            raise ValueError("mm_placeholders must lie within the tokens, and not overlap")
    return spans
