"""The prefixes that are on their way to each target."""

from collections import deque

from actors.blockkeys import landmarks, shared_length
from actors.selector.loads.targets import TargetState
from messages.routing import PresumedState

_HOLDERS_PER_KEY = 32
_LINGER_SECS = 2.0  # after the first token, for the engine's events to arrive
_MOST_LINGERING = 8192

_Sent = tuple[TargetState, list[int], PresumedState | None]  # the list is of its rough keys


class PrefixesInFlight:
    """The uncached blocks of requests just sent, which no index may know of yet."""

    def __init__(self) -> None:
        # By key, and then by attempt.
        self._holders: dict[int, dict[int, _Sent]] = {}
        self._keys: dict[int, int] = {}  # by attempt
        self._lingering: deque[tuple[float, int]] = deque()

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, attempt: int, sent: _Sent, cached_blocks: float) -> None:
        """File it under its first uncached key that has room: whoever shares more, shares that."""
        if attempt in self._keys:  # another replica's, heard of again
            return
        rough = sent[1]
        for depth in landmarks(len(rough)):
            if depth < cached_blocks + 0.5:
                continue
            holders = self._holders.setdefault(rough[depth - 1], {})
            if len(holders) < _HOLDERS_PER_KEY:
                holders[attempt], self._keys[attempt] = sent, rough[depth - 1]
                return

    def prefilled(self, attempt: int, now: float) -> None:
        if attempt in self._keys:
            self._lingering.append((now + _LINGER_SECS, attempt))

    def drop(self, attempt: int) -> None:
        if (key := self._keys.pop(attempt, None)) is not None:
            del self._holders[key][attempt]
            if not self._holders[key]:
                del self._holders[key]

    def expire(self, now: float) -> None:
        lingering = self._lingering
        while lingering and (lingering[0][0] <= now or len(lingering) > _MOST_LINGERING):
            self.drop(lingering.popleft()[1])

    def match(self, rough: list[int]) -> tuple[dict[TargetState, int], dict[TargetState, int]]:
        """Leading blocks of `rough` in flight to each target, and how many it could resume after.

        The second names only the targets that need a checkpoint.
        """
        shared: dict[TargetState, int] = {}
        resumable: dict[TargetState, int] = {}
        holders, blocks = self._holders, len(rough)
        for depth in landmarks(blocks):
            if rough[depth - 1] in holders:
                for target, theirs, presumed in holders[rough[depth - 1]].values():
                    # Only one that goes beyond the target's best so far needs measuring.
                    best = shared.get(target, 0)
                    if best < min(blocks, len(theirs)) and rough[best] == theirs[best]:
                        shared[target] = shared_length(theirs, rough)
                    if presumed and not presumed.resumes_anywhere:
                        ends = (n for n in presumed.depths if rough[n - 1 : n] == theirs[n - 1 : n])
                        resumable[target] = max([resumable.get(target, 0), *ends])
        return shared, resumable
