"""What one target's KV cache probably holds, in its order of eviction.

It follows the bookings as an engine would: what is running stays, and of the rest the least
recently used goes first. What it stores and evicts also makes up the approximate index.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, takewhile

from msgspec import Struct

from actors.blockkeys import KEY_BYTES, shared_length, unpack_keys
from actors.selector.pressure.capacity import Capacity
from actors.selector.pressure.long_prompts import Depth, LongPrompt
from actors.selector.pressure.returns import Context

_RUN_BYTES = 400  # a run, apart from its keys
_RUNS_PER_EVICTION = 256  # a limit that has shrunk is met over several calls
_NEARBY = 64  # serial numbers
_RUNS_SEARCHED = 4096
_RETURNS_KEPT = 64


class CachedRun(Struct, gc=False):
    """The blocks of one prompt that no later prompt has used."""

    packed: bytes  # their keys
    block_tokens: float
    # The prompt's last few tokens, and the answer. They have no key, so they stay until evicted.
    tail_tokens: float
    used_at: float
    prompt: bytes | None  # all of its keys, while its request is running
    tenant: int = 0
    serial: int = 0
    context: Context | None = None  # if a further turn may come back for it
    ended_after: int = 0  # the serial number of the run that ended just before it

    @property
    def tokens(self) -> float:
        return len(self.packed) // KEY_BYTES * self.block_tokens + self.tail_tokens

    @property
    def only_takes_room(self) -> bool:
        return not self.packed and self.prompt is None and self.context is None


class CacheModel:
    """Blocks are kept by the run, so that reuse costs nothing for each key.

    Keys are chained, so a prompt can only share the heads of runs. It takes them over, which leaves
    every block older than its parent: trimming the oldest run from its end never makes a hole.
    A running prompt is simply used again whenever eviction reaches it, and when it ends.
    The garbage collector sees none of the runs, which an `OrderedDict` would show it.
    """

    def __init__(self) -> None:
        self._runs: dict[int, CachedRun] = {}  # by serial number, so next to be evicted first
        self._starts: dict[int, CachedRun] = {}  # by first key
        self._running: dict[int, CachedRun] = {}  # by attempt
        self._first_serial = self.last_serial = self._last_ended = self._last_lost = 0
        self._tokens = 0.0
        self.evicted_tokens = 0.0  # in all
        # Evicted contexts that were used again: their `evicted_at`, and their tokens.
        self._returned = deque[tuple[float, float]](maxlen=_RETURNS_KEPT)
        self.running_tokens = 0.0
        self.estimated_bytes = 0
        self.capacity = Capacity()
        self.searched_at = -math.inf  # for a context's depth
        self.adopting_until = -math.inf  # so long, `discount_keyless` holds for new runs too

    @property
    def oldest_use(self) -> float:
        return self._oldest().used_at if self._runs else math.inf

    def start(self, attempt: int, run: CachedRun) -> None:
        """`run` has a `prompt`, and no keys of its own yet."""
        self._running[attempt] = run
        self._tokens += run.tail_tokens
        self.running_tokens += run.tail_tokens
        self.estimated_bytes += _RUN_BYTES
        self._use(run, run.used_at)

    def end(self, attempt: int, answer_tokens: int, context: Context | None, now: float) -> None:
        if run := self._running.pop(attempt, None):
            self._use(run, now)
            self.running_tokens = self.running_tokens - run.tokens if self._running else 0.0
            run.prompt, run.context = None, context
            run.tail_tokens += answer_tokens
            self._tokens += answer_tokens
            run.ended_after, self._last_ended = self._last_ended, run.serial
            if not run.packed:
                self._lump(run)

    def abandon(self, attempt: int, unwritten: float, now: float) -> list[tuple[bytes, int]]:
        """End a request whose last tokens the engine never computed. Gives what `evict` does."""
        if not (run := self._running.get(attempt)) or run.prompt is None:
            return []
        lost_blocks = math.ceil(max(0.0, unwritten - run.tail_tokens) / (run.block_tokens or 1))
        head = run.prompt[: max(len(run.prompt) - (lost_blocks - 1) * KEY_BYTES, KEY_BYTES)]
        others = (each.prompt for each in self._running.values() if each is not run)
        if head and any(prompt and prompt.startswith(head) for prompt in others):
            return []  # another request computes them
        self.end(attempt, 0, None, now)
        packed = run.packed
        self._trim(run, unwritten)
        return [(packed, len(run.packed) // KEY_BYTES)] if len(run.packed) < len(packed) else []

    def shrink(self, attempt: int, share: float) -> None:
        """A running prompt takes only that share of the room that was thought."""
        if run := self._running.get(attempt):
            self._tokens -= (excess := run.tokens * (1 - share))
            self.running_tokens -= excess
            run.block_tokens, run.tail_tokens = run.block_tokens * share, run.tail_tokens * share

    def runs(self) -> Iterator[CachedRun]:
        """From the next to be evicted."""
        return iter(self._runs.values())

    def used_after(self, serial: int) -> Iterator[CachedRun]:
        """From the newest, and only those that the engine has not lost."""
        serial = max(serial, self._last_lost)
        return takewhile(lambda run: run.serial > serial, reversed(self._runs.values()))

    def leading_blocks(self, keys: Sequence[int]) -> int:
        return sum(blocks for _, blocks in self._along(keys))

    def running_among(self, keys: Sequence[int]) -> float:
        """How many tokens of that prompt are among the `running_tokens`."""
        return sum(blocks * run.block_tokens for run, blocks in self._along(keys) if run.prompt)

    def depth_of(self, context: Context, long: LongPrompt) -> Depth | None:
        """Of the context that a prompt extends, even if it has been evicted here."""
        if context.was_evicted:
            start = self.leading_blocks(long.rough) * long.block_tokens
            return Depth(self._tokens + self.evicted_since(context), start, context.tokens - start)
        above = self.running_tokens
        for run in islice(reversed(self._runs.values()), _RUNS_SEARCHED):
            if run.context is context:
                return Depth(above, max(0.0, context.tokens - run.tokens), run.tokens)
            above += run.tokens if run.prompt is None else 0.0
        return None

    def evicted_since(self, context: Context) -> float:
        """The tokens that were evicted after it, and have not come back."""
        back = sum(tokens for at, tokens in self._returned if at > context.evicted_at)
        return max(0.0, self.evicted_tokens - context.evicted_at - back)

    def returned(self, context: Context, depth: Depth) -> None:
        """An evicted context is being used here again, so it lies above no other twice."""
        self._returned.append((context.evicted_at, max(0.0, depth.size)))

    def forget_contexts(self) -> None:
        """The engine has lost its cache, so evicting what is here would harm nobody."""
        self._last_lost = self.last_serial
        for run in self._runs.values():
            run.context = None

    def discount_keyless(self) -> None:
        """Requests that are known only by their size are among the runs of another selector."""
        for run in self._running.values():
            if not run.prompt:
                self._tokens -= run.tail_tokens
                self.running_tokens -= run.tail_tokens
                run.tail_tokens = 0.0

    def evict(
        self, most_tokens: float, most_bytes: float, idle_since: float, now: float
    ) -> list[tuple[bytes, int]]:
        """Meet these limits, as far as running requests allow. Gives `CacheChange.evicted`."""
        evicted: list[tuple[bytes, int]] = []
        for _ in range(_RUNS_PER_EVICTION):
            if len(self._runs) == len(self._running):
                break
            run = self._oldest()
            must_go = run.used_at <= idle_since or self.estimated_bytes > most_bytes
            if (excess := math.inf if must_go else self._tokens - most_tokens) < 1e-3:
                break
            if run.prompt is not None:
                self._use(run, now)
                continue
            packed, before = run.packed, self._tokens
            self._trim(run, excess)
            self.evicted_tokens += before - self._tokens
            if run.context:
                run.context.was_evicted, run.context.evicted_at = True, self.evicted_tokens
            if len(run.packed) < len(packed):
                evicted.append((packed, len(run.packed) // KEY_BYTES))
        return evicted

    def evicted_by(
        self, tokens: float, capacity: float, own: Context | None
    ) -> tuple[dict[Context, float], float]:
        """Whose tokens would go to make room, and how many only running requests could give."""
        lacking = self._tokens + tokens - capacity
        victims: dict[Context, float] = {}
        for run in self._runs.values():
            if lacking <= 0:
                break
            if run.prompt is not None or (own and run.context is own):
                continue
            # Whatever is lacking beyond `tokens` is owed to requests that were sent already.
            owed, size = max(0.0, lacking - tokens), run.tokens
            if run.context and size > owed:
                victims[run.context] = min(size, lacking) - owed
            lacking -= size
        return victims, min(max(lacking, 0.0), tokens)

    def weighed(self, weight: Callable[[Context], float]) -> Iterator[tuple[int, float]]:
        """The running tokens, and those of contexts by their weights, each with their tenant."""
        for run in self._runs.values():
            if run.context:
                yield run.tenant, run.tokens * weight(run.context)
            elif run.prompt is not None:
                yield run.tenant, run.tokens

    def _along(self, keys: Sequence[int]) -> Iterator[tuple[CachedRun, int]]:
        """The runs that hold the leading keys, each with how many."""
        known = 0
        while known < len(keys) and (run := self._starts.get(keys[known])):
            yield run, (blocks := shared_length(unpack_keys(run.packed), keys, known))
            known += blocks

    def _oldest(self) -> CachedRun:
        # A dict finds its first entry by walking over all the deleted ones, so look nearby first.
        for serial in range(self._first_serial, self._first_serial + _NEARBY):
            if serial in self._runs:
                break
        else:
            serial = next(iter(self._runs))
        self._first_serial = serial
        return self._runs[serial]

    def _use(self, own: CachedRun, now: float) -> None:
        """Make a running prompt the newest run, with all of its blocks."""
        self._runs.pop(own.serial, None)
        own.serial = self.last_serial = self.last_serial + 1
        self._runs[own.serial], own.used_at = own, now
        if not own.prompt or len(own.packed) == len(own.prompt):
            return
        if own.packed:
            self._starts.pop(unpack_keys(own.packed)[0], None)
        keys, known = unpack_keys(own.prompt), 0
        while known < len(keys) and (run := self._starts.pop(keys[known], None)):
            theirs = unpack_keys(run.packed)
            shared = shared_length(theirs, keys, known)
            known += shared
            self._resize(run, run.packed[shared * KEY_BYTES :])
            if run.packed:
                self._starts[theirs[shared]] = run
            elif not run.tail_tokens and run.prompt is None:
                self._drop(run)
            else:
                self._lump(run)
        self._starts[keys[0]] = own
        self._resize(own, own.prompt)

    def _lump(self, run: CachedRun) -> None:
        """Let it absorb the run before it, or tiny requests would leave very many to walk over."""
        earlier = self._runs.get(run.ended_after)
        if earlier and earlier.only_takes_room and run.only_takes_room:
            run.tail_tokens += earlier.tail_tokens
            run.ended_after, earlier.tail_tokens = earlier.ended_after, 0.0
            self._drop(earlier)

    def _trim(self, run: CachedRun, tokens: float) -> None:
        """Take so many tokens off the run's end."""
        from_tail = min(tokens, run.tail_tokens)
        run.tail_tokens -= from_tail
        self._tokens -= from_tail
        if tokens > from_tail + max(0, len(run.packed) // KEY_BYTES - 1) * run.block_tokens:
            self._drop(run)
        elif tokens > from_tail:
            blocks = math.ceil((tokens - from_tail) / run.block_tokens)
            blocks = min(blocks, len(run.packed) // KEY_BYTES - 1)  # whatever the rounding
            self._resize(run, run.packed[: -blocks * KEY_BYTES])

    def _drop(self, run: CachedRun) -> None:
        del self._runs[run.serial]
        if run.packed:
            self._starts.pop(unpack_keys(run.packed)[0], None)
            self._resize(run, b"")
        self._tokens -= run.tail_tokens
        self.estimated_bytes -= _RUN_BYTES

    def _resize(self, run: CachedRun, packed: bytes) -> None:
        growth = len(packed) - len(run.packed)
        run.packed = packed
        self._tokens += (tokens := growth // KEY_BYTES * run.block_tokens)
        if run.prompt is not None:
            self.running_tokens += tokens
        self.estimated_bytes += growth
