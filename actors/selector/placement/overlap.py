"""How much of a prompt each target holds: the index's answer, plus the prefixes in flight."""

from bisect import bisect_left
from collections import deque

import numpy as np
from msgspec import Struct

from actors.selector.loads.table import Col, ModelRows, Table, TargetState
from actors.selector.placement.transfer import Transfers, transfers_of
from actors.selector.pressure.contexts import Turn
from actors.selector.pressure.returns import Context
from messages.routing import Column, Mask, Overlaps, Prompt

# A prompt is filed at one of these depths, so only they are looked up. A hit is measured exactly.
_CHECKPOINTS = sorted({round(1.4**power) for power in range(40)})
_HOLDERS_PER_KEY = 32
_LINGER_SECS = 2.0  # after the first token, for the engine's events to arrive
_MOST_LINGERING = 8192


class Overlap(Struct):
    """Tokens by position in a model's targets. The tiers are cumulative."""

    device: Column
    host: Column
    disk: Column
    exact: Mask | None  # whose figures come from a trusted feed
    announced: Column | None  # what feeds say on any tier, trusted or not; None without tokens
    in_flight: dict[TargetState, float]
    shared: Column | None = None  # beyond the device, in a store that they share
    transfers: Transfers | None = None  # beyond every tier, on a peer


class PrefixesInFlight:
    """The uncached blocks of requests just sent, which no index may know of yet."""

    def __init__(self) -> None:
        # By key, and then by attempt.
        self._holders: dict[int, dict[int, tuple[TargetState, list[int]]]] = {}
        self._keys: dict[int, int] = {}  # by attempt
        self._lingering: deque[tuple[float, int]] = deque()

    def __len__(self) -> int:
        return len(self._keys)

    def add(
        self, attempt: int, target: TargetState, rough: list[int], cached_blocks: float
    ) -> None:
        """File it under its first uncached key that has room: whoever shares more, shares that."""
        if attempt in self._keys:  # another replica's, heard of again
            return
        for depth in _CHECKPOINTS[bisect_left(_CHECKPOINTS, cached_blocks + 0.5) :]:
            if depth > len(rough):
                return
            holders = self._holders.setdefault(rough[depth - 1], {})
            if len(holders) < _HOLDERS_PER_KEY:
                holders[attempt], self._keys[attempt] = (target, rough), rough[depth - 1]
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

    def match(self, rough: list[int]) -> dict[TargetState, int]:
        """Leading blocks of `rough` in flight to each target."""
        shared: dict[TargetState, int] = {}
        holders, blocks = self._holders, len(rough)
        for depth in _CHECKPOINTS:
            if depth > blocks:
                break
            if rough[depth - 1] in holders:
                for target, theirs in holders[rough[depth - 1]].values():
                    # Only one that goes beyond the target's best so far needs measuring.
                    best = shared.get(target, 0)
                    if best < min(blocks, len(theirs)) and rough[best] == theirs[best]:
                        shared[target] = _common(rough, theirs, max(depth, best))
        return shared


def _common(ours: list[int], theirs: list[int], at_least: int) -> int:
    # Keys are chained, so two chains never agree again after they first differ.
    depths = range(min(len(ours), len(theirs)))
    return bisect_left(depths, True, lo=at_least, key=lambda i: ours[i] != theirs[i])


def overlap_of(
    table: Table,
    model: ModelRows,
    prompt: Prompt,
    overlaps: Overlaps | None,
    in_flight: PrefixesInFlight,
    turn: Turn,
    p2p_tokens_per_sec: float | None = None,
) -> Overlap:
    """Without `p2p_tokens_per_sec`, nothing is copied from a peer."""
    size = len(model.targets)
    overlaps = _aligned(overlaps, model) if overlaps else Overlaps(model.pools.targets)
    device = np.zeros(size) if overlaps.approximate is None else overlaps.approximate
    if turn.previous:
        device = _corrected(device, table, model, turn, turn.previous)
    host = disk = device
    exact = announced = None
    if prompt.chains:
        trusted = table.readonly[Col.TRUSTED]
        exact = (trusted if model.is_whole_table else trusted[model.rows]) > 0
        if prompt.shape and table.doubted_shapes:
            doubters = [w for w, shapes in table.doubted_shapes.items() if prompt.shape in shapes]
            exact &= ~np.isin(table.readonly[Col.WORKER_ID][model.rows], doubters)
        announced = np.zeros(size) if overlaps.device is None else overlaps.device
        host = disk = device = (
            announced if exact.item(exact.argmin()) else np.where(exact, announced, device)
        )
        if overlaps.host is not None:
            announced = overlaps.host
            host = disk = np.where(exact, announced, device)
        if overlaps.disk is not None:
            announced = overlaps.disk
            disk = np.where(exact, announced, device)
    coming: dict[TargetState, float] = {}
    if blocks_in_flight := in_flight.match(prompt.rough):
        # A waiting request is scored many times from the same overlaps.
        untiered = disk is device
        device = device.copy()
        for target, blocks in blocks_in_flight.items():
            if (position := model.positions.get(target)) is not None:
                coming[target] = min(blocks * prompt.tokens_per_rough_block, prompt.tokens)
                device[position] = max(device.item(position), coming[target])
        host = device if untiered else np.maximum(host, device)
        disk = device if untiered else np.maximum(disk, device)
    shared = _shared(model, prompt, device) if prompt.shared_runs else None
    transfers = None
    if p2p_tokens_per_sec and overlaps.host_alone is not None and exact is not None:
        offered = overlaps.host_alone * exact
        transfers = transfers_of(table, model, prompt.tokens, offered, disk, p2p_tokens_per_sec)
    return Overlap(device, host, disk, exact, announced, coming, shared, transfers)


def _corrected(
    guessed: Column, table: Table, model: ModelRows, turn: Turn, previous: Context
) -> Column:
    """The approximate index knows nothing of answers, which take room in an engine's cache too."""
    target = table.target(*previous.target)
    if target is None or (position := model.positions.get(target)) is None:
        return guessed
    held, guessed = target.occupancy.held(turn.cuts) / turn.scale, guessed.copy()
    guessed[position] = held if previous.was_evicted else max(held, guessed[position])
    return guessed


def _shared(model: ModelRows, prompt: Prompt, device: Column) -> Column:
    """An engine fetches pages in order from the end of what it has, up to the first hole."""
    reach = device
    for start, end in prompt.shared_runs:
        reach = np.where((start <= device) & (device < end), min(end, prompt.tokens), reach)
    return np.where(model.reads_shared_store, reach - device, 0.0)


def _aligned(overlaps: Overlaps, model: ModelRows) -> Overlaps:
    """Follow a change of the fleet between the index's answer and now."""
    targets = model.pools.targets
    if overlaps.targets is targets:
        return overlaps
    source = model.positions_among(overlaps.targets)

    def moved(column: Column | None) -> Column | None:
        return None if column is None else np.append(column, 0.0)[source]

    columns = (overlaps.approximate, overlaps.device, overlaps.host, overlaps.disk)
    return Overlaps(targets, *map(moved, (*columns, overlaps.host_alone)))
