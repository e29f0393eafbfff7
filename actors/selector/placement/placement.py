"""Places one request: eligibility, affinity, the policy, and the booking."""

import math
from collections import Counter
from random import Random

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from actors.runtime.replies import answer
from actors.selector.catalogue import build_policy, policy_name
from actors.selector.loads.bookings import Bookings, OpenBooking
from actors.selector.loads.table import Col, ModelRows, Table, TargetState
from actors.selector.placement import canaries, explain
from actors.selector.placement.affinity import Binding, Bindings
from actors.selector.placement.candidates import Candidates
from actors.selector.placement.choice import Choice, Chooser, PluginFailures, fall_back
from actors.selector.placement.eligibility import Eligible, overload_limits, sequence_tokens
from actors.selector.placement.lineage import Lineages
from actors.selector.placement.overlap import Overlap, overlap_of
from actors.selector.placement.tallies import Tallies
from actors.selector.policy import prefill_secs
from actors.selector.pressure.contexts import SHORT, Turn
from actors.selector.pressure.occupancy import LONG_PROMPT_TOKENS
from actors.selector.replicas.contention import head_start
from actors.selector.replicas.sharing import Replicas
from actors.selector.waiting import Waiting
from messages.config import Config, Role
from messages.routing import (
    DEFAULT_BLOCK_SIZE,
    Booked,
    Booking,
    Column,
    Decision,
    Mask,
    Prompt,
    Refusal,
    Request,
    Route,
)

_NEARLY_FREE_SECS = 0.02
_MIN_REPEATS = 3  # the retry budget of a quiet model
_CHOOSERS_KEPT = 4096

OVERLOADED = Refusal("workers_overloaded", "Every eligible worker is overloaded.")


class Proposal(Struct):
    """Where a request would go now."""

    model: ModelRows
    eligible: Eligible
    overlap: Overlap
    chooser: Chooser
    choice: Choice
    chosen: int
    position: int
    target: TargetState

    def work(self, prompt_tokens: int) -> float:
        """The prefill that is left to do there, on the reference engine."""
        held = self.overlap.disk.item(self.position)
        if transfers := self.overlap.transfers:
            held += transfers.tokens.item(self.position)
        return prefill_secs(prompt_tokens, held)


