"""The default: the target where the request costs the least time, its own and that of others."""

import numpy as np

from actors.blockkeys import landmarks
from actors.selector.columns import highest, lowest
from actors.selector.loads.targets import USABLE_KV
from actors.selector.policy import (
    Booking,
    Candidates,
    Cheapest,
    Column,
    Input,
    Policy,
    PolicyType,
    Request,
    Scorer,
    Settings,
    prefill_secs,
)

# These four are arrays, since numpy would otherwise convert them for every request.
_FOLLOWERS_WEIGHT = np.array(6.0)  # prefill also takes GPU time from the requests that follow
_WEIGHT_PER_RUNNING = np.array(0.025)  # and stalls those that are decoding
_SECS_PER_ACTIVE_TOKEN = np.array(0.001 / 512)
_SECS_PER_RUNNING = np.array(0.0005)

_SECS_PER_EXCESS_TOKEN = 3e-5
_HOST_CREDIT, _SHARED_CREDIT, _DISK_CREDIT = 0.75, 0.5, 0.25
_EVICTION_WEIGHT = 8.0  # an evicted context is prefilled again, and evicts the next
_OVERDUE_WEIGHT = 0.5  # a first token that is late is likely to be later still
# The worth of a checkpoint, as a share of the prefill that it spares: the fleet's first, or a copy.
_FIRST_CHECKPOINT, _FURTHER_CHECKPOINT = 0.75, 0.25
NEAR_TIE = 0.02
_MAIN_SHARE = 0.75  # of the running requests
_CROWDING_WEIGHT = 10.0  # a whole answer loses this much more than the decoding term charges


class _Prefix:
    """A cached prefix, for as long as running requests use it."""

    __slots__ = ("key", "lost_secs", "running", "since", "tokens")

    def __init__(self, key: int, tokens: float, since: float) -> None:
        self.key = key
        self.since = since
        self.tokens = tokens  # the least that any of them matched
        self.running = 0
        self.lost_secs = 0.0

    def share_of(self, candidates: Candidates) -> float:
        """Its share of the requests that are running there."""
        return self.running / max(self.running, float(candidates.running.sum()))


