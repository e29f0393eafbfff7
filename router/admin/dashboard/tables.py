"""Sums, filters and pages a survey, so that a browser gets a screenful of any fleet. No I/O."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from heapq import nlargest
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import asdict

from messages.load import SelectorStatus
from messages.supervision import ActorStatus
from router.admin.dashboard.survey import Survey
from router.admin.workers import Standing, view_of

T = TypeVar("T")
Search = Annotated[str, Meta(max_length=256)]
Json = dict[str, Any]

PAGE_SIZE = 10
_POOLS_SHOWN = 12
_MODELS_SHOWN = _WAITING_SHOWN = 6
_RESTARTED_SHOWN = 2  # in a closed group


class View(Struct, frozen=True, kw_only=True):
    """What one browser is looking at."""

    worker_search: Search = ""
    worker_page: int = 0
    actor_search: Search = ""
    actor_kind: Search = ""  # the open group
    actor_page: int = 0


def _page(rows: Sequence[T], number: int) -> tuple[Sequence[T], Json]:
    number = max(0, min(number, (len(rows) - 1) // PAGE_SIZE))
    paging = {"page": number, "size": PAGE_SIZE, "total": len(rows)}
    return rows[number * PAGE_SIZE : (number + 1) * PAGE_SIZE], paging


def _words(standing: Standing) -> str:
    worker, degraded = standing.worker, standing.condition.load.degraded
    labels = " ".join(map("=".join, worker.spec.labels.items()))
    return (
        f"#{worker.id} {worker.url} {standing.status} {worker.role} {worker.facts.framework} "
        f"{' '.join(worker.facts.models)} {labels} {degraded.cause if degraded else ''} "
        f"{'' if worker.subscriber else 'no_feed'}"
    ).lower()


def worker_table(survey: Survey, view: View) -> Json:
    found = survey.workers
    if wanted := view.worker_search.lower().split():
        found = [each for each in found if all(map(_words(each).__contains__, wanted))]
    rows, paging = _page(found, view.worker_page)
    return {"rows": list(map(view_of, rows)), **paging}


def fleet_summary(survey: Survey) -> Json:
    pools: defaultdict[tuple[str, str, str], list[Standing]] = defaultdict(list)
    for each in survey.workers:
        for model in each.worker.facts.models:
            pools[model, each.worker.facts.framework, each.worker.role].append(each)
    shown = sorted(list(pools)[:_POOLS_SHOWN])  # those with trouble were met first
    return {
        "workers": len(survey.workers),
        "available": sum(each.available for each in survey.workers),
        "models": len(survey.fleet.models),
        "hidden_pools": len(pools) - len(shown),
        "pools": [
            {
                **dict(zip(("model", "framework", "role"), pool, strict=True)),
                "statuses": Counter(each.status for each in pools[pool]),
                "in_flight": sum(each.condition.in_flight for each in pools[pool]),
            }
            for pool in shown
        ],
    }


def pressure_summary(selector: SelectorStatus) -> Json:
    pressure = selector.pressure
    pressed = nlargest(_MODELS_SHOWN, sorted(pressure), lambda name: pressure[name].held_requests)
    return {
        "models": [{"model": name, **asdict(pressure[name])} for name in sorted(pressed)],
        "hidden_models": len(pressure) - len(pressed),
        "queued": selector.queued,
        "waiting": selector.longest_waiting[:_WAITING_SHOWN],
    }


class ActorTree:
    """The supervisor's children: the permanent ones singly, and a group for each other kind.

    A worker's row sums those of its actors, which are listed `below` it.
    """

    def __init__(self, actors: Sequence[ActorStatus], rates: Mapping[str, float]) -> None:
        self._rates = rates
        self._singles = [actor for actor in actors if actor.name == actor.kind]
        self._singles.sort(key=lambda actor: (actor.parent is not None, actor.name))
        self._below: defaultdict[str, list[ActorStatus]] = defaultdict(list)
        self._groups: defaultdict[str, list[ActorStatus]] = defaultdict(list)
        for actor in actors:
            if actor.parent not in (None, "supervisor"):
                self._below[actor.parent or ""].append(actor)
            elif actor.name != actor.kind:
                self._groups[actor.kind].append(actor)
        self._sums = {}
        for kind, group in self._groups.items():
            group.sort(key=self._restarted_secs_ago)
            running = [each for actor in group for each in self._running(actor)]
            self._sums[kind] = {"kind": kind, "count": len(group), **self._summed(running)}

    def table(self, view: View) -> Json:
        groups, search = [], view.actor_search.strip().lower()
        for kind, group in sorted(self._groups.items()):
            if search:
                group = [actor for actor in group if search in self._words(actor)]
            rows, paging = _page(group, view.actor_page if kind == view.actor_kind else 0)
            if kind != view.actor_kind:
                rows = rows[:_RESTARTED_SHOWN]
                rows = [a for a in rows if search or self._restarted_secs_ago(a) < math.inf]
            groups.append({**self._sums[kind], **paging, "rows": list(map(self._row, rows))})
        return {"singles": list(map(self._row, self._singles)), "groups": groups}

    def _running(self, actor: ActorStatus) -> list[ActorStatus]:
        return self._below.get(actor.name) or [actor]

    def _restarted_secs_ago(self, actor: ActorStatus) -> float:
        return min((a.uptime_secs for a in self._running(actor) if a.restarts), default=math.inf)

    def _words(self, actor: ActorStatus) -> str:
        names = " ".join(each.name for each in self._running(actor))
        return f"{actor.name} {actor.worker or ''} {names}".lower()

    def _row(self, actor: ActorStatus) -> Json:
        below = self._below.get(actor.name, [])
        sums = self._summed(below) if below else {"rate": self._rates.get(actor.name)}
        return {**asdict(actor), **sums, "below": list(map(self._row, below))}

    def _summed(self, actors: list[ActorStatus]) -> Json:
        rates = (self._rates.get(actor.name, 0) for actor in actors)
        return {
            "restarting": sum(actor.state == "restarting" for actor in actors),
            "restarts": sum(actor.restarts for actor in actors),
            "mailbox": sum(actor.mailbox for actor in actors),
            "rate": sum(rates) if self._rates else None,
        }
