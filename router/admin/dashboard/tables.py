"""Sums, filters and pages a survey, so that a browser gets a screenful of any fleet. No I/O."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from heapq import nlargest
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import asdict

from messages.load import SelectorStatus
from messages.supervision import ActorStatus, CrashRecord
from router.admin.dashboard.findings import reply_faults
from router.admin.dashboard.survey import RouterSurvey
from router.admin.workers import Standing, view_of

T = TypeVar("T")
Search = Annotated[str, Meta(max_length=256)]
Json = dict[str, Any]

PAGE_SIZE = 10
_POOLS_SHOWN = 12
_MODELS_SHOWN = _WAITING_SHOWN = 6
_CRASHES_SHOWN = 50  # with a traceback, and as many without
_RESTARTED_SHOWN = 2  # in a closed group


class View(Struct, frozen=True, kw_only=True):
    """What one browser is looking at."""

    worker_search: Search = ""
    worker_page: int = 0
    actor_search: Search = ""
    actor_kind: Search = ""  # the open group
    actor_page: int = 0
    notable: bool = False  # list the decisions of slow and failed requests


def _page(rows: Sequence[T], number: int) -> tuple[Sequence[T], Json]:
    number = max(0, min(number, (len(rows) - 1) // PAGE_SIZE))
    paging = {"page": number, "size": PAGE_SIZE, "total": len(rows)}
    return rows[number * PAGE_SIZE : (number + 1) * PAGE_SIZE], paging


def _matching(rows: Sequence[T], search: str, words_of: Callable[[T], str]) -> Sequence[T]:
    """A word that some row has whole must match whole, or `v1` would also find `v10`."""
    if not (wanted := search.lower().split()):
        return rows
    texts = [f" {words_of(row).lower()} " for row in rows]
    for at, word in enumerate(wanted):
        is_id = word.startswith("#") and word[1:].isdigit()
        if is_id or any(f" {word} " in text for text in texts):
            wanted[at] = f" {word} "
    return [
        row for row, text in zip(rows, texts, strict=True) if all(map(text.__contains__, wanted))
    ]


def _words(standing: Standing) -> str:
    worker, load = standing.worker, standing.condition.load
    labels = " ".join(map("=".join, worker.spec.labels.items()))
    return (
        f"#{worker.id} {worker.url} {worker.url.partition('://')[2]} {standing.status} "
        f"{worker.role} {worker.facts.framework} {' '.join(worker.facts.models)} {labels} "
        f"{load.degraded.cause if load.degraded else ''} {' '.join(reply_faults(load))} "
        f"{'' if worker.subscriber else 'no_feed'} {'withdrawn' * worker.withdrawn}"
    )


def _pools_of(standing: Standing) -> list[tuple[str, str, str]]:
    worker = standing.worker
    # Only a pair needs both of its workers to be of one framework.
    framework = "" if worker.role == "regular" else worker.facts.framework
    return [(model, worker.role, framework) for model in worker.facts.models]


def _serves(standing: Standing) -> bool:
    return standing.available and not standing.condition.load.rejects_with


def worker_table(survey: RouterSurvey, view: View) -> Json:
    """A row's `peers` are, by model, the other available workers that could do its work."""
    rows, paging = _page(_matching(survey.workers, view.worker_search, _words), view.worker_page)
    serving = Counter(p for each in survey.workers if _serves(each) for p in _pools_of(each))

    def row(standing: Standing) -> Json:
        peers = {pool[0]: serving[pool] - _serves(standing) for pool in _pools_of(standing)}
        return asdict(view_of(standing)) | {"peers": peers}

    return {"rows": list(map(row, rows)), **paging}


def fleet_summary(survey: RouterSurvey) -> Json:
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
    pressed = nlargest(_MODELS_SHOWN, sorted(pressure), lambda name: pressure[name].workers_needed)
    return {
        "models": [{"model": name, **asdict(pressure[name])} for name in sorted(pressed)],
        "hidden_models": len(pressure) - len(pressed),
        "queued": selector.queued,
        "waiting": selector.longest_waiting[:_WAITING_SHOWN],
    }


def crash_rows(crashes: Sequence[CrashRecord]) -> list[Json]:
    """Oldest first, and without the tracebacks' text."""
    traced = [crash for crash in crashes if crash.traceback][-_CRASHES_SHOWN:]
    others = [crash for crash in crashes if not crash.traceback][-_CRASHES_SHOWN:]
    latest = sorted(traced + others, key=lambda crash: crash.at)
    return [asdict(crash) | {"traceback": bool(crash.traceback)} for crash in latest]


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
        groups, search = [], view.actor_search.strip()
        grouped = [actor for group in self._groups.values() for actor in group] if search else []
        found = {actor.name for actor in _matching(grouped, search, self._words)}
        for kind, group in sorted(self._groups.items()):
            if search:
                group = [actor for actor in group if actor.name in found]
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
        number = f"#{actor.name.partition(':')[2]}" if actor.kind == "worker" else ""
        return f"{actor.name} {number} {actor.worker or ''} {names}"

    def _row(self, actor: ActorStatus) -> Json:
        below = self._below.get(actor.name, [])
        sums = self._summed(below) if below else {"rate": self._rates.get(actor.name)}
        fields = asdict(actor) | {"last_traceback": None}  # a page asks for those that it shows
        return {**fields, **sums, "below": list(map(self._row, below))}

    def _summed(self, actors: list[ActorStatus]) -> Json:
        rates = (self._rates.get(actor.name, 0) for actor in actors)
        return {
            "restarting": sum(actor.state == "restarting" for actor in actors),
            "restarts": sum(actor.restarts for actor in actors),
            "mailbox": sum(actor.mailbox for actor in actors),
            "rate": sum(rates) if self._rates else None,
        }
