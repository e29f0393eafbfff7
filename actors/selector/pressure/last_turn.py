"""Whether a conversation's last turn is still where it was left, and what that teaches."""

import math

from actors.selector.loads.targets import TargetState
from actors.selector.pressure.long_prompts import LONG_PROMPT_TOKENS, Depth, LongPrompt
from messages.routing import Finished

_SEARCH_EVERY_SECS = 0.25  # on one target, for a context that its model still holds
_MOSTLY, _WHOLLY = 0.5, 0.9  # of what was expected


def presumed_tokens(
    long: LongPrompt, target: TargetState, has_feed: bool, token_scale: float, now: float
) -> float:
    """What the target of its last turn probably holds of it, where no index has found that."""
    cache, capacity, previous = target.cache, target.cache.capacity, long.previous
    if not previous or (has_feed and capacity.feed_shows_tiers):
        return 0.0
    kept = capacity.tokens(target.worker)
    if previous.was_evicted and kept < math.inf and (depth := cache.depth_of(previous, long)):
        fits = (depth.above + depth.size) * token_scale < kept  # the capacity has been raised since
        if fits or capacity.is_worth_trying(depth.above * token_scale, target.worker, now):
            return min(previous.tokens, long.tokens)
    # Only a tier that its feed does not show can hold what the feed denies.
    if has_feed and not capacity.is_tiered(target.worker):
        return 0.0
    return cache.leading_blocks(long.rough) * long.block_tokens


def note_return(long: LongPrompt, target: TargetState, token_scale: float, now: float) -> None:
    """It is being booked there. Its reply will tell whether its context was still that deep."""
    worker, previous = target.worker, long.previous
    if not previous or previous.left_on != (worker.id, worker.incarnation, target.rank):
        return
    long.depth = depth = _search(long, target, now)
    if depth:
        capacity = target.cache.capacity
        if capacity.is_worth_trying(depth.above * token_scale, worker, now):
            capacity.tried(depth.above * token_scale, now)
        if previous.was_evicted:
            target.cache.returned(previous, depth)


def learn_from_usage(
    long: LongPrompt, target: TargetState, end: Finished, token_scale: float
) -> None:
    usage = end.usage
    if long.depth and usage and usage.prompt_tokens and usage.cached_tokens is not None:
        cached = long.tokens * usage.cached_tokens / usage.prompt_tokens
        _learn(long, long.depth, cached, target, token_scale, end.at)


def learn_from_feed(
    long: LongPrompt,
    target: TargetState,
    found: tuple[float, float],
    token_scale: float,
    now: float,
) -> None:
    """`found` is what a trusted feed shows of it there: on the device, and on any tier."""
    capacity, (on_device, anywhere) = target.cache.capacity, found
    if found == long.feed_said or (long.is_lost and anywhere < long.shared_tokens):
        return
    capacity.feed_shows_tiers |= anywhere > on_device
    # It may be lost while it waits, and that is the only sign that the capacity is set too high.
    long.feed_said, long.is_lost = found, anywhere < long.shared_tokens
    if not (depth := _search(long, target, now)):
        return
    # Beyond the device, a feed that shows no other tier knows nothing.
    if capacity.feed_shows_tiers or (depth.above + depth.size) * token_scale < capacity.nominal:
        _learn(long, depth, anywhere, target, token_scale, now)


def _search(long: LongPrompt, target: TargetState, now: float) -> Depth | None:
    cache, previous = target.cache, long.previous
    if not previous or previous.is_dead:
        return None
    if not (previous.was_evicted or long.is_lost):
        if now < cache.searched_at + _SEARCH_EVERY_SECS and now != cache.searched_at:
            return None
        cache.searched_at = now
    return cache.depth_of(previous, long)


def _learn(
    long: LongPrompt, depth: Depth, cached: float, target: TargetState, scale: float, now: float
) -> None:
    if (expected := long.shared_tokens - depth.start) < LONG_PROMPT_TOKENS / 2:
        return
    kept = min(max(cached - depth.start, 0.0), depth.size)
    if kept >= _MOSTLY * expected:
        target.cache.capacity.hit((depth.above + kept) * scale, now)
    if kept < _WHOLLY * expected:
        target.cache.capacity.missed((depth.above + kept) * scale, now)
