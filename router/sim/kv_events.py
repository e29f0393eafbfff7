"""What a simulated rank announces of its cache."""

from typing import Any

from msgspec import Struct


class BlocksStored(Struct, frozen=True):
    keys: list[int]  # the router's own block keys, so a replay needs no normaliser
    parent: int | None
    tokens: bytes
    adapter: str | None
    salt: str | None
    media: list[list[Any]] = []  # by block, if the prompt has any
    sparse: list[int] | None = None  # of a hybrid model: those that its sparse group keeps too
    repeated: int = 0  # how many of the first were there already


class BlocksRemoved(Struct, frozen=True):
    keys: list[int]
    sparse: list[int] = []  # removed from a hybrid model's sparse group


class HostChanged(Struct, frozen=True):
    stored: list[int]
    removed: list[int]


class AllCleared(Struct, frozen=True):
    pass


KvEvent = BlocksStored | BlocksRemoved | HostChanged | AllCleared
