"""A coarse copy of one target's KV cache, in its order of eviction.

The index knows which blocks a target holds, but not which go next. This follows the bookings as an
engine would: what is running stays, and of the rest the least recently used goes first.
"""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterator
from operator import itemgetter

from actors.selector.pressure.returns import Context

LONG_PROMPT_TOKENS = 4096

_SHORTEST_SEGMENT = 8  # blocks
_NOBODYS = Context(0.0)
_NOBODYS.is_dead = True

Cut = tuple[int, float]  # the key of a segment's last block, and the segment's tokens


def _spans() -> Iterator[tuple[int, int]]:
    """Where prompts are cut, in blocks. The rest, after the last cut, is at most a sixth."""
    start = 0
    for end in (round(1.2**power) for power in range(64)):
        if end - start >= _SHORTEST_SEGMENT:
            yield start, end
            start = end


_SPANS = list(_spans())


def cuts_of(rough: list[int], block_tokens: float) -> list[Cut]:
    """Prompts that share a prefix share its cuts. Short prompts have none."""
    if len(rough) * block_tokens < LONG_PROMPT_TOKENS:
        return []
    spans = _SPANS[: bisect_right(_SPANS, len(rough), key=itemgetter(1))]
    return [(rough[end - 1], (end - start) * block_tokens) for start, end in spans]


class _Segment:
    __slots__ = ("context", "tokens", "users")

    def __init__(self, tokens: float) -> None:
        self.tokens = tokens
        self.users = 0
        self.context = _NOBODYS  # that used it last


class Occupancy:
    def __init__(self) -> None:
        self.running_tokens = 0.0
        self._idle_tokens = 0.0
        self._running: dict[int, _Segment] = {}
        self._idle = OrderedDict[int, _Segment]()  # next to be evicted first; a rest's key is ~key
        self._lumps = 0

    def start(self, cuts: list[Cut], rest: float, capacity: float) -> None:
        for key, tokens in cuts:
            self._take(~key)  # an earlier turn's rest is now a part of this prompt
            if (segment := self._running.get(key)) is None:
                self._take(key)
                segment = self._running[key] = _Segment(tokens)
                self.running_tokens += tokens
            segment.users += 1
        self.running_tokens += rest
        self._evict(capacity)

    def end(self, cuts: list[Cut], rest: float, output: float, context: Context | None) -> None:
        """The segments stay cached, the last first in line for eviction."""
        self.running_tokens -= rest
        if cuts:
            self._take(~cuts[-1][0])
            self._rest(~cuts[-1][0], _Segment(rest + output), context)
        else:
            self._lump(rest + output)
        for key, _ in reversed(cuts):
            segment = self._running[key]
            segment.users -= 1
            if not segment.users:
                self.running_tokens -= self._running.pop(key).tokens
                self._rest(key, segment, context)

    def clear(self) -> None:
        self._idle.clear()
        self._idle_tokens = 0.0

    def held(self, cuts: list[Cut]) -> float:
        """The leading tokens that are here, up to a prompt's last cut."""
        held = 0.0
        for key, tokens in cuts:
            if (segment := self._running.get(key) or self._idle.get(key)) is None:
                break
            held += min(tokens, segment.tokens)
            if segment.tokens < 0.9 * tokens:
                break
        return held

    def evicted_by(
        self, tokens: float, capacity: float, own: Context | None
    ) -> dict[Context | None, float]:
        """Whose tokens would go to make room. None stands for the requests now running."""
        lacking = self.running_tokens + self._idle_tokens + tokens - capacity
        skipped = max(0.0, lacking - tokens)  # the room that is owed to those already sent
        lacking = min(lacking, tokens)
        victims: dict[Context | None, float] = {}
        if lacking <= 0:
            return victims
        for segment in self._idle.values():
            context, size = segment.context, segment.tokens
            if context is own:
                continue
            if skipped:
                passed = min(skipped, size)
                skipped, size = skipped - passed, size - passed
            if size >= lacking:
                break
            victims[context] = victims.get(context, 0.0) + size
            lacking -= size
        else:
            return victims | {None: lacking}
        victims[context] = victims.get(context, 0.0) + lacking
        return victims

    def weighed(self, weight: Callable[[Context], float]) -> float:
        """The running tokens, and the idle ones by their weights."""
        return self.running_tokens + sum(s.tokens * weight(s.context) for s in self._idle.values())

    def _lump(self, tokens: float) -> None:
        """Short prompts only take room, so those that end in a row share a segment."""
        if not self._idle or next(reversed(self._idle)) != 2**64 + self._lumps:
            self._lumps += 1
            self._idle[2**64 + self._lumps] = _Segment(0.0)
        self._idle[2**64 + self._lumps].tokens += tokens
        self._idle_tokens += tokens

    def _rest(self, key: int, segment: _Segment, context: Context | None) -> None:
        segment.context = context or _NOBODYS
        self._idle[key] = segment
        self._idle_tokens += segment.tokens

    def _take(self, key: int) -> None:
        if segment := self._idle.pop(key, None):
            self._idle_tokens -= segment.tokens

    def _evict(self, capacity: float) -> None:
        while self._idle and (excess := self.running_tokens + self._idle_tokens - capacity) > 0:
            key, segment = next(iter(self._idle.items()))
            segment.context.was_evicted = True
            if segment.tokens > excess + 1:
                segment.tokens -= excess
                self._idle_tokens -= excess
                return
            self._take(key)
