"""Where a prompt's images, audio and video lie among its tokens."""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

MAX_MEDIA = 4096  # in one prompt

_Identifier = Annotated[str, Meta(min_length=1, max_length=256)]


class MediaSpan(NamedTuple):
    offset: int
    length: int
    identifier: str  # the engine's hash of the item, or the client's uuid for it


class Placeholder(Struct, frozen=True):
    offset: Annotated[int, Meta(ge=0)]
    length: Annotated[int, Meta(gt=0)]


class Features(Struct, frozen=True):
    """As an engine's render routes give them. Both are by modality, and list the same items."""

    mm_hashes: dict[str, list[_Identifier]]
    mm_placeholders: dict[str, list[Placeholder]]
