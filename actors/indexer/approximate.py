"""What each target probably holds, judging by the prompts that were sent to it."""

from array import array
from collections.abc import Iterator, Sequence
from heapq import heapify, heappop, heappush
from math import ceil, inf

from msgspec import Struct

from actors.indexer.bits import Bits, Holder
from actors.indexer.segments import KEY_BYTES, SegmentTable, shared_length, unpacked
from actors.indexer.table import SLICE_KEYS
from messages.routing import Column

_RUN_BYTES = 400  # a run, apart from its keys
_RUN_WORK = 16  # what handling a run costs, in keys


class _Run(Struct, gc=False):
    """Consecutive blocks of one prompt that no later prompt has used."""

    packed: bytes
    block_tokens: float
    used_at: float


class _Running(Struct, gc=False):
    """The prompt of an open request. All of its blocks are in the run `serial`, or later ones."""

    packed: bytes
    block_tokens: float
    serial: int


class _History:
    """One target's blocks in order of use, kept by the run so that reuse costs nothing per key.

    Keys are chained, so a prompt can only share the heads of runs. It takes them over, which leaves
    every block older than its parent: trimming the oldest run from its end never makes a hole.

    As in an engine, an open request's blocks are not evicted, and age from its end. Its prompt is
    simply used again whenever eviction comes near it, and when it ends.
    """

    def __init__(self) -> None:
        self.runs: dict[int, _Run] = {}  # by serial number, so oldest first
        self.tokens = 0.0
        self.estimated_bytes = 0
        self.capacity: int | None = None  # without one, runs expire
        self.running: dict[int, _Running] = {}  # by attempt, in the order of their serial numbers
        self._newest_idle = 0  # all later runs are those of open requests
        self._starts: dict[int, int] = {}  # a run's first key to its serial number
        self._oldest = self._newest = 0

    def use(self, packed: bytes, block_tokens: float, now: float, attempt: int) -> None:
        """Make these keys the newest run. `attempt` is 0 unless its request is open."""
        keys, known = unpacked(packed), 0
        while known < len(keys) and (serial := self._starts.pop(keys[known], 0)):
            run = self.runs[serial]
            theirs = unpacked(run.packed)
            shared = shared_length(theirs, keys, known)
            self._keep(serial, run.packed[shared * KEY_BYTES :])
            if run.packed:
                self._starts[theirs[shared]] = serial
            known += shared
        self._newest += 1
        self._starts[keys[0]] = self._newest
        self.runs[self._newest] = _Run(packed, block_tokens, now)
        self.tokens += len(keys) * block_tokens
        self.estimated_bytes += _RUN_BYTES + len(packed)
        if attempt:
            self.running.pop(attempt, None)
            self.running[attempt] = _Running(packed, block_tokens, self._newest)
        else:
            self._newest_idle = self._newest

    def has_idle_runs(self) -> bool:
        return bool(self.runs and self.oldest() and self._oldest <= self._newest_idle)

    def endangered(self) -> int:
        """An open attempt that may have blocks in the oldest run, or else 0."""
        for attempt, prompt in self.running.items():
            self.oldest()
            return attempt if prompt.serial <= self._oldest else 0
        return 0

    def oldest(self) -> _Run:
        if run := self.runs.get(self._oldest):
            return run
        # A dict finds its first entry by walking over all the deleted ones, so look nearby first.
        for serial in range(self._oldest, self._oldest + 64):
            if serial in self.runs:
                break
        else:
            serial = next(iter(self.runs))
        self._oldest = serial
        return self.runs[serial]

    def trim(self, limit: int) -> tuple[Sequence[int], int]:
        """Take up to `limit` keys off the end of the oldest run: its keys, and how many stay."""
        run = self.oldest()
        keys = unpacked(run.packed)
        kept = max(0, len(keys) - limit)
        if not kept:
            self._starts.pop(keys[0], None)
        self._keep(self._oldest, run.packed[: kept * KEY_BYTES])
        return keys, kept

    def _keep(self, serial: int, packed: bytes) -> None:
        run = self.runs[serial]
        growth = len(packed) - len(run.packed)
        run.packed = packed
        self.tokens += growth // KEY_BYTES * run.block_tokens
        self.estimated_bytes += growth
        if not packed:
            del self.runs[serial]
            self.estimated_bytes -= _RUN_BYTES


