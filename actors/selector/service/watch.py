"""Follows each model's symptoms and demand, and tells them when asked."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from actors.selector.loads.bookings import Bookings
from actors.selector.loads.model_rows import ModelRows
from actors.selector.loads.table import Table
from actors.selector.loads.targets import TargetState
from actors.selector.pending import PendingRequest
from actors.selector.pressure.report import CacheUse, cache_use
from actors.selector.service.demand import Demand
from actors.selector.service.symptoms import SymptomWatch
from messages.load import CachePressure
from messages.routing import UNSENT, Finished, FirstToken
from messages.service import Symptoms


class ServiceWatch:
    def __init__(self, table: Table, bookings: Bookings) -> None:
        self._table, self._bookings = table, bookings
        self._watches: dict[str, SymptomWatch] = {}  # by model
        self._demands: dict[tuple[str, str], Demand] = {}  # by model and role

    def follow_fleet(self) -> None:
        models = self._table.models
        self._watches = {name: self._watches.get(name) or SymptomWatch(name) for name in models}
        self._demands = {pool: each for pool, each in self._demands.items() if pool[0] in models}

    def first_token(self, token: FirstToken) -> None:
        """Before the bookings hear of it."""
        booking = self._bookings.by_attempt.get(token.attempt)
        if not booking or booking.asked_at is None or not booking.awaits_token:
            return
        if watch := self._watches.get(booking.booked.model):
            watch.first_token(booking, booking.asked_at, token.at)

    def ended(self, end: Finished) -> None:
        """Likewise."""
        booking = self._bookings.by_attempt.get(end.attempt)
        if not booking or booking.asked_at is None or end.reply == UNSENT:
            return
        booked = booking.booked
        if watch := self._watches.get(booked.model):
            watch.ended(booking, end, self._table.models[booked.model].pools.indexer is not None)
            if end.outcome == "cancelled" and (booking.awaits_token or not booked.streamed):
                watch.given_up(booked.streamed, booked.work, end.at - booking.asked_at, end.at)
            elif end.silent_secs:
                watch.stalled(end, booking.target.worker.url)

    def left_queue(self, entry: PendingRequest, now: float) -> None:
        request, asked_at = entry.route.request, entry.route.request.asked_at
        if asked_at is not None and (watch := self._watches.get(request.model)):
            watch.given_up(request.streamed, entry.prefill_secs, now - asked_at, now)

    def turned_away(self, entry: PendingRequest) -> None:
        if demand := self._demands.get(entry.pool):
            demand.turned_away += 1

    def survey(
        self, queued: Iterable[PendingRequest], held: Iterable[PendingRequest], now: float
    ) -> tuple[dict[str, Symptoms], dict[str, CachePressure]]:
        """Both by model. The demand is sampled here, since somebody asks every few seconds."""
        by_pool, held_tokens = Counter(e.pool for e in queued), defaultdict[str, list[int]](list)
        for entry in held:
            held_tokens[entry.route.request.model].append(entry.route.request.prompt.tokens)
        symptoms, pressure = {}, {}
        for name, model in self._table.models.items():
            pools = self._sample(name, model, by_pool, now)
            demands, bookings = [demand for demand, _ in pools], self._bookings.by_attempt
            found = self._watches[name].judge(model.targets, bookings, demands, now)
            caches = cache_use(self._table, model, held_tokens[name], now)
            symptoms[name], pressure[name] = (
                found,
                CachePressure(
                    capacity_tokens=caches.capacity,
                    working_set_tokens=round(caches.working_set),
                    held_requests=len(held_tokens[name]),
                    workers_needed=_workers_needed(pools, caches, found, now),
                ),
            )
        return symptoms, pressure

    def _sample(
        self, name: str, model: ModelRows, queued: Counter[tuple[str, str]], now: float
    ) -> list[tuple[Demand, list[TargetState]]]:
        by_role = defaultdict[str, list[TargetState]](list)
        for target in model.targets:
            if target.unavailable is None:
                by_role[target.worker.role].append(target)
        for role, targets in by_role.items():
            demand = self._demands.setdefault((name, role), Demand(now))
            demand.sample(self._table, targets, queued[name, role], now)
        return [(self._demands[name, role], targets) for role, targets in by_role.items()]


def _workers_needed(
    pools: Sequence[tuple[Demand, list[TargetState]]], caches: CacheUse, found: Symptoms, now: float
) -> int:
    """A worker is spare only if neither its compute nor its cache is needed, and all is well."""
    compute = [math.ceil(each.workers_needed(ts, bool(found.late), now)) for each, ts in pools]
    for_caches = math.ceil(caches.workers_needed(is_thrashing=bool(found.lost_hits)))
    if (lacking := max(sum(n for n in compute if n > 0), for_caches)) > 0:
        return lacking
    is_well = not (found.unanswered or found.abandoned or found.lost_hits)
    return max(sum(compute), for_caches) if is_well else 0
