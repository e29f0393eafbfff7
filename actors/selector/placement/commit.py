"""Turns a proposal into a booking, and remembers where the request went."""

from msgspec.structs import replace

from actors.runtime.replies import answer
from actors.selector.loads.bookings import ActiveAttempt
from actors.selector.loads.reference_time import prefill_secs
from actors.selector.pending import PendingRequest
from actors.selector.placement import explain
from actors.selector.placement.choice import Proposal
from actors.selector.placement.placement import Placement, session_name
from actors.selector.pressure.long_prompts import is_misstated
from messages.routing import DEFAULT_BLOCK_SIZE, BookedWork, Booking, Decision, Route, TransferHint


def commit(
    placement: Placement, entry: PendingRequest, proposal: Proposal, now: float
) -> Decision | None:
    """Answer the caller, and book unless it only asked or has left."""
    route, target, transfers = entry.route, proposal.target, proposal.candidates._overlaps.transfers
    request, leg = route.request, route.leg
    decision = explain.decided(entry, proposal, now)
    if hint := transfers.hint(proposal.position) if transfers else None:
        decision = replace(decision, hint=hint)
    credited = _credited_tokens(route, proposal)
    booked, predicted = _work_of(entry, proposal, credited, hint, now)
    block_size = target.worker.facts.block_size or DEFAULT_BLOCK_SIZE
    booking = Booking(
        attempt=route.attempt,
        worker=target.worker,
        rank=target.rank,
        cached_tokens=predicted,
        credited_tokens=credited,
        queued_secs=now - entry.arrived,
        progress_every=block_size if proposal.chooser.policy.tracks_output else 0,
        decision=None if leg.books else decision,
        booked=booked if leg.books else None,
        hint=hint,
    )
    if not (answer(route.reply, booking) and leg.books):
        return None
    if cause := _why_approximated(route, proposal):
        placement.approximated[cause] += 1
    active = ActiveAttempt(booked, target, entry.long_prompt, proposal.chooser)
    active.waited_from = entry.arrived if leg.tried else request.asked_at or entry.arrived
    if leg.prefills and leg.role != "encode":
        active.asked_at = request.asked_at
    on_device = proposal.candidates._overlaps.device.item(proposal.position)
    placement.bookings.open(active, request.prompt, on_device, leg.prefills, now)
    proposal.chooser.booked(request, booking)
    if placement.replicas:
        placement.replicas.opened(active, request.prompt)
    if request.session:
        _remember_session(placement, route, request.session, active)
    return decision


def _credited_tokens(route: Route, proposal: Proposal) -> int:
    if (stated := route.request.stated_cached_tokens) is not None:
        return stated
    held = proposal.candidates._overlaps.disk.item(proposal.position)
    return min(int(held), route.request.prompt.tokens)


def _work_of(
    entry: PendingRequest, proposal: Proposal, credited: int, hint: TransferHint | None, now: float
) -> tuple[BookedWork, int]:
    """The work that it puts on its target, and the cached tokens that the engine should report."""
    route = entry.route
    request, leg, prompt = route.request, route.leg, route.request.prompt
    target, position, cached = proposal.target, proposal.position, proposal.candidates._overlaps
    worker, block_size = target.worker, target.worker.facts.block_size
    copied = int(cached.transfers.tokens.item(position)) if cached.transfers else 0
    spared, announced = credited + copied, None
    predicted = _reportable(spared, prompt.tokens, block_size)
    if cached.announced is not None and cached.exact is not None and worker.subscriber:
        announced = _reportable(int(cached.announced.item(position)), prompt.tokens, block_size)
        if cached.exact.item(position) and not copied and worker.facts.checkpoints != "presumed":
            predicted = announced
    shape = proposal.candidates._table.shape(target)
    booked = BookedWork(
        attempt=route.attempt,
        model=request.model,
        worker_id=worker.id,
        rank=target.rank,
        at=now,
        prompt_tokens=prompt.tokens,
        counted=prompt.counted,
        uncached_tokens=prompt.tokens - spared,
        work=prefill_secs(prompt.tokens, float(spared), shape) if leg.prefills else 0.0,
        streamed=request.streamed and leg.prefills,
        holds_slot=not leg.admitted,
        repeats=worker.id in leg.tried,
        feed_cached_tokens=announced if leg.prefills else None,
        in_flight_tokens=int(cached.in_flight.get(target, 0)),
        feature_set=prompt.feature_set,
        guessed=route.skipped_indexer or is_misstated(prompt),
        hinted_tokens=hint.tokens if hint else 0,
        sequences=request.sequences,
        copies=request.copies,
        tenant=entry.tenant,
        forced=entry.is_forced,
    )
    return booked, predicted


def _reportable(cached: int, prompt_tokens: int, block_size: int | None) -> int:
    """An engine reuses whole blocks, and always computes the last token."""
    cached = max(0, min(cached, prompt_tokens - 1))
    return cached - cached % (block_size or 1)


def _why_approximated(route: Route, proposal: Proposal) -> str | None:
    """If it was placed without a feed's overlaps, although there is a feed."""
    prompt = route.request.prompt
    if route.skipped_indexer:
        return "indexer_late"
    if route.index_fallback:
        return "remote_index"
    if prompt.chains and prompt.feature_set in proposal.target.load.doubted_feature_sets:
        return "shape_mispredicted"
    if prompt.chains and proposal.target.worker.facts.checkpoints == "presumed":
        return "checkpoints_presumed"
    return None


def _remember_session(
    placement: Placement, route: Route, session: str, active: ActiveAttempt
) -> None:
    config, sessions, request = placement.config, placement.sessions, route.request
    worker, rank, now = active.target.worker, active.target.rank, active.booked.at
    # A retry borrows another worker, and a hard session stays where it is.
    borrowed = route.leg.tried and config.session_affinity == "hard"
    if config.session_affinity != "off" and not borrowed:
        key, tenant = sessions.key(session_name(route)), active.booked.tenant
        active.session = sessions.bind(key, tenant, worker.id, rank, now, config.max_sessions)
        active.session.active += 1
        if placement.replicas:
            placement.replicas.bound("session", active.session, now)
    if config.session_lineage and request.prompt.rough:
        placement.lineages.record(session, request, worker, rank)
