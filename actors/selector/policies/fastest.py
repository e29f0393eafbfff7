"""The default: the target where the request costs the least time, its own and that of others."""

from itertools import repeat
from operator import sub
from typing import TypeVar

import numpy as np

from actors.selector.placement.candidates import Listed, ListedLoads
from actors.selector.policy import (
    Booking,
    Candidates,
    Cheapest,
    Column,
    Input,
    ListScorer,
    Policy,
    PolicyType,
    Request,
    Settings,
    prefill_secs,
)

_FOLLOWERS_WEIGHT = 6.0  # prefill also takes GPU time from the requests that follow
_WEIGHT_PER_RUNNING = 0.03  # and stalls those that are decoding
_SECS_PER_ACTIVE_TOKEN = 0.001 / 512
_SECS_PER_RUNNING = 0.0005
_SECS_PER_EXCESS_TOKEN = 1e-4
_FULL = 0.95  # of capacity; outputs grow into the rest
_HOST_CREDIT, _SHARED_CREDIT, _DISK_CREDIT = 0.75, 0.5, 0.25
_EVICTION_WEIGHT = 8.0  # an evicted context is prefilled again, and evicts the next
NEAR_TIE = 0.02
_MAIN_SHARE = 0.75  # of the running requests
_CROWDING_WEIGHT = 10.0  # a whole answer loses this much more than the decoding term charges

T = TypeVar("T", float, Column)  # the formulas take one candidate's numbers, or all of them


def _decoding(running: T, active_tokens: T, slowness: T) -> T:
    return (active_tokens * _SECS_PER_ACTIVE_TOKEN + running * _SECS_PER_RUNNING) * slowness


def _prefill(own_secs: T | float, running: T, slowness: T, pool: T | float) -> T:
    """Others lose the same share of the fleet's capacity, `pool`, wherever the prefill runs."""
    return own_secs * (slowness + (running * _WEIGHT_PER_RUNNING + _FOLLOWERS_WEIGHT) * pool)


def _evictions(harm: T, own_secs: T | float, pool: T | float) -> T:
    return _EVICTION_WEIGHT * harm * own_secs * pool


def _backlog(backlog_secs: T, overdue_secs: T) -> T:
    """A first token that is late is likely to be later still."""
    return backlog_secs + 0.5 * overdue_secs


def _excess(active_tokens: T, prompt_tokens: int, capacity: T) -> T:
    return active_tokens + prompt_tokens - capacity * _FULL


class _Prefix:
    """A cached prefix, for as long as running requests use it."""

    __slots__ = ("key", "lost_secs", "running", "since", "tokens")

    def __init__(self, key: int, tokens: float, since: float) -> None:
        self.key = key
        self.since = since
        self.tokens = tokens  # the least that any of them matched
        self.running = 0
        self.lost_secs = 0.0


