"""Runs one policy over the candidates, and survives a plugin that misbehaves."""

import math
from collections import Counter
from operator import add
from operator import index as as_index

import numpy as np
import structlog
from msgspec import Struct

from actors.selector.catalogue import parts_of
from actors.selector.placement.candidates import FEW, Candidates, Listed, ListedLoads
from actors.selector.policy import (
    Booking,
    Cheapest,
    Input,
    ListScorer,
    Part,
    Policy,
    Progress,
    least_loaded,
)
from messages.routing import Column, Exclusion, Request

log = structlog.get_logger()


class Choice(Struct):
    candidates: Candidates  # those that passed the filters
    chosen: int | None  # None if none did
    basis: str
    terms: dict[str, Column]
    cost: Column | None
    filtered: tuple[Exclusion, ...] = ()
    listed: tuple[ListedLoads, dict[str, Listed]] | None = None  # has the terms, if it is set
    rule: str | None = None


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
        self._listing: tuple[ListScorer, Cheapest] | None = None
        match parts:
            case [ListScorer() as scorer, Cheapest() as picker] if type(picker) is Cheapest:
                self._listing = scorer, picker

    def choose(self, request: Request, candidates: Candidates) -> Choice:
        try:
            if choice := self._run_listed(request, candidates):
                return choice
            choice = self._run(request, candidates)
        except Exception as error:
            self._failures.record(self.name, error)
            return fall_back(candidates)
        _allow(choice.candidates, (True, True))
        return choice

    def _run_listed(self, request: Request, candidates: Candidates) -> Choice | None:
        """`_run` for the common case, in plain numbers. None if this is not that case."""
        if not self._listing or len(candidates._positions) > FEW or not candidates.leg.books:
            return None
        if request.constraints and request.constraints.preferred_labels:
            return None
        (scorer, picker), loads = self._listing, candidates._listed()
        terms = scorer.score_listed(request, candidates, loads)
        cost, *others = terms.values()
        for term in others:
            cost = tuple(map(add, cost, term))
        chosen = picker.pick_listed(cost, loads.last_chosen)
        return Choice(candidates, chosen, self.name, {}, None, (), (loads, terms))

    def _run(self, request: Request, candidates: Candidates) -> Choice:
        policy, filtered = self.policy, []
        surveys = candidates.leg.surveys
        for part in () if surveys else policy.filters:
            _allow(candidates, self._reads[id(part)])
            keep = part.keep(request, candidates)
            if keep.dtype != np.bool_ or keep.shape != (len(candidates),):
                raise ValueError("a filter must give one boolean for each candidate")
            if not keep.all():
                reason = f"filter:{type(part).__name__}"
                filtered.append(Exclusion(reason, candidates._positions[~keep]))
                candidates = candidates._narrowed(keep)
            if not len(candidates):
                return Choice(candidates, None, self.name, {}, None, tuple(filtered))
        if not policy.scorers and request.constraints and request.constraints.preferred_labels:
            # With no cost to discount, the most preferred are the only candidates.
            weight = _label_weight(request.constraints.preferred_labels, candidates)
            best = weight == weight.max()
            filtered.append(Exclusion("not_preferred", candidates._positions[~best]))
            candidates = candidates._narrowed(best)
        terms: dict[str, Column] = {}
        cost = np.zeros(len(candidates))
        for scorer in policy.scorers:
            _allow(candidates, self._reads[id(scorer)])
            for name, term in scorer.score(request, candidates).items():
                if term.shape != cost.shape or not isinstance(name, str):
                    raise ValueError("a scorer must give named columns, one cost a candidate")
                cost += term
                terms[name] = terms[name] + term if name in terms else term
        if terms and not math.isfinite(cost @ cost):
            raise ValueError("a scorer gave a cost that is not finite")
        if request.constraints and request.constraints.preferred_labels:
            weight = _label_weight(request.constraints.preferred_labels, candidates)
            terms["preference"] = np.abs(cost) * np.expm1(-np.tanh(weight))
            cost += terms["preference"]
        _allow(candidates, self._reads[id(policy.picker)])
        chosen = 0 if surveys else as_index(policy.picker.pick(request, candidates, cost))
        if not 0 <= chosen < len(cost):
            raise ValueError(f"the picker chose {chosen} of {len(cost)} candidates")
        rule = policy.picker._applied_rule
        return Choice(candidates, chosen, self.name, terms, cost, tuple(filtered), None, rule)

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


def fall_back(candidates: Candidates) -> Choice:
    _allow(candidates, (True, True))
    return Choice(candidates, least_loaded(candidates), "plugin_failed", {}, None)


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