class TimeCost(Scorer):
    """No one request gains by copying a hot prefix to an idle worker, yet together they do.

    So a prefix adds up what its requests lose on crowded holders, and that pays for copies.
    """

    inputs = Input.CACHE | Input.LOAD

    def __init__(self) -> None:
        self._prefixes: dict[int, _Prefix] = {}  # by key
        self._used: dict[int, _Prefix] = {}  # by attempt
        self._scored: tuple[str, _Prefix, Candidates, Column, Column] | None = None

    def score(self, request: Request, candidates: Candidates) -> dict[str, Column]:
        self._scored = None
        cached, active = _usable(candidates), candidates.active_tokens
        step_secs = active * _SECS_PER_ACTIVE_TOKEN + candidates.running * _SECS_PER_RUNNING
        terms = {"decoding": step_secs * candidates.slowness}
        if candidates.leg.prefills:
            self._add_prefill_terms(terms, request, candidates, cached)
        tokens, capacity = request.prompt.tokens, candidates.kv_capacity
        if highest(active) + tokens > lowest(capacity) * USABLE_KV:
            excess = active + tokens - capacity * USABLE_KV
            if highest(excess) > 0:
                # Running requests may share the cached part, so only the rest surely needs room.
                terms["kv_full"] = np.clip(excess, 0, tokens - cached) * _SECS_PER_EXCESS_TOKEN
        return terms

    def _add_prefill_terms(
        self, terms: dict[str, Column], request: Request, candidates: Candidates, cached: Column
    ) -> None:
        tokens, slowness, matched = request.prompt.tokens, candidates.slowness, highest(cached)
        # Others lose the same share of the fleet's capacity, `pool`, wherever the prefill runs.
        # Unstreamed, only the answer's end counts, and that gains by shunning slow workers.
        pool = candidates.mean_slowness if request.streamed else slowness
        weight = slowness + (candidates.running * _WEIGHT_PER_RUNNING + _FOLLOWERS_WEIGHT) * pool
        all_alike = not matched or matched == lowest(cached)
        shape = candidates.shape
        own_secs = (
            prefill_secs(tokens, matched, shape)
            if all_alike
            else prefill_secs(tokens, cached, shape)
        )
        terms["prefill"] = own_secs * weight
        if candidates.is_hybrid:
            terms["checkpoint"] = -_checkpoint_gain(tokens, cached, candidates) * weight
        if candidates.tiered and candidates.may_transfer:
            terms["transfer"] = candidates.transfer_secs
        if candidates.is_long and highest(harm := candidates.eviction_harm):
            terms["evictions"] = _EVICTION_WEIGHT * harm * own_secs * pool
        terms["backlog"] = candidates.wait_secs(_OVERDUE_WEIGHT)
        if (key := _prefix_key(request, matched)) is None:
            return
        match = _Prefix(key, matched, candidates.now)
        self._scored = request.id, match, candidates, cached, terms["decoding"]
        if (prefix := self._prefixes.get(key)) and prefix.lost_secs:
            with_copy = prefill_secs(tokens, min(prefix.tokens, matched), shape)
            saved = (np.minimum(own_secs, with_copy) - own_secs) * weight
            terms["hot_prefix"] = np.maximum(saved, -prefix.lost_secs)

    def booked(self, request: Request, booking: Booking) -> None:
        scored, self._scored = self._scored, None
        if scored is None or scored[0] != request.id:
            return
        _, match, candidates, cached, decoding = scored
        prefix = self._used[booking.attempt] = self._prefixes.setdefault(match.key, match)
        prefix.running += 1
        prefix.tokens = min(prefix.tokens, match.tokens)
        if prefix.running == 1 or cached.item(emptiest := decoding.argmin()) >= prefix.tokens:
            return
        if booking.credited_tokens < int(prefix.tokens):
            # This is a copy: only the main traffic gets all of its copies at once.
            prefix.lost_secs *= prefix.share_of(candidates)
        # A burst of siblings is over before a copy could serve it.
        lasts = match.since - prefix.since > prefill_secs(int(prefix.tokens), 0.0, candidates.shape)
        if lasts or prefix.share_of(candidates) > _MAIN_SHARE:
            # Only while a worker has under half the holders' load: a busy fleet has none to spare.
            crowding = lowest(decoding[cached >= prefix.tokens]) - 2 * decoding.item(emptiest)
            own_doing = (prefix.running - 1) * request.prompt.tokens * _SECS_PER_ACTIVE_TOKEN.item()
            prefix.lost_secs += _CROWDING_WEIGHT * max(0.0, min(crowding, own_doing))

    def released(self, attempt: int) -> None:
        if prefix := self._used.pop(attempt, None):
            prefix.running -= 1
            if not prefix.running:
                del self._prefixes[prefix.key]


def _checkpoint_gain(tokens: int, cached: Column, candidates: Candidates) -> Column:
    """A prompt that leaves held blocks gets no hit, but leaves a checkpoint there for the next."""
    shape, blocks = candidates.shape, np.maximum(candidates.cached_blocks, cached)
    after = prefill_secs(tokens, blocks, shape)
    here = prefill_secs(tokens, cached, shape) - after
    anywhere = np.maximum(prefill_secs(tokens, highest(cached), shape) - after, 0.0)
    gain: Column = _FIRST_CHECKPOINT * anywhere + _FURTHER_CHECKPOINT * (here - anywhere)
    return gain


def _prefix_key(request: Request, matched_tokens: float) -> int | None:
    """Rounded down to a landmark, so that matches of about one length share a key."""
    prompt = request.prompt
    if not prompt.tokens_per_rough_block:
        return None
    blocks = min(int(matched_tokens / prompt.tokens_per_rough_block), len(prompt.rough))
    return prompt.rough[landmarks(blocks)[-1] - 1] if blocks else None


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