class Placement:
    def __init__(
        self, config: Config, random: Random, sessions: Bindings, responses: Bindings
    ) -> None:
        self.config = config
        self.table = Table()
        self.bookings = Bookings(self.table)
        self.sessions = sessions
        self.responses = responses
        self.replicas: Replicas | None = None
        self.lineages = Lineages()
        self.tallies = Tallies(self.table, config)
        self.plugin_failures = PluginFailures()
        self.approximated = Counter[str]()
        self._random = random
        self._limits = overload_limits(config)
        self._choosers: dict[tuple[str, Role], Chooser] = {}

    def configure(self, config: Config) -> None:
        old, self.config = self.config, config
        self._limits = overload_limits(config)
        self.tallies.configure(config)
        if _policy_settings(old) != _policy_settings(config):
            self._choosers.clear()

    def propose(
        self, entry: Waiting, now: float, ahead: Column | None = None
    ) -> Proposal | Refusal:
        """`ahead` is the prefill time of the requests waiting in front, by position."""
        route = entry.route
        request, leg = route.request, route.leg
        model = self.table.models.get(request.model)
        if model is None:
            was_served = request.model in self.table.fleet.departed
            if was_served or leg.tried or leg.admitted or now > entry.arrived:
                return Refusal("no_available_workers", f"{request.model!r} has no worker left.")
            return Refusal("model_not_found", f"No worker serves the model {request.model!r}.")
        session = self._session(route, now) if request.session else None
        closed = side = None
        if self.tallies.shares and not leg.surveys:
            closed = canaries.closed(model, self.tallies.shares.get(request.model, {}), request)
            if shares := self._shares(request):
                side = canaries.members(model, shares, canaries.side_of(request, shares))
        while True:
            eligible = Eligible(self.table, model, request, leg, closed)
            refusal = self._narrow(eligible, request.model, session, side, now)
            proposal = refusal or self._choose(entry, model, eligible, now, ahead)
            if isinstance(proposal, Proposal):
                return proposal
            if not session or proposal.code != "workers_filtered_out":
                entry.ruled_out = model.pools.targets, eligible.excluded
                return proposal
            session = None  # the policy's filters reject its worker, so it moves

    def kind(self, route: Route, now: float) -> object:
        """Requests of one kind have the same candidates, so if one finds no room, none will."""
        request, model = route.request, self.table.models.get(route.request.model)
        hard = self.config.session_affinity == "hard" and self._session(route, now)
        limits = request.constraints
        windows = model.context_tokens if model else None
        shares = self._shares(request) if self.tallies.shares else None
        return (
            (request.model, request.adapter, route.leg),
            canaries.side_of(request, shares) if shares else None,
            hard and (hard.worker_id, hard.rank),
            limits and (limits.pinned_worker, limits.pinned_rank),
            limits and (limits.allowed_workers, limits.required_labels),
            None if windows is None else np.count_nonzero(windows >= sequence_tokens(request)),
        )

    def turn_of(self, request: Request, now: float) -> Turn:
        """Note that a request has arrived, and find the context that it extends."""
        prompt, scale = request.prompt, 1.0
        if prompt.stated_tokens and _is_misstated(prompt):  # or that would be a way round the hold
            scale = max(prompt.characters / 4, 1) / prompt.tokens
        if prompt.tokens * scale < LONG_PROMPT_TOKENS and not request.agent:
            return SHORT
        contexts = self.table.contexts.get(request.model)
        if contexts is None or self.config.cache_wait_secs == 0:
            return SHORT
        block_tokens = prompt.tokens_per_rough_block * scale
        turn = contexts.arrived(prompt.rough, block_tokens, request.agent, now)
        return turn if scale == 1 else turn._replace(scale=scale)

    def _shares(self, request: Request) -> canaries.Shares:
        """Empty if the model has no canary, or if the request has named its worker or its side."""
        shares, asked = self.tallies.shares.get(request.model, {}), request.constraints
        if asked and (asked.pinned_worker is not None or shares.keys() & asked.required_labels):
            return {}
        return shares

    def _session(self, route: Route, now: float) -> Binding | None:
        if not route.request.session or self.config.session_affinity == "off":
            return None
        return self.sessions.get(_session_name(route), now - self.config.session_ttl_secs)

    def _narrow(
        self, eligible: Eligible, model: str, session: Binding | None, side: Mask | None, now: float
    ) -> Refusal | None:
        if eligible.refusal:
            return eligible.refusal
        if eligible.repeats and not self._may_repeat(model):
            return Refusal("retry_budget_exhausted", "Too many requests are being retried.")
        if self.table.open_breakers or self.table.trials:
            eligible.avoid(self.table.open_breakers, "breaker_open")
            trials = self.config.cb_success_threshold
            eligible.avoid(self.table.on_trial(trials, now), "breaker_half_open")
        if session and self.config.session_affinity == "hard":
            eligible.prefer_target(session.worker_id, session.rank, "session_elsewhere")
        if side is not None:  # a busy side is waited for, or the shares would not hold under load
            eligible.prefer(side[eligible.positions], "other_side")
        if self._limits and not eligible.shed_overloaded(self._limits):
            return OVERLOADED
        if session:
            eligible.prefer_target(session.worker_id, session.rank, "session_elsewhere")
        return None

    def _choose(
        self, entry: Waiting, model: ModelRows, eligible: Eligible, now: float, ahead: Column | None
    ) -> Proposal | Refusal:
        route = entry.route
        request, leg = route.request, route.leg
        prompt = replace(request.prompt, chains={}) if route.index_fallback else request.prompt
        self.table.refresh_speeds(model, now)
        # A retry gets no hint, since the copy may be what failed.
        hinted = request.takes_hint and request.generates and leg.prefills and not leg.tried
        overlap = overlap_of(
            self.table,
            model,
            prompt,
            route.overlaps,
            self.bookings.in_flight,
            entry.turn,
            self.config.p2p_tokens_per_sec if hinted else None,
        )
        if self.replicas:
            ahead = self.replicas.contention.with_unseen_work(model, ahead)
        candidates = Candidates(
            self.table,
            model,
            eligible.positions,
            overlap,
            leg,
            now,
            self._random,
            ahead,
            entry.turn,
            request.prompt.tokens,
        )
        chooser = self._chooser(request.model, leg.role)
        choice = (
            fall_back(candidates) if entry.unclassified else chooser.choose(request, candidates)
        )
        if choice.chosen is None:
            eligible.excluded += choice.filtered
            return Refusal("workers_filtered_out", f"{chooser.name}'s filters left no worker.")
        position = choice.candidates._positions.item(choice.chosen)
        target = model.targets[position]
        return Proposal(model, eligible, overlap, chooser, choice, choice.chosen, position, target)

    def secs_until_nearly_free(self, route: Route, proposal: Proposal, now: float) -> float:
        """How long until its worker is nearly free; 0 if the request should go now."""
        if not (proposal.target.streamed_work and proposal.chooser.policy.binds_late):
            return 0.0
        if not (route.request.generates and route.leg.prefills and route.leg.books):
            return 0.0
        nearly_free = _NEARLY_FREE_SECS
        if self.replicas and self.replicas.contention.has_company:
            nearly_free = head_start(proposal.work(route.request.prompt.tokens))
        return max(0.0, self._busy_secs(proposal.target, now) - nearly_free)

    def secs_until_any_is_free(self, model: str, now: float) -> float:
        """Until then, no request that binds late can go."""
        soonest = math.inf
        shared = self.replicas and self.replicas.contention.has_company
        for target in self.table.models[model].targets if model in self.table.models else ():
            if target.usable:
                soonest = min(soonest, self._busy_secs(target, now))
                if soonest <= (nearly_free := head_start(0.0) if shared else _NEARLY_FREE_SECS):
                    return 0.0
        return soonest - nearly_free if soonest < math.inf else 0.0

    def _busy_secs(self, target: TargetState, now: float) -> float:
        """The prefill there that a new request would wait behind, and whose end will be seen."""
        streamed = target.streamed_work * self.slowness(target) * target.load.speed.queues
        return min(self.table.backlog(target, now), streamed)

    def slowness(self, target: TargetState) -> float:
        return self.table.cells[Col.SLOWNESS][target.row]

    def commit(self, entry: Waiting, proposal: Proposal, now: float) -> Decision | None:
        """Answer the caller, and book unless it only asked or has left."""
        route, target, overlap, position = (
            entry.route,
            proposal.target,
            proposal.overlap,
            proposal.position,
        )
        request, leg, worker = route.request, route.leg, target.worker
        prompt, block_size = request.prompt, worker.facts.block_size
        credited = min(int(overlap.disk.item(position)), prompt.tokens)
        if request.stated_cached_tokens is not None:
            credited = request.stated_cached_tokens
        announced = None
        if overlap.announced is not None and worker.subscriber:
            announced = _reportable(int(overlap.announced[position]), prompt.tokens, block_size)
        if announced is not None and overlap.exact is not None and overlap.exact[position]:
            predicted = announced
        else:
            predicted = _reportable(credited, prompt.tokens, block_size)
        decision = explain.decided(
            entry, proposal.choice, proposal.chosen, proposal.eligible.excluded, now
        )
        hint, spared = None, credited
        if overlap.transfers and (hint := overlap.transfers.hint(position)):
            decision = replace(decision, hint=hint)
            if copied := int(overlap.transfers.tokens.item(position)):
                spared += copied
                predicted = _reportable(spared, prompt.tokens, block_size)
        tracks_output = proposal.chooser.policy.tracks_output
        booked = Booked(
            attempt=route.attempt,
            model=request.model,
            worker_id=worker.id,
            rank=target.rank,
            at=now,
            prompt_tokens=prompt.tokens,
            counted=prompt.counted,
            uncached_tokens=prompt.tokens - spared,
            work=prefill_secs(prompt.tokens, float(spared)) if leg.prefills else 0.0,
            streamed=request.streamed and leg.prefills,
            holds_slot=not leg.admitted,
            repeats=proposal.eligible.repeats,
            feed_cached_tokens=announced if leg.prefills else None,
            in_flight_tokens=int(overlap.in_flight.get(target, 0)),
            shape=prompt.shape,
            guessed=route.skipped_indexer or _is_misstated(prompt),
            hinted_tokens=hint.tokens if hint else 0,
        )
        booking = Booking(
            attempt=route.attempt,
            worker=worker,
            rank=target.rank,
            cached_tokens=predicted,
            credited_tokens=credited,
            queued_secs=now - entry.arrived,
            progress_every=(block_size or DEFAULT_BLOCK_SIZE) if tracks_output else 0,
            decision=None if leg.books else decision,
            booked=booked if leg.books else None,
            hint=hint,
        )
        if not (answer(route.reply, booking) and leg.books):
            return None
        if route.skipped_indexer:
            self.approximated["indexer_late"] += 1
        elif route.index_fallback:
            self.approximated["remote_index"] += 1
        elif prompt.chains and prompt.shape in target.load.doubted_shapes:
            self.approximated["shape_mispredicted"] += 1
        opened = OpenBooking(booked, target, proposal.chooser)
        opened.turn = entry.turn
        self.bookings.open(opened, leg.prefills, now)
        proposal.chooser.booked(request, booking)
        self._remember(route, proposal, opened, now)
        return decision

    def _remember(self, route: Route, proposal: Proposal, opened: OpenBooking, now: float) -> None:
        prompt, config = route.request.prompt, self.config
        worker, rank = proposal.target.worker, proposal.target.rank
        # A retry borrows another worker, and a hard session stays where it is.
        borrowed = route.leg.tried and config.session_affinity == "hard"
        if route.request.session and config.session_affinity != "off" and not borrowed:
            key, tenant = map(self.sessions.key, (_session_name(route), route.request.tenant))
            limit = config.max_sessions
            opened.session = self.sessions.bind(key, tenant, worker.id, rank, now, limit)
            opened.session.active += 1
        if self.replicas:
            self.replicas.opened(opened, prompt)
            if opened.session:
                self.replicas.bound("session", opened.session, now)
        if config.session_lineage and route.request.session and prompt.rough:
            self.lineages.record(route.request.session, route.request, worker, rank)
        if prompt.rough and (indexer := proposal.model.pools.indexer):
            per_block = prompt.tokens_per_rough_block
            self.bookings.recorder.sent(indexer, opened.booked, worker, prompt.rough, per_block)
            if route.leg.prefills:
                cached_blocks = (
                    proposal.overlap.device.item(proposal.position) / per_block if per_block else 0
                )
                self.bookings.in_flight.add(
                    route.attempt, proposal.target, prompt.rough, cached_blocks
                )

    def _may_repeat(self, model: str) -> bool:
        budget = self.config.retry_budget
        allowed = max(_MIN_REPEATS, budget * self.bookings.running[model]) if budget else 0
        return self.bookings.repeating[model] < allowed

    def _chooser(self, model: str, role: Role) -> Chooser:
        if (chooser := self._choosers.get((model, role))) is None:
            if len(self._choosers) >= _CHOOSERS_KEPT:
                self._choosers.clear()
            name = policy_name(self.config, model, role)
            chooser = Chooser(name, build_policy(self.config, model, role), self.plugin_failures)
            self._choosers[model, role] = chooser
        return chooser


def best_overlap(route: Route) -> float:
    """The most of the prompt that the index found anywhere."""
    overlaps = route.overlaps
    columns = (overlaps.approximate, overlaps.device) if overlaps else ()
    best = max((c.item(c.argmax()) for c in columns if c is not None and len(c)), default=0.0)
    return min(best, route.request.prompt.tokens)


def _reportable(cached: int, prompt_tokens: int, block_size: int | None) -> int:
    """An engine reuses whole blocks, and always computes the last token."""
    cached = max(0, min(cached, prompt_tokens - 1))
    return cached - cached % (block_size or 1)


def _is_misstated(prompt: Prompt) -> bool:
    """Whether its size rests on an x-prompt-tokens that its text could hardly have."""
    if prompt.counted or not prompt.stated_tokens:
        return False
    return not prompt.characters / 8 <= prompt.tokens <= prompt.characters


def _session_name(route: Route) -> str:
    request = route.request
    name = f"{request.model}\0{route.leg.role}\0{request.session}"
    return f"{request.tenant}\0{name}" if request.tenant else name


def _policy_settings(c: Config) -> tuple[object, ...]:
    return c.policy, c.prefill_policy, c.decode_policy, c.policy_settings, c.models, c.workers
