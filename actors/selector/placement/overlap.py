"""How much of a prompt each target holds: the index's answer, plus the prefixes in flight."""

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from actors.selector.loads.in_flight import PrefixesInFlight
from actors.selector.loads.model_rows import ModelRows
from actors.selector.loads.table import Table
from actors.selector.loads.targets import Col, TargetState
from actors.selector.pending import PendingRequest
from actors.selector.placement.transfer import Transfers, transfers_of
from actors.selector.pressure.last_turn import learn_from_feed, presumed_tokens
from actors.selector.pressure.long_prompts import LongPrompt
from messages.routing import Column, Mask, Overlaps, Prompt


class CachedTokens(Struct):
    """Tokens by position in a model's targets. The tiers are cumulative."""

    device: Column
    host: Column
    disk: Column
    exact: Mask | None = None  # whose figures come from a trusted feed
    announced: Column | None = None  # what feeds say on any tier, trusted or not
    in_flight: dict[TargetState, float] = {}
    shared: Column | None = None  # beyond the device, in a store that they share
    transfers: Transfers | None = None  # beyond every tier, on a peer
    blocks: Column | None = None  # of a hybrid model: on the device, even past the last checkpoint
    blocks_anywhere: Column | None = None  # likewise, on any tier


def cached_tokens(
    table: Table,
    model: ModelRows,
    entry: PendingRequest,
    in_flight: PrefixesInFlight,
    p2p_tokens_per_sec: float,
    now: float,
) -> CachedTokens:
    route = entry.route
    request, leg, prompt = route.request, route.leg, route.request.prompt
    overlaps = _aligned(route.overlaps, model) if route.overlaps else Overlaps(model.pools.targets)
    guessed = model.zeros if overlaps.approximate is None else overlaps.approximate
    if prompt.chains and not route.index_fallback:
        cached = _from_feeds(overlaps, _trusted(table, model, prompt), guessed, model)
    else:
        cached = CachedTokens(guessed, guessed, guessed)
    if model.pools.is_hybrid:
        _heed_checkpoints(cached, overlaps, guessed, model)
    if entry.long_prompt:
        _add_last_turn(cached, table, model, prompt, entry.long_prompt, now)
    coming, resumable = in_flight.match(prompt.rough)
    if coming:
        _add_in_flight(cached, coming, resumable, model, prompt)
    if prompt.shared_runs:
        cached.shared = _shared(model, prompt, cached.device)
    # A retry gets no hint, since the copy may be what failed.
    hinted = request.takes_hint and request.generates and leg.prefills and not leg.tried
    if hinted and overlaps.host_alone is not None and cached.exact is not None:
        offered = overlaps.host_alone * cached.exact
        cached.transfers = transfers_of(
            table, model, prompt.tokens, offered, cached.disk, p2p_tokens_per_sec
        )
    return cached


def _heed_checkpoints(
    cached: CachedTokens, overlaps: Overlaps, guessed: Column, model: ModelRows
) -> None:
    """A feed that hides its checkpoints gives only a limit, and the approximate index the rest."""
    guessed_blocks = guessed if overlaps.approximate_blocks is None else overlaps.approximate_blocks
    if cached.exact is None or cached.announced is None:
        cached.blocks = cached.blocks_anywhere = guessed_blocks
        return
    on_device = cached.device if overlaps.blocks is None else overlaps.blocks
    slower = cached.disk if overlaps.blocks_anywhere is None else overlaps.blocks_anywhere
    cached.blocks = np.where(cached.exact, on_device, guessed_blocks)
    cached.blocks_anywhere = np.where(cached.exact, np.maximum(on_device, slower), guessed_blocks)
    # Of a prompt that the approximate index has mostly not seen, it presumes nothing.
    presumes = model.presumes_checkpoints & (2 * guessed_blocks >= cached.blocks_anywhere)
    most, untiered = np.where(presumes, guessed, np.inf), cached.disk is cached.device
    device = cached.device = np.minimum(cached.device, most)
    cached.host = device if untiered else np.minimum(cached.host, most)
    cached.disk = device if untiered else np.minimum(cached.disk, most)


