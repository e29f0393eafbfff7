"""Proposes where one request should go: eligibility, affinity, and then the policy."""

from collections import Counter
from random import Random

import numpy as np
from cachetools import FIFOCache

from actors.selector.affinity import Binding, Bindings
from actors.selector.catalogue import build_policy, policy_name
from actors.selector.columns import highest, lowest
from actors.selector.loads.bookings import Bookings
from actors.selector.loads.table import Table
from actors.selector.pending import PendingRequest
from actors.selector.placement import canaries
from actors.selector.placement.candidates import Candidates
from actors.selector.placement.choice import Chooser, PluginFailures, Proposal
from actors.selector.placement.eligibility import (
    avoid,
    keep_able,
    overload_limits,
    prefer_target,
    sequence_tokens,
    shed_overloaded,
)
from actors.selector.placement.harm import HARMFUL
from actors.selector.placement.lineage import Lineages
from actors.selector.placement.overlap import cached_tokens
from actors.selector.placement.tallies import Tallies
from actors.selector.pressure.long_prompts import LongPrompt
from actors.selector.replicas.sharing import ReplicaSync
from messages.config import Config, Role
from messages.routing import Column, Refusal, Request, Route

_MIN_REPEATS = 3  # the retry budget of a quiet model
_CHOOSERS_KEPT = 4096

OVERLOADED = Refusal("workers_overloaded", "Every eligible worker is overloaded.")


