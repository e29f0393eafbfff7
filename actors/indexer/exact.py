"""What the feeds say that each target holds."""

from collections.abc import Iterable
from functools import partial, reduce
from heapq import merge
from operator import itemgetter
from typing import get_args

import numpy as np

from actors.indexer.bits import Holder
from actors.indexer.holdings import Holdings
from actors.indexer.prefixes import End, held_prefixes, resumable_prefixes
from actors.indexer.table import BlockTable
from messages.cache import TIERS, CheckpointTier, Removed, Stored
from messages.routing import Column, Prompt, reusable_keys

_CHECKPOINT_TIERS: tuple[CheckpointTier, ...] = get_args(CheckpointTier)


class ExactIndex(Holdings[BlockTable]):
    def __init__(self) -> None:
        # Checkpoints are shed last, since a prompt's blocks are worth nothing without one.
        super().__init__({kind: BlockTable() for kind in (*_CHECKPOINT_TIERS, *TIERS)})
        self._tiers = {
            tier: (self.tables[tier], self.tables[kind])
            for tier, kind in zip(TIERS, _CHECKPOINT_TIERS, strict=True)
        }
        self._hybrid: set[Holder] = set()

    def heed_checkpoints_of(self, holders: set[Holder]) -> None:
        self._hybrid = holders
        self.bits.hybrid = sum(1 << self.bits.of[each] for each in holders & self.bits.of.keys())

    def apply(self, holder: Holder, event: Stored | Removed) -> None:
        blocks, checkpoints = self._tiers[event.tier]
        if isinstance(event, Stored):
            mask, change = 1 << self.bits.assign(holder), BlockTable.add
            if holder in self._hybrid:
                self.bits.hybrid |= mask
        elif bit := self.bits.of.get(holder):
            mask, change = 1 << bit, BlockTable.remove
        else:
            return
        if event.keys:
            change(blocks, event.keys, mask)
        if event.checkpoints:
            change(checkpoints, event.checkpoints, mask)

    def match(self, prompt: Prompt) -> tuple[list[Column | None], list[Column | None]]:
        """A column for each tier, which counts the faster tiers too. None where it adds nothing.

        For a hybrid model, also gives the same without regard to checkpoints.
        """
        columns: list[Column | None] = []
        blocks: list[Column | None] = []
        tables: list[BlockTable] = []
        checkpoints: list[BlockTable] = []
        for table, its_checkpoints in self._tiers.values():
            best = held = None
            if table.blocks:
                tables.append(table)
                checkpoints.append(its_checkpoints)
                for size, keys in prompt.chains.items():
                    ends = held_prefixes(table.spans(keys, *tables[:-1]))
                    found = self.bits.tokens(ends, size)
                    if self.bits.hybrid:
                        held = _larger(held, found)
                        between = partial(_between, checkpoints, reusable_keys(prompt, size))
                        usable = resumable_prefixes(ends, self.bits.hybrid, between)
                        found = found if usable[::-1] == ends else self.bits.tokens(usable, size)
                    best = _larger(best, found)
            columns.append(best)
            blocks.append(held)
        return columns, blocks

    def match_host_alone(self, chains: dict[int, list[int]]) -> Column | None:
        spans = self.tables["host"].spans
        found = (self.bits.tokens(held_prefixes(spans(keys)), n) for n, keys in chains.items())
        return reduce(_larger, found, None)

    def refresh(self, chains: dict[int, list[int]]) -> None:
        for table in self.tables.values():
            if table.blocks:
                for keys in chains.values():
                    table.refresh(reversed(keys))


def _between(tables: list[BlockTable], keys: list[int], after: int, up_to: int) -> Iterable[End]:
    found = [table.last_held(keys, after, min(up_to, len(keys))) for table in tables]
    return merge(*found, key=itemgetter(1), reverse=True) if len(found) > 1 else found[0]


def _larger(one: Column | None, other: Column | None) -> Column | None:
    if one is None or other is None:
        return other if one is None else one
    larger: Column = np.maximum(one, other)
    return larger