def _add_last_turn(
    cached: CachedTokens,
    table: Table,
    model: ModelRows,
    prompt: Prompt,
    long: LongPrompt,
    now: float,
) -> None:
    """Where the index is late or has forgotten a conversation, its target's model still knows."""
    if not long.previous:
        return
    worker_id, incarnation, rank = long.previous.left_on
    target = table.target(worker_id, rank)
    if not target or target.worker.incarnation != incarnation or target not in model.positions:
        return
    position, token_scale = model.positions[target], table.contexts[model.pools.name].token_scale
    has_feed = cached.exact is not None and cached.exact.item(position)
    on_device, found = cached.device.item(position), cached.disk.item(position)
    # Blocks without a checkpoint give no hit, but they have not been lost.
    if cached.blocks is not None and cached.blocks_anywhere is not None:
        on_device, found = cached.blocks.item(position), cached.blocks_anywhere.item(position)
    if has_feed:
        stored = _shared(model, prompt, cached.device).item(position) if prompt.shared_runs else 0
        learn_from_feed(long, target, (on_device, max(found, on_device + stored)), token_scale, now)
    if found * long.scale >= long.shared_tokens:
        return
    if (presumed := presumed_tokens(long, target, has_feed, token_scale, now) / long.scale) > found:
        there = np.zeros(len(model.targets))
        there[position] = presumed
        is_untiered = cached.disk is cached.device and not has_feed
        cached.disk = np.maximum(cached.disk, there)
        cached.host = cached.disk if is_untiered else np.maximum(cached.host, there)
        if not has_feed:
            cached.device = cached.disk if is_untiered else np.maximum(cached.device, there)


def _trusted(table: Table, model: ModelRows, prompt: Prompt) -> Mask:
    """Whose feed is believed, for a prompt with these features."""
    trusted = table.readonly[Col.TRUSTED]
    exact = (trusted if model.is_whole_table else trusted[model.rows]) > 0
    if prompt.feature_set and table.doubted_feature_sets:
        doubts = table.doubted_feature_sets.items()
        doubters = [worker for worker, doubted in doubts if prompt.feature_set in doubted]
        exact &= ~np.isin(table.readonly[Col.WORKER_ID][model.rows], doubters)
    return exact


def _from_feeds(overlaps: Overlaps, exact: Mask, guessed: Column, model: ModelRows) -> CachedTokens:
    announced = model.zeros if overlaps.device is None else overlaps.device
    all_exact = exact.item(exact.argmin())
    host = disk = device = announced if all_exact else np.where(exact, announced, guessed)
    if overlaps.host is not None:
        announced = overlaps.host
        host = disk = np.where(exact, announced, device)
    if overlaps.disk is not None:
        announced = overlaps.disk
        disk = np.where(exact, announced, device)
    return CachedTokens(device, host, disk, exact, announced)


def _add_in_flight(
    cached: CachedTokens,
    blocks_in_flight: dict[TargetState, int],
    resumable: dict[TargetState, int],
    model: ModelRows,
    prompt: Prompt,
) -> None:
    untiered = cached.disk is cached.device
    # A copy, since a waiting request is scored many times from the same overlaps.
    device = cached.device = cached.device.copy()
    held = cached.blocks = None if cached.blocks is None else cached.blocks.copy()
    for target, blocks in blocks_in_flight.items():
        if (position := model.positions.get(target)) is not None:
            coming = min(blocks * prompt.tokens_per_rough_block, prompt.tokens)
            cached.in_flight[target] = coming
            if held is not None:
                held[position] = max(held.item(position), coming)
                coming = min(coming, resumable.get(target, blocks) * prompt.tokens_per_rough_block)
            device[position] = max(device.item(position), coming)
    cached.host = device if untiered else np.maximum(cached.host, device)
    cached.disk = device if untiered else np.maximum(cached.disk, device)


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

    return Overlaps(targets, *map(moved, astuple(overlaps)[1:]))
