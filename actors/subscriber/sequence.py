"""Puts one rank's live and replayed batches in order. No I/O."""

from cachetools import FIFOCache
from xxhash import xxh3_64_intdigest

from actors.subscriber.normaliser import Normaliser
from messages.cache import CacheEvent

_DIGESTS_KEPT = 32


class Sequencer:
    def __init__(self, normaliser: Normaliser) -> None:
        self.normaliser = normaliser
        self.expected = 0
        self.gaps = 0  # whether or not a replay filled them
        self._last_live = -1
        self._digests = FIFOCache[int, int](_DIGESTS_KEPT)  # tell a repeat from a new process's

    def restart(self) -> list[CacheEvent]:
        self.expected = 0
        self._last_live = -1
        self._digests.clear()
        return [self.normaliser.restart()]

    def notice_live(self, seq: int, payload: bytes) -> list[CacheEvent]:
        """Call before `apply`. Afterwards, `seq > expected` means that batches are missing."""
        if seq in self._digests:
            restarted = self._digests[seq] != xxh3_64_intdigest(payload)
        else:
            restarted = seq <= self._last_live  # else new, or overtaken by a replay
        changes = self.restart() if restarted or seq == 0 < self._last_live else []
        self._last_live = max(seq, self._last_live)
        if seq > self.expected > 0:
            self.gaps += 1
        return changes

    def apply(self, seq: int, payload: bytes) -> list[CacheEvent]:
        if seq < self.expected:
            return []
        changes: list[CacheEvent] = []
        if seq > self.expected:  # what was missed may have removed anything
            changes.append(self.normaliser.clear(incomplete=True))
        self.expected = seq + 1
        self._digests[seq] = xxh3_64_intdigest(payload)
        return changes + self.normaliser.apply(payload)
