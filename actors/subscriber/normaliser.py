"""Turns one rank's engine events into block-key events. No I/O."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from actors.subscriber.checkpoints import SparseGroups
from actors.subscriber.engine_events import (
    MALFORMED,
    block_ids,
    block_keys,
    parent_id,
    read_batch,
    read_event,
)
from actors.subscriber.mirror import TierMirror
from messages.cache import (
    MAX_KEYS_PER_EVENT,
    TIERS,
    CacheEvent,
    Cleared,
    FeedCheckpoints,
    Removed,
    Stored,
    Tier,
)
from messages.feed import MAX_KIND_LENGTH, EngineEvent, EngineStored

MAX_BLOCKS = 2_000_000  # of one rank on one tier

# Not "cpu": vLLM's Mooncake store, which says so, never announces a removal.
_TIER_OF_MEDIUM: dict[str | None, Tier] = {
    None: "device",
    "GPU": "device",
    "CPU": "host",
    "CPU_PINNED": "host",
    "STORAGE": "disk",
    "DISK": "disk",
    "EXTERNAL": "disk",
}
_PREFIX_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention")
_DEPARTED_KEPT = 2048


class Normaliser:
    """Emits a key when its first copy reaches a tier and when its last copy leaves."""

    def __init__(
        self,
        rank: int,
        *,
        seed: int = 0,
        block_size: int | None = None,
        max_blocks: int = MAX_BLOCKS,
    ) -> None:
        self.rank = rank
        self.block_size: int | None = None  # once the events have shown it
        self.incomplete = False  # the engine may hold blocks that are not mirrored
        self.malformed = 0
        self.unusable_cache: str | None = None  # its kind, while no store has held prefixes
        self.sent_at = 0.0  # of the latest batch
        self.litter: list[dict[int, int]] = []  # cleared tables, to be dropped one at a time
        self._seed = seed
        self._max_blocks = max_blocks
        self._expected_size = block_size or 0
        self._tiers: dict[Tier, TierMirror] = {}
        # An offloaded copy, which names only a hash, may be announced after the original left.
        self._departed: dict[int, int] = {}
        self._departed_earlier: dict[int, int] = {}
        self._largest_page = 0
        # Of full attention. Further such groups repeat the first, and are evicted after it.
        self._group: int | None = None
        self._sparse = SparseGroups()
        self._batch_stores: list[tuple[int | None, list[int]]] = []  # parents, and their blocks
        self._holds_prefixes = False

    @property
    def checkpoints(self) -> FeedCheckpoints | None:
        """A server that relays only full attention's events still leaves their group's number."""
        if self._sparse.checkpoints or self._group is None:
            return self._sparse.checkpoints
        return "presumed" if self._group else "unneeded"

    def apply(self, payload: bytes) -> list[CacheEvent]:
        """Apply a batch. Whatever cannot be read is counted and skipped."""
        try:
            self.sent_at, events = read_batch(payload)
        except MALFORMED:
            self.malformed += 1
            return []
        return self.apply_events(events)

    def apply_events(self, events: list[Any]) -> list[CacheEvent]:
        changes: list[CacheEvent] = []
        for event in events:
            try:
                self._apply(event, changes)
            except MALFORMED:
                self.malformed += 1
        if self._sparse.checkpoints:
            self._settle_checkpoints(changes)
        self._batch_stores.clear()
        return changes

    def clear(self, *, incomplete: bool = False) -> Cleared:
        self.litter += [part for tier in self._tiers.values() for part in tier.large_parts()]
        self._tiers = {}
        self._sparse.clear()
        self._departed, self._departed_earlier = {}, {}
        self.incomplete = incomplete
        return Cleared(self.rank)

    def restart(self) -> Cleared:
        """Also forget the cache's shape, which a new process need not share."""
        self._largest_page = 0
        self._group = None
        self._sparse = SparseGroups()
        self._holds_prefixes, self.unusable_cache = False, None
        return self.clear()

    def snapshot(self) -> Iterator[Stored]:
        """What is held now, however late the iterator is read."""
        held = {tier: mirror.snapshot() for tier, mirror in self._tiers.items()}
        ends = {tier: mirror.snapshot() for tier, mirror in self._sparse.mirrors.items()}
        return chain(
            (Stored(self.rank, tier, keys) for tier, runs in held.items() for keys in runs),
            (Stored(self.rank, tier, [], keys) for tier, runs in ends.items() for keys in runs),
        )

    def _apply(self, unread: Any, changes: list[CacheEvent]) -> None:
        event = read_event(unread)
        if event is None:
            changes.append(self.clear())
            return
        tier = _TIER_OF_MEDIUM.get(event.medium)
        if tier is None or event.ownership is not None or event.locality == "REMOTE":
            return
        if isinstance(event, EngineStored):
            self._store(event, tier, changes)
        elif event.group_idx is not None and event.group_idx in self._sparse:
            self._sparse.remove(event.group_idx, tier, block_ids(event.block_hashes))
        elif tier in self._tiers and self._follows(event):
            left = self._tiers[tier].remove(block_ids(event.block_hashes), self._departed)
            self._emit(Removed, tier, left, changes)
            if len(self._departed) > _DEPARTED_KEPT:
                self._departed_earlier, self._departed = self._departed, {}

    def _store(self, event: EngineStored, tier: Tier, changes: list[CacheEvent]) -> None:
        hashes = block_ids(event.block_hashes)
        if event.kv_cache_spec_kind not in _PREFIX_KINDS or event.group_idx in self._sparse:
            self._sparse.store(event, tier, hashes)
            if not self._holds_prefixes and not self.unusable_cache:
                self.unusable_cache = str(event.kv_cache_spec_kind)[:MAX_KIND_LENGTH]
            return
        self._holds_prefixes, self.unusable_cache = True, None
        if not hashes or not self._follows(event):
            return
        keys = self._keys_from_tokens(event, tier) if event.token_ids else None
        # An offloaded copy may come without its salt, so the key of the original has the say.
        if keys is None or (tier != "device" and self._known_otherwise(hashes, keys)):
            known = [(each, key) for each in hashes if (key := self._key_of(each)) is not None]
            hashes, keys = [each for each, _ in known], [key for _, key in known]
        elif tier == "device":
            self._batch_stores.append((parent_id(event), hashes))
        if tier not in self._tiers:
            self._tiers[tier] = TierMirror()
        mirror = self._tiers[tier]
        self._emit(Stored, tier, mirror.store(hashes, keys), changes)
        if (excess := len(mirror) - self._max_blocks) > 0:
            self.incomplete = True
            self._emit(Removed, tier, mirror.shed(excess + self._max_blocks // 512), changes)

    def _settle_checkpoints(self, changes: list[CacheEvent]) -> None:
        """At the end of a batch, since a sparse group's events may come before full attention's."""
        settled = self._sparse.settle(self._batch_stores, self._largest_page, self._key_of)
        for tier, lost, gained in settled:
            for kind, keys in (Removed, lost), (Stored, gained):
                for start in range(0, len(keys), MAX_KEYS_PER_EVENT):
                    changes.append(kind(self.rank, tier, [], keys[start:][:MAX_KEYS_PER_EVENT]))
        if len(self._sparse) > self._max_blocks:
            changes.append(self.clear(incomplete=True))

    def _keys_from_tokens(self, event: EngineStored, tier: Tier) -> list[int] | None:
        """None where the tokens cannot place the blocks, which may still be known by hash."""
        size, tokens = event.block_size or 0, len(event.token_ids or ())
        covered = size * len(event.block_hashes)
        if not size or tokens < covered or tokens % size:
            raise ValueError("token_ids does not match block_hashes")
        if tokens > covered or size < self._largest_page:  # skipped blocks, or a partial page
            return None
        if tier != "device" and 0 < self._largest_page < size:  # offloaded in larger units
            return None
        parent_hash = parent_id(event)
        parent = None if parent_hash is None else self._key_of(parent_hash)
        placed = parent_hash is None or parent is not None
        keys = block_keys(event, parent, self._seed) if placed else None
        if self._group is None:
            self._group = event.group_idx
        if tier == "device":
            self._largest_page = size
            # A lone page may be partial. One with a successor is whole.
            if size >= self._expected_size or len(event.block_hashes) > 1 or parent is not None:
                self.block_size = self._expected_size = size
        return keys

    def _known_otherwise(self, hashes: list[int], keys: list[int]) -> bool:
        pairs = zip(hashes, keys, strict=True)
        return any(self._key_of(each) not in (None, key) for each, key in pairs)

    def _follows(self, event: EngineEvent) -> bool:
        return event.group_idx is None or self._group in (None, event.group_idx)

    def _key_of(self, block_hash: int) -> int | None:
        for tier in TIERS:
            if tier in self._tiers and (key := self._tiers[tier].key_of(block_hash)) is not None:
                return key
        return self._departed.get(block_hash, self._departed_earlier.get(block_hash))

    def _emit(
        self, kind: type[Stored | Removed], tier: Tier, keys: list[int], changes: list[CacheEvent]
    ) -> None:
        """Engines often send an event a block: join those, and split long runs."""
        last = changes[-1] if changes else None
        start = 0
        if isinstance(last, kind) and last.tier == tier:
            start = MAX_KEYS_PER_EVENT - len(last.keys)
            last.keys.extend(keys[:start])
        for offset in range(start, len(keys), MAX_KEYS_PER_EVENT):
            changes.append(kind(self.rank, tier, keys[offset : offset + MAX_KEYS_PER_EVENT]))
