"""Sums, filters and pages a survey, so that a browser gets a screenful of any fleet. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import asdict

from messages.supervision import ActorStatus
from router.admin.dashboard.survey import Standing, Survey
from router.admin.workers import view_of

T = TypeVar("T")
Search = Annotated[str, Meta(max_length=256)]
Json = dict[str, Any]

PAGE_SIZE = 10
_POOLS_SHOWN = 12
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
    return {"rows": [view_of(row.worker, row.condition) for row in rows], **paging}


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


class ActorTree:
    """The supervisor's own children one by one, and their children in a group for each kind."""

    def __init__(self, actors: Sequence[ActorStatus], rates: Mapping[str, float]) -> None:
        self._rates = rates
        self._singles = [actor for actor in actors if actor.parent in (None, "supervisor")]
        self._groups: defaultdict[str, list[ActorStatus]] = defaultdict(list)
        for actor in actors:
            if actor.parent not in (None, "supervisor"):
                self._groups[actor.kind].append(actor)
        parents = {group[0].parent for group in self._groups.values()}
        self._singles.sort(key=lambda a: (a.parent is not None, a.name in parents, a.name))
        for group in self._groups.values():
            group.sort(key=lambda actor: actor.uptime_secs if actor.restarts else float("inf"))
        self._sums = {kind: self._summed(group) for kind, group in self._groups.items()}

    def table(self, view: View) -> Json:
        groups, search = [], view.actor_search.strip().lower()
        for kind, group in sorted(self._groups.items()):
            if search:
                group = [a for a in group if search in f"{a.name} {a.worker or ''}".lower()]
            rows, paging = _page(group, view.actor_page if kind == view.actor_kind else 0)
            if kind != view.actor_kind:
                rows = [actor for actor in rows[:_RESTARTED_SHOWN] if search or actor.restarts]
            groups.append({**self._sums[kind], **paging, "rows": list(map(self._row, rows))})
        return {"singles": list(map(self._row, self._singles)), "groups": groups}

    def _row(self, actor: ActorStatus) -> Json:
        return {**asdict(actor), "rate": self._rates.get(actor.name)}

    def _summed(self, group: list[ActorStatus]) -> Json:
        return {
            "kind": group[0].kind,
            "parent": group[0].parent,
            "count": len(group),
            "restarting": sum(actor.state == "restarting" for actor in group),
            "restarts": sum(actor.restarts for actor in group),
            "mailbox": sum(actor.mailbox for actor in group),
            "rate": sum(self._rates.get(actor.name, 0) for actor in group) if self._rates else None,
        }
