"""Policies that give each key an owner, by rendezvous hashing.

A key belongs to the candidate whose hash with it is highest. So only a leaver's keys move, a
newcomer takes an even share, and every gateway that knows the same URLs agrees.
"""

from typing import Annotated

import numpy as np
from msgspec import Meta
from xxhash import xxh3_64_intdigest

from actors.selector.policy import (
    Candidates,
    Column,
    Input,
    PerTarget,
    Picker,
    Policy,
    PolicyType,
    Request,
    Settings,
    about,
    least_loaded,
)
from messages.config import NonNegative

_MIXERS = (np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB))  # SplitMix64's


class PrefixHashSettings(Settings, frozen=True, kw_only=True):
    prefix_hash_load_factor: Annotated[
        Annotated[float, Meta(ge=1, le=1e12)],
        about("Pass over an owner with more than this multiple of the mean load."),
    ] = 1.25
    prefix_hash_balance_abs_threshold: Annotated[
        NonNegative, about("It must also have more than this many sequences over the mean.")
    ] = 10


class KeyOwner(Picker):
    def __init__(self) -> None:
        self._identities = PerTarget(lambda t: _hash(f"{t.worker.url}#{t.rank}"), np.uint64)

    def pick(self, request: Request, candidates: Candidates, cost: Column) -> int:
        if (key := _stated_key(request)) is None:
            return candidates.random.randrange(len(candidates))
        return self.owner(key, candidates)

    def owner(self, key: int, candidates: Candidates) -> int:
        weights = self._identities(candidates) ^ np.uint64(key)
        for mixer in _MIXERS:
            weights ^= weights >> np.uint64(30)
            weights *= mixer
        return int(weights.argmax())


class PrefixOwner(KeyOwner):
    inputs = Input.LOAD

    def __init__(self, settings: PrefixHashSettings) -> None:
        super().__init__()
        self._settings = settings

    def pick(self, request: Request, candidates: Candidates, cost: Column) -> int:
        if (key := _stated_key(request) or request.prompt.head) is None:
            return least_loaded(candidates)
        settings, running = self._settings, candidates.running
        owner = self.owner(key, candidates)
        mean = (running.sum() + 1) / len(candidates)
        limit = max(
            settings.prefix_hash_load_factor * mean,
            mean + settings.prefix_hash_balance_abs_threshold,
        )
        return owner if running[owner] <= limit else least_loaded(candidates)


def _stated_key(request: Request) -> int | None:
    key = request.routing_key or request.session
    return _hash(key) if key else None


def _hash(text: str) -> int:
    return xxh3_64_intdigest(text.encode())


CONSISTENT_HASHING = PolicyType(Settings, lambda settings: Policy(picker=KeyOwner()))
PREFIX_HASH = PolicyType(PrefixHashSettings, lambda settings: Policy(picker=PrefixOwner(settings)))
