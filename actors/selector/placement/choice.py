"""Runs one policy over the candidates, and survives a plugin that misbehaves."""

import math
from collections import Counter
from collections.abc import Mapping
from operator import index as as_index

import numpy as np
import structlog

from actors.selector.catalogue import parts_of
from actors.selector.loads.reference_time import prefill_secs
from actors.selector.loads.targets import TargetState
from actors.selector.placement.candidates import Candidates
from actors.selector.policy import (
    Booking,
    Input,
    Part,
    Policy,
    Progress,
    least_loaded,
)
from messages.routing import Column, Refusal, Request

_EVERYTHING = True, True  # loads and caches

log = structlog.get_logger()


class Proposal:
    """Where a request would go now, and why."""

    basis = "plugin_failed"  # or else the policy's name
    terms: Mapping[str, Column] = {}
    cost: Column | None = None
    rule: str | None = None

    def __init__(self, chooser: "Chooser", candidates: Candidates, chosen: int) -> None:
        self.chooser = chooser
        self.candidates = candidates
        self.chosen = chosen  # among the candidates
        self.position: int = candidates._positions.item(chosen)  # among the model's targets
        self.target: TargetState = candidates._model.targets[self.position]

    @property
    def work(self) -> float:
        """The prefill that is left to do there, at a slowness of 1."""
        cached = self.candidates._overlaps
        held = cached.disk.item(self.position)
        if cached.transfers:
            held += cached.transfers.tokens.item(self.position)
        shape = self.candidates._table.shape(self.target)
        return prefill_secs(self.candidates._entry.route.request.prompt.tokens, held, shape)

    def by_cost(self, dearer_by: float = math.inf) -> list[int]:
        """The candidates that cost at most so much more than the chosen one, cheapest first."""
        cost = self.candidates._zeros if self.cost is None else self.cost
        order = cost.argsort(kind="stable")
        return list(order[cost[order] <= cost.item(self.chosen) + dearer_by].tolist())

    def moved_to(self, chosen: int) -> "Proposal":
        """The same, but for another of the candidates."""
        moved = Proposal(self.chooser, self.candidates, chosen)
        moved.basis, moved.terms, moved.cost = self.basis, self.terms, self.cost
        return moved


class PluginFailures(Counter[str]):
    def record(self, name: str, error: Exception) -> None:
        self[name] += 1
        if self[name].bit_count() == 1:  # the 1st, 2nd, 4th...: it may fail on every request
            log.error("plugin failed", plugin=name, failures=self[name], exc_info=error)


class Chooser:
    """One model and role's instance of a policy."""

    def __init__(self, name: str, policy: Policy, failures: PluginFailures) -> None:
        self.name = name
        self.policy = policy
        self._failures = failures
        parts = parts_of(policy)
        self._reads = {
            id(part): (Input.LOAD in part.inputs, Input.CACHE in part.inputs) for part in parts
        }
        self._listeners = [part for part in parts if _listens(part)]

    def choose(self, request: Request, candidates: Candidates) -> Proposal | Refusal:
        eligible = candidates._positions, candidates._excluded
        try:
            proposal = self._run(request, candidates)
        except Exception as error:
            self._failures.record(self.name, error)
            candidates._become(*eligible)
            return self.fall_back(candidates)
        _allow(candidates, _EVERYTHING)
        return proposal

    def fall_back(self, candidates: Candidates) -> Proposal:
        _allow(candidates, _EVERYTHING)
        return Proposal(self, candidates, least_loaded(candidates))

    def _run(self, request: Request, candidates: Candidates) -> Proposal | Refusal:
        policy, surveys = self.policy, candidates.leg.surveys
        if policy.filters and not surveys and not self._filter(request, candidates):
            return Refusal("workers_filtered_out", f"{self.name}'s filters left no worker.")
        preferred = request.constraints.preferred_labels if request.constraints else None
        if preferred and not policy.scorers:
            # With no cost to discount, the most preferred are the only candidates.
            weight = _label_weight(preferred, candidates)
            candidates._keep(weight == weight.max(), "not_preferred")
        terms, cost = self._score(request, candidates)
        if preferred:
            weight = _label_weight(preferred, candidates)
            terms["preference"] = np.abs(cost) * np.expm1(-np.tanh(weight))
            cost += terms["preference"]
        _allow(candidates, self._reads[id(policy.picker)])
        chosen = 0 if surveys else as_index(policy.picker.pick(request, candidates, cost))
        if not 0 <= chosen < len(cost):
            raise ValueError(f"the picker chose {chosen} of {len(cost)} candidates")
        proposal = Proposal(self, candidates, chosen)
        proposal.basis, proposal.rule = self.name, policy.picker._applied_rule
        proposal.terms, proposal.cost = terms, cost
        return proposal

    def _filter(self, request: Request, candidates: Candidates) -> bool:
        """False if no candidate is left."""
        for part in self.policy.filters:
            _allow(candidates, self._reads[id(part)])
            keep = part.keep(request, candidates)
            if keep.dtype != np.bool_ or keep.shape != (len(candidates),):
                raise ValueError("a filter must give one boolean for each candidate")
            if not candidates._keep(keep, f"filter:{type(part).__name__}"):
                return False
        return True

    def _score(self, request: Request, candidates: Candidates) -> tuple[dict[str, Column], Column]:
        """The terms of the cost, and their sum."""
        terms: dict[str, Column] = {}
        cost = np.zeros(shape := candidates._positions.shape)
        for scorer in self.policy.scorers:
            _allow(candidates, self._reads[id(scorer)])
            for name, term in scorer.score(request, candidates).items():
                if term.shape != shape or not isinstance(name, str):
                    raise ValueError("a scorer must give named columns, one cost a candidate")
                cost += term
                terms[name] = terms[name] + term if name in terms else term
        if terms and not math.isfinite(cost.dot(cost)):
            raise ValueError("a scorer gave a cost that is not finite")
        return terms, cost

    def booked(self, request: Request, booking: Booking) -> None:
        self._tell("booked", request, booking)

    def progressed(self, progress: Progress) -> None:
        self._tell("progressed", progress)

    def released(self, attempt: int) -> None:
        self._tell("released", attempt)

    def _tell(self, event: str, *details: object) -> None:
        for part in self._listeners:
            try:
                getattr(part, event)(*details)
            except Exception as error:
                self._failures.record(self.name, error)


def _listens(part: Part) -> bool:
    events = ("booked", "progressed", "released")
    return any(getattr(type(part), event) is not getattr(Part, event) for event in events)


def _label_weight(preferred: dict[str, float], candidates: Candidates) -> Column:
    weights = np.zeros(len(candidates))
    for label, weight in preferred.items():
        weights += weight * candidates.labelled(label)
    return weights


def _allow(candidates: Candidates, reads: tuple[bool, bool]) -> None:
    candidates._reads_load, candidates._reads_cache = reads
