"""One model's exact and approximate indexes, kept in step with its targets and within a budget."""

from collections.abc import Iterator
from itertools import chain, count
from math import inf
from typing import assert_never

from actors.indexer.approximate import ApproximateIndex
from actors.indexer.bits import Holder, bits_in
from actors.indexer.exact import ExactIndex
from actors.indexer.table import SLICE_KEYS
from messages.cache import CacheEvent, Cleared, HeldBlocks, IndexStatus, Removed, Stored
from messages.fleet import Target
from messages.routing import MODELS_SHARE, Overlaps, Prompt, Routed

_PURGED_BLOCKS_PER_SEC = 500_000  # a purge reads every block: flapping workers must not hog the CPU
_SHED_TO = 0.95  # of the budget, so that shedding comes in bouts
_CROWDED = 0.9  # of the budget; from here on, queries mark the exact blocks that they use


class Index:
    """Every call is brief. Long work is left for `tidy`, which does one slice at a time."""

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.targets: tuple[Target, ...] = ()
        self.shed_blocks = 0
        self._applied_blocks = 0
        self._has_p2p = False
        self._layout: tuple[list[int], list[int], list[int]] = ([], [], [])
        self._positions: dict[Holder, int] = {}
        self._exact = ExactIndex()
        self._approximate = ApproximateIndex()
        self._both = self._approximate, self._exact  # in the order of shedding
        self._next_purge_at = -inf
        self._chores: dict[str, Iterator[None]] = {}

    @property
    def estimated_bytes(self) -> int:
        # The selector sheds whatever its models take beyond their share.
        models = min(self._approximate.model_bytes, int(self.budget_bytes * MODELS_SHARE))
        return self._exact.estimated_bytes + self._approximate.estimated_bytes + models

    def follow(self, targets: tuple[Target, ...]) -> None:
        """Answer for these targets from now on, and forget any others."""
        if targets is self.targets:
            return
        self.targets = targets
        self._has_p2p = any(target.worker.spec.kv_p2p for target in targets)
        self._exact.heed_checkpoints_of(
            {
                (target.worker.id, target.worker.incarnation, target.rank)
                for target in targets
                if target.worker.facts.checkpoints == "announced"
            }
        )
        layout = (
            [target.worker.id for target in targets],
            [target.worker.incarnation for target in targets],
            [target.rank for target in targets],
        )
        if layout == self._layout:  # as after most changes to a worker
            return
        self._layout = layout
        self._positions = dict(zip(zip(*layout, strict=True), count()))
        self._exact.arrange(self._positions)
        self._approximate.arrange(self._positions)

    def match(self, prompt: Prompt) -> Overlaps:
        guessed, guessed_blocks = self._approximate.match(
            prompt.rough, prompt.tokens_per_rough_block
        )
        if not prompt.chains:
            return Overlaps(self.targets, guessed, guessed_blocks)
        room = self.budget_bytes - self._approximate.model_bytes
        if self._exact.estimated_bytes > room * _CROWDED:
            # A popular prefix is among the oldest entries, and no event would bring it back.
            self._exact.refresh(prompt.chains)
        tiers, (on_device, on_host, on_disk) = self._exact.match(prompt)
        alone = self._exact.match_host_alone(prompt.chains) if self._has_p2p else None
        blocks = on_device, on_host if on_disk is None else on_disk
        return Overlaps(self.targets, guessed, guessed_blocks, *(*tiers, alone, *blocks))

    def record(self, routed: Routed) -> None:
        self.shed_blocks += routed.shed_blocks
        if routed.afresh:
            for holder in list(self._approximate.bits.of):
                self._approximate.clear(holder)
        for change in routed.changes:
            if (holder := (change.worker_id, change.incarnation, change.rank)) in self._positions:
                self._approximate.apply(holder, change)

    def apply(self, worker_id: int, incarnation: int, event: CacheEvent) -> None:
        match event:
            case Stored() | Removed():
                holder = (worker_id, incarnation, event.rank)
                if holder in self._positions:
                    self._exact.apply(holder, event)
                    self._applied_blocks += len(event.keys)
            case Cleared(rank=None):
                rank = 0
                while (worker_id, incarnation, rank) in self._positions:
                    self._clear((worker_id, incarnation, rank))
                    rank += 1
            case Cleared():
                self._clear((worker_id, incarnation, event.rank or 0))
            case _:
                assert_never(event)

    def tidy_at(self) -> float:
        """When `tidy` next has something to do."""
        if self._chores or self.estimated_bytes > self.budget_bytes:
            return -inf
        return self._next_purge_at if self._exact.retired or self._approximate.retired else inf

    def tidy(self, now: float) -> None:
        """Do a slice of each chore that is due: purging and shedding."""
        chores = self._chores
        over_budget = self.estimated_bytes > self.budget_bytes
        retired = [each for each in self._both if each.retired]
        if retired and (over_budget or now >= self._next_purge_at):
            self._next_purge_at = (
                now + sum(each.blocks for each in retired) // _PURGED_BLOCKS_PER_SEC
            )
            chores.setdefault("purge", chain(*(each.purge() for each in retired)))
        if over_budget:
            chores.setdefault("shed", self._shed())
        for name, chore in list(chores.items()):
            try:
                next(chore)
            except StopIteration:
                del chores[name]

    def status(self, model: str) -> IndexStatus:
        return IndexStatus(
            model=model,
            exact_blocks=self._exact.blocks,
            approximate_blocks=self._approximate.blocks,
            estimated_bytes=self.estimated_bytes,
            budget_bytes=self.budget_bytes,
            shed_blocks=self.shed_blocks,
            applied_blocks=self._applied_blocks,
        )

    def dump(self, into: list[HeldBlocks], max_blocks: int) -> Iterator[None]:
        """List up to `max_blocks` holdings, pausing after each slice of work."""
        sources = [
            (kind, table, each.bits)
            for each in reversed(self._both)
            for kind, table in each.tables.items()
        ]
        work = 0
        for kind, table, bits in sources:
            listed: dict[Holder, list[int]] = {}
            for key, mask in table.entries():
                for holder in filter(None, map(bits.owners.get, bits_in(mask))):
                    if max_blocks <= 0:
                        return
                    if holder not in listed:
                        listed[holder] = []
                        into.append(HeldBlocks(holder[0], holder[2], kind, listed[holder]))
                    listed[holder].append(key)
                    max_blocks -= 1
                work += 2 * mask.bit_count() + 1
                if work >= SLICE_KEYS:
                    work = 0
                    yield

    def _clear(self, holder: Holder) -> None:
        self._exact.clear(holder)
        # A feed clears whenever it breaks, which is when the guesses are needed.
        position = self._positions.get(holder)
        if position is not None and self.targets[position].worker.subscriber is None:
            self._approximate.clear(holder)

    def _shed(self) -> Iterator[None]:
        work = 0
        while self.estimated_bytes > self.budget_bytes * _SHED_TO:
            step = self._approximate.shed(SLICE_KEYS) or self._exact.shed(SLICE_KEYS // 8)
            if not step:
                return
            self.shed_blocks += step
            work += step + 1
            # More than the two slices that queries and events can add in the meantime.
            if work >= 3 * SLICE_KEYS:
                work = 0
                yield