class Placement:
    def __init__(
        self, config: Config, random: Random, sessions: Bindings, responses: Bindings
    ) -> None:
        self.config = config
        self.table = Table()
        self.table.shares.configure(config, sessions.key)
        self.bookings = Bookings(self.table, config)
        self.sessions = sessions
        self.responses = responses
        self.replicas: ReplicaSync | None = None
        self.lineages = Lineages()
        self.tallies = Tallies(self.table, config)
        self.plugin_failures = PluginFailures()
        self.approximated = Counter[str]()
        self._random = random
        self._limits = overload_limits(config)
        self._choosers = FIFOCache[tuple[str, Role], Chooser](_CHOOSERS_KEPT)

    def configure(self, config: Config) -> None:
        old, self.config = self.config, config
        self._limits = overload_limits(config)
        self.tallies.configure(config)
        self.table.shares.configure(config, self.sessions.key)
        self.bookings.caches.configure(config)
        if _policy_settings(old) != _policy_settings(config):
            self._choosers.clear()

    def propose(
        self, entry: PendingRequest, now: float, ahead: Column | None = None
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
        while True:
            candidates = Candidates(self.table, model, entry, now, self._random)
            refusal = self._narrow(candidates, request, session)
            proposal = refusal or self._choose(entry, candidates, ahead)
            if isinstance(proposal, Proposal):
                if not (session and entry.cold_tokens and self._must_move(entry, proposal)):
                    return proposal
            elif not session or proposal.code != "workers_filtered_out":
                entry.ruled_out = model.pools.targets, candidates._excluded
                return proposal
            session = None  # its worker has no room, or the policy's filters reject it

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

    def _must_move(self, entry: PendingRequest, proposal: Proposal) -> bool:
        """A session whose prompt is cold has nothing on its worker that is worth a wait."""
        is_soft = self.config.session_affinity == "soft"
        return is_soft and (entry.was_held or lowest(proposal.candidates.eviction_harm) >= HARMFUL)

    def _shares(self, request: Request) -> canaries.Shares:
        """Empty if the model has no canary, or if the request has named its worker or its side."""
        shares, asked = self.tallies.shares.get(request.model, {}), request.constraints
        if asked and (asked.pinned_worker is not None or shares.keys() & asked.required_labels):
            return {}
        return shares

    def _session(self, route: Route, now: float) -> Binding | None:
        if not route.request.session or self.config.session_affinity == "off":
            return None
        return self.sessions.get(session_name(route), now - self.config.session_ttl_secs)

    def _narrow(
        self, candidates: Candidates, request: Request, session: Binding | None
    ) -> Refusal | None:
        model, leg, config = candidates._model, candidates.leg, self.config
        shares = None if leg.surveys else self.tallies.shares.get(request.model)
        closed = canaries.closed(model, shares, request) if shares else None
        if refusal := keep_able(candidates, request, closed):
            return refusal
        repeats = leg.tried and not leg.surveys and candidates.target(0).worker.id in leg.tried
        if repeats and not self._may_repeat(request.model):
            return Refusal("retry_budget_exhausted", "Too many requests are being retried.")
        if self.table.open_breakers or self.table.trials:
            avoid(candidates, self.table.open_breakers, "breaker_open")
            on_trial = self.table.on_trial(config.cb_success_threshold, candidates.now)
            avoid(candidates, on_trial, "breaker_half_open")
        if session and config.session_affinity == "hard":
            prefer_target(candidates, session.worker_id, session.rank, "session_elsewhere")
        if shares and self._shares(request):
            # A busy side is waited for, or the shares would not hold under load.
            side = canaries.members(model, shares, canaries.side_of(request, shares))
            candidates._prefer(side[candidates._positions], "other_side")
        if self._limits and not leg.surveys and not shed_overloaded(candidates, self._limits):
            return OVERLOADED
        if session:
            prefer_target(candidates, session.worker_id, session.rank, "session_elsewhere")
        return None

    def _choose(
        self, entry: PendingRequest, candidates: Candidates, ahead: Column | None
    ) -> Proposal | Refusal:
        request, model = entry.route.request, candidates._model
        self.table.refresh_speeds(model, candidates.now)
        in_flight, p2p = self.bookings.in_flight, self.config.p2p_tokens_per_sec
        candidates._overlaps = cached_tokens(
            self.table, model, entry, in_flight, p2p, candidates.now
        )
        if self.replicas:
            ahead = self.replicas.contention.with_unseen_work(model, ahead)
        candidates._waiting_secs = ahead
        chooser = self._chooser(request.model, candidates.leg.role)
        if entry.long_prompt and chooser.policy.spares_caches:
            entry.cold_tokens = self._cold_tokens(entry, entry.long_prompt, candidates)
        if entry.unclassified:
            return chooser.fall_back(candidates)
        return chooser.choose(request, candidates)

    def _cold_tokens(
        self, entry: PendingRequest, long: LongPrompt, candidates: Candidates
    ) -> float:
        """0 unless it is cold, and of a kind that may be held."""
        request = entry.route.request
        if not (request.generates and entry.route.leg.may_be_held):
            return 0.0
        cached = candidates.cached_with_disk
        if request.prompt.shared_runs:
            cached = np.maximum(cached, candidates.cached + candidates.shared_beyond_device)
        newcomers = self.table.contexts[request.model].newcomers
        return newcomers.cold_tokens(long, highest(cached) * long.scale, candidates.now)

    def _may_repeat(self, model: str) -> bool:
        budget = self.config.retry_budget
        allowed = max(_MIN_REPEATS, budget * self.bookings.running[model]) if budget else 0
        return self.bookings.repeating[model] < allowed

    def _chooser(self, model: str, role: Role) -> Chooser:
        if (chooser := self._choosers.get((model, role))) is None:
            name = policy_name(self.config, model, role)
            chooser = Chooser(name, build_policy(self.config, model, role), self.plugin_failures)
            self._choosers[model, role] = chooser
        return chooser


def session_name(route: Route) -> str:
    request = route.request
    name = f"{request.model}\0{route.leg.role}\0{request.session}"
    return f"{request.tenant}\0{name}" if request.tenant else name


def _policy_settings(c: Config) -> tuple[object, ...]:
    return c.policy, c.prefill_policy, c.decode_policy, c.policy_settings, c.models, c.workers