class ApproximateIndex:
    def __init__(self) -> None:
        self.bits = Bits()
        self.table = SegmentTable()
        self.retired: list[int] = []  # bits that wait for `purge`
        self.expiring_since = inf  # no block that can expire was last used before this
        self.running: dict[int, int] = {}  # the bit of each open attempt's target
        self._histories: dict[int, _History] = {}  # by bit
        self._history_bytes = 0

    @property
    def estimated_bytes(self) -> int:
        return self.table.estimated_bytes + self._history_bytes

    def arrange(self, positions: dict[Holder, int]) -> None:
        self.retired += self.bits.arrange(positions)

    def record(
        self,
        holder: Holder,
        keys: list[int],
        block_tokens: float,
        capacity: int | None,
        now: float,
        attempt: int = 0,
    ) -> None:
        bit, packed = self.bits.claim(holder), array("Q", keys).tobytes()
        history = self._histories.get(bit)
        if history is None:
            history = self._histories[bit] = _History()
        history.capacity = capacity
        if attempt:
            self.release(attempt, now)  # another replica's may be heard of twice
            self.running[attempt] = bit
        self._use(bit, packed, block_tokens, now, attempt)
        self.table.add(keys, packed, 1 << bit)
        self._make_room(bit, len(keys), now)

    def release(self, attempt: int, now: float) -> None:
        if bit := self.running.pop(attempt, 0):
            prompt = self._histories[bit].running.pop(attempt)
            self._use(bit, prompt.packed, prompt.block_tokens, now, 0)
            self._make_room(bit, len(prompt.packed) // KEY_BYTES, now)

    def clear(self, holder: Holder) -> None:
        if holder in self.bits.of:
            self.retired.append(self.bits.retire(holder))

    def match(self, keys: list[int], block_tokens: float) -> Column | None:
        spans = self.table.spans(keys)
        return self.bits.leading_tokens(spans, block_tokens) if spans else None

    def expire(self, cutoff: float, now: float) -> Iterator[None]:
        """Drop what was last used by `cutoff`, on the targets whose capacity is unknown."""
        self.expiring_since = inf
        work = 0
        for bit, history in list(self._histories.items()):
            while not history.capacity and history.runs:
                used_at = history.oldest().used_at
                if used_at > cutoff:
                    self.expiring_since = min(self.expiring_since, used_at)
                    break
                work += self._evict(bit, SLICE_KEYS, now) + _RUN_WORK
                if work >= SLICE_KEYS:
                    work = 0
                    yield

    def shed(self) -> Iterator[int]:
        """Drop a run at each step, the oldest of all targets. Yields the work that it took."""
        queue = [(h.oldest().used_at, bit) for bit, h in self._histories.items() if h.runs]
        if not queue:  # keys that were not chained may have left segments that no run covers
            self.table = SegmentTable()
        heapify(queue)
        while queue:
            used_at, bit = heappop(queue)
            history = self._histories.get(bit)
            if history and history.runs and history.oldest().used_at <= used_at:
                yield self._trim(bit, SLICE_KEYS) + _RUN_WORK
            if history and history.runs:
                heappush(queue, (history.oldest().used_at, bit))

    def purge(self) -> Iterator[None]:
        work = 0
        while self.retired:
            bit = self.retired.pop()
            while self._histories[bit].runs:
                work += self._trim(bit, SLICE_KEYS) + _RUN_WORK
                if work >= SLICE_KEYS:
                    work = 0
                    yield
            del self._histories[bit]
            self.bits.release(bit)

    def _use(self, bit: int, packed: bytes, block_tokens: float, now: float, attempt: int) -> None:
        history = self._histories[bit]
        self._history_bytes -= history.estimated_bytes
        history.use(packed, block_tokens, now, attempt)
        self._history_bytes += history.estimated_bytes

    def _make_room(self, bit: int, added: int, now: float) -> None:
        """Open requests may exceed the capacity."""
        history = self._histories[bit]
        if not (capacity := history.capacity):
            self.expiring_since = min(self.expiring_since, history.oldest().used_at)
            return
        allowance = added + SLICE_KEYS  # a capacity that has shrunk is met over several calls
        while allowance > 0 and (excess := history.tokens - capacity) > 1e-3:
            if not history.has_idle_runs():
                return
            blocks = ceil(excess / max(history.oldest().block_tokens, 1e-3))
            allowance -= self._evict(bit, min(blocks, allowance), now)

    def _evict(self, bit: int, limit: int, now: float) -> int:
        """Trim the oldest run, or first move an open request's blocks out of it."""
        history = self._histories[bit]
        if not (attempt := history.endangered()):
            return self._trim(bit, limit)
        prompt = history.running[attempt]
        self._use(bit, prompt.packed, prompt.block_tokens, now, attempt)
        return 0

    def _trim(self, bit: int, limit: int) -> int:
        history = self._histories[bit]
        while attempt := history.endangered():  # the memory budget, and a purge, spare nobody
            del history.running[attempt], self.running[attempt]
        self._history_bytes -= history.estimated_bytes
        keys, kept = history.trim(limit)
        self._history_bytes += history.estimated_bytes
        self.table.remove(keys, kept, 1 << bit)
        return len(keys) - kept