class TimeCost(ListScorer):
    """No one request gains by copying a hot prefix to an idle worker, yet together they do.

    So a prefix adds up what its requests lose on crowded holders, and that pays for copies.
    """

    inputs = Input.CACHE | Input.LOAD

    def __init__(self) -> None:
        self._prefixes: dict[int, _Prefix] = {}  # by key
        self._used: dict[int, _Prefix] = {}  # by attempt
        self._scored: tuple[str, _Prefix, Candidates, Column | Listed] | None = None

    def score(self, request: Request, candidates: Candidates) -> dict[str, Column]:
        tokens, self._scored = request.prompt.tokens, None
        running, slowness = candidates.running, candidates.slowness
        active, tiered = candidates.active_tokens, candidates.tiered
        cached = _usable(candidates) if tiered else candidates.cached
        terms = {"decoding": _decoding(running, active, slowness)}
        if candidates.leg.prefills:
            # Unstreamed, only the answer's end counts, and that gains by shunning slow workers.
            pool = len(slowness) / np.reciprocal(slowness).sum() if request.streamed else slowness
            matched = cached.item(cached.argmax())
            all_alike = not matched or matched == cached.item(cached.argmin())
            own = prefill_secs(tokens, matched) if all_alike else prefill_secs(tokens, cached)
            terms["prefill"] = _prefill(own, running, slowness, pool)
            if tiered and candidates.may_transfer:
                terms["transfer"] = candidates.transfer_secs
            if candidates.is_long and (harm := candidates.eviction_harm)[harm.argmax()]:
                terms["evictions"] = _evictions(harm, own, pool)
            terms["backlog"] = _backlog(candidates.backlog_secs, candidates.overdue_secs)
            if prefix := self._hot_prefix(request, candidates, matched, terms["decoding"]):
                copied = prefill_secs(tokens, np.maximum(cached, min(prefix.tokens, matched)))
                saved = _prefill(copied, running, slowness, pool) - terms["prefill"]
                terms["hot_prefix"] = np.maximum(saved, -prefix.lost_secs)
        capacity = candidates.kv_capacity
        if _excess(active.item(active.argmax()), tokens, capacity.item(capacity.argmin())) > 0:
            excess = _excess(active, tokens, capacity)
            if excess[excess.argmax()] > 0:
                # Running requests may share the cached part, so only the rest surely needs room.
                terms["kv_full"] = np.clip(excess, 0, tokens - cached) * _SECS_PER_EXCESS_TOKEN
        return terms

    def score_listed(
        self, request: Request, candidates: Candidates, loads: ListedLoads
    ) -> dict[str, Listed]:
        """`score`, line for line."""
        tokens, self._scored = request.prompt.tokens, None
        running, active, slowness = loads.running, loads.active_tokens, loads.slowness
        tiered = candidates.tiered
        cached: list[float] = _usable(candidates).tolist() if tiered else loads.cached
        terms = {"decoding": tuple(map(_decoding, running, active, slowness))}
        if candidates.leg.prefills:
            pool = slowness
            if request.streamed:
                pool = [len(slowness) / sum([1 / each for each in slowness])] * len(slowness)
            matched = max(cached)
            least = prefill_secs(tokens, matched)
            own = [least if each == matched else prefill_secs(tokens, each) for each in cached]
            terms["prefill"] = tuple(map(_prefill, own, running, slowness, pool))
            if tiered and candidates.may_transfer:
                terms["transfer"] = tuple(candidates.transfer_secs.tolist())
            if candidates.is_long and any(harm := candidates.eviction_harm.tolist()):
                terms["evictions"] = tuple(map(_evictions, harm, own, pool))
            terms["backlog"] = tuple(map(_backlog, loads.backlog_secs, loads.overdue_secs))
            if prefix := self._hot_prefix(request, candidates, matched, terms["decoding"]):
                copy, floor = min(prefix.tokens, matched), -prefix.lost_secs
                with_copy = prefill_secs(tokens, copy)
                copied = [
                    secs if each >= copy else with_copy
                    for secs, each in zip(own, cached, strict=True)
                ]
                saved = map(sub, map(_prefill, copied, running, slowness, pool), terms["prefill"])
                terms["hot_prefix"] = tuple([each if each > floor else floor for each in saved])
        if _excess(max(active), tokens, min(loads.kv_capacity)) > 0:
            excess = list(map(_excess, active, repeat(tokens), loads.kv_capacity))
            if max(excess) > 0:
                terms["kv_full"] = tuple(
                    min(max(over, 0), tokens - each) * _SECS_PER_EXCESS_TOKEN
                    for over, each in zip(excess, cached, strict=True)
                )
        return terms

    def _hot_prefix(
        self, request: Request, candidates: Candidates, matched: float, decoding: Column | Listed
    ) -> _Prefix | None:
        """Notes the request's prefix for `booked`, and gives it if it has losses to make up."""
        if (key := _prefix_key(request, matched)) is None:
            return None
        self._scored = (request.id, _Prefix(key, matched, candidates.now), candidates, decoding)
        prefix = self._prefixes.get(key)
        return prefix if prefix and prefix.lost_secs else None

    def booked(self, request: Request, booking: Booking) -> None:
        scored, self._scored = self._scored, None
        if scored is None or scored[0] != request.id:
            return
        _, match, candidates, costs = scored
        prefix = self._used[booking.attempt] = self._prefixes.setdefault(match.key, match)
        prefix.running += 1
        prefix.tokens = min(prefix.tokens, match.tokens)
        if prefix.running == 1:
            return
        cached, decoding = _usable(candidates), np.asarray(costs)
        if cached.item(emptiest := decoding.argmin()) >= prefix.tokens:
            return
        share = prefix.running / max(prefix.running, float(candidates.running.sum()))
        if booking.credited_tokens < int(prefix.tokens):
            prefix.lost_secs *= share  # this is a copy: only the main traffic gets all at once
        # A burst of siblings is over before a copy could serve it.
        lasts = match.since - prefix.since > prefill_secs(int(prefix.tokens), 0.0)
        if lasts or share > _MAIN_SHARE:
            # Only while a worker has under half the holders' load: a busy fleet has none to spare.
            crowding = float(decoding[cached >= prefix.tokens].min() - 2 * decoding[emptiest])
            own_doing = (prefix.running - 1) * request.prompt.tokens * _SECS_PER_ACTIVE_TOKEN
            prefix.lost_secs += _CROWDING_WEIGHT * max(0.0, min(crowding, own_doing))

    def released(self, attempt: int) -> None:
        if prefix := self._used.pop(attempt, None):
            prefix.running -= 1
            if not prefix.running:
                del self._prefixes[prefix.key]


def _prefix_key(request: Request, matched_tokens: float) -> int | None:
    """Rounded down to a power of two, so that matches of about one length share a key."""
    prompt = request.prompt
    if not prompt.tokens_per_rough_block:
        return None
    blocks = min(int(matched_tokens / prompt.tokens_per_rough_block), len(prompt.rough))
    return prompt.rough[(1 << (blocks.bit_length() - 1)) - 1] if blocks else None


def _usable(candidates: Candidates) -> Column:
    device = candidates.cached
    if not candidates.tiered:
        return device
    host, disk = candidates.cached_with_host, candidates.cached_with_disk
    if candidates.may_transfer:  # a copy arrives on the host tier
        host = host + candidates.transfer_tokens
    # Each token counts once, on the fastest tier that has it.
    shared = np.maximum(host, device + candidates.shared_beyond_device)
    slower: Column = _SHARED_CREDIT * (shared - host) + _DISK_CREDIT * (disk - shared).clip(0)
    return device + _HOST_CREDIT * (host - device) + slower


POLICY = PolicyType(
    Settings,
    lambda settings: Policy(
        scorers=(TimeCost(),), picker=Cheapest(NEAR_TIE), binds_late=True, spares_caches=True
    ),
)
