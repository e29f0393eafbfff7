"""The sampler: an actor that keeps the charts' points, and surveys the router for those watching.

Asking after every worker and actor takes time from routing, so the larger the fleet, the less
often it is done; and the actors are left alone while no page is open.
"""

import math
import time
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import msgspec
import trio
from msgspec.structs import asdict

from actors.runtime.replies import ask_each
from actors.runtime.snapshots import Published
from messages.admin import Verdict
from messages.cache import IndexStatus, InspectIndex
from messages.history import HistoryTotals, InspectHistory, Recall, Record
from messages.load import InspectSelector, SelectorStatus
from messages.supervision import InspectSupervisor, SupervisorStatus
from router.admin.api import ANSWER_SECS, Admin, inquire
from router.admin.dashboard.canaries import SideTrends
from router.admin.dashboard.findings import JUST_NOW_SECS, LATELY_SECS, verdict
from router.admin.dashboard.relapses import Relapses
from router.admin.dashboard.survey import RouterSurvey, held_requests
from router.admin.dashboard.tables import (
    ActorTree,
    Json,
    crash_rows,
    fleet_summary,
    pressure_summary,
)
from router.admin.dashboard.trends import Trends, gateway_counts
from router.admin.dashboard.usage import usage_summary
from router.admin.explanations import summarise
from router.admin.metrics import FleetTotals
from router.admin.workers import Standing, standing_of
from router.discovery import statuses_of

_TICK_SECS = 1.0
_WATCHED_SECS = 3.0  # after a page last asked
_FAREWELL_SECS, _SENDING_SECS = 2.0, 0.3
_WORKERS_A_SECOND = {True: 800, False: 150}  # surveyed, by whether anyone watches
_INDEXES_ASKED = 256
_DECISIONS_SHOWN = 14
# A drained worker keeps its place, or the next row would slide under the pointer.
_TROUBLE_FIRST = {"unhealthy": 0, "degraded": 1, "pending": 2, "asleep": 3}


@dataclass(frozen=True, eq=False)
class Overview:
    survey: RouterSurvey
    actors: ActorTree
    summary: Json  # the same for every browser


@dataclass(frozen=True)
class Board:
    overview: Overview
    points: msgspec.Raw
    decisions: msgspec.Raw
    notable: msgspec.Raw  # the decisions of slow and failed requests


class Sampler:
    def __init__(self, admin: Admin) -> None:
        self.board = Published[Board | None](None)  # None while nobody watches
        self.inbox = admin.core.sampler
        self._admin = admin
        self._trends = Trends()
        self._totals = FleetTotals()
        self._sides = SideTrends()
        self._relapses = Relapses()
        self._messages: tuple[float, dict[str, int]] = (0.0, {})

    async def run(self) -> None:
        overview, held = None, 0
        watched_at = surveyed_at = plotted_at = -math.inf
        while True:
            hurried = False
            with trio.move_on_at(plotted_at + _TICK_SECS):
                while not hurried:
                    hurried = (await self.inbox.receive()).refresh or overview is None
                    watched_at = trio.current_time()
            for page in self.inbox.pending():
                hurried, watched_at = hurried or page.refresh, trio.current_time()
            now = trio.current_time()
            watched = now < watched_at + _WATCHED_SECS
            pause = len(self._admin.core.fleet.value.workers) / _WORKERS_A_SECOND[watched]
            surveys = hurried or now >= surveyed_at + pause or (watched and overview is None)
            selector: SelectorStatus | None = await inquire(
                self._admin.core.selector, partial(InspectSelector, workers=surveys)
            )
            self._trends.gateway.add(now, gateway_counts(self._admin.reports.total().metrics))
            if surveys:
                surveyed_at, held = now, held_requests(selector) if selector else 0
                await self._count_routing(selector, now)
            if now >= plotted_at + _TICK_SECS:
                plotted_at = now
                if selector:  # `held` is as old as the last survey
                    queued = selector.queued
                    self._trends.plot(time.time(), selector.in_flight, queued, min(held, queued))
                else:
                    self._trends.plot(time.time(), None, None)
            if not watched:
                overview = None
            elif surveys:
                overview = await self._overview(selector)
            self.board.publish(await self._board(overview) if overview else None)
            # However many pages hurry it, it rests for several times as long as it worked.
            await trio.sleep(min(_TICK_SECS / 2, 0.1 + 4 * (trio.current_time() - now)))

    async def bid_farewell(self) -> None:
        """Waits until open pages have been told of the shutdown, or they take it for a crash."""
        with trio.move_on_after(_FAREWELL_SECS), self.board.changes() as changes:
            while board := self.board.value:
                if board.overview.survey.lifecycle.stopping:
                    await trio.sleep(_SENDING_SECS)
                    return
                await changes.receive()

    async def _count_routing(self, selector: SelectorStatus | None, now: float) -> None:
        core = self._admin.core
        models = islice(core.fleet.value.models.values(), _INDEXES_ASKED)
        indexers = {pools.name: pools.indexer.queries for pools in models if pools.indexer}
        indexes: dict[str, IndexStatus] = await ask_each(indexers, InspectIndex, ANSWER_SECS)
        counts: dict[str | float, float] = {
            f"shed:{model}": each.shed_blocks for model, each in indexes.items() if each.shed_blocks
        }
        history: HistoryTotals | None = await inquire(core.historian, InspectHistory)
        if history:
            counts.update(asdict(history).items())
        if selector:
            self._sides.add(now, selector.sides)
            self._totals.add([worker.load for worker in selector.workers.values()])
            counts.update(self._totals.totals.items())
            counts.update((f"plugin:{name}", n) for name, n in selector.plugin_failures.items())
            counts.update((f"approximated:{why}", n) for why, n in selector.approximated.items())
        if core.cluster:
            counts["cluster_skipped"] = core.cluster.value.skipped_messages
        self._trends.routing.add(now, counts)

    async def survey(self, selector: SelectorStatus | None) -> RouterSurvey:
        """It changes nothing, so any task may call it."""
        admin, fleet = self._admin, self._admin.core.fleet.value
        loads = selector.workers if selector else {}
        workers = [standing_of(self._admin, worker, loads) for worker in fleet.workers.values()]
        workers.sort(key=_place_in_table)
        supervisor: SupervisorStatus | None = await inquire(
            admin.core.supervisor, InspectSupervisor
        )
        unready_reason = None if admin.lifecycle.stopping else await admin.unready_reason()
        return RouterSurvey(
            at=time.time(),
            config=admin.core.config.value,
            fleet=fleet,
            workers=workers,
            selector=selector,
            supervisor=supervisor,
            unready_reason=unready_reason,
            lifecycle=replace(admin.lifecycle),
            gateway=admin.reports.total(),
            state_problem=admin.state.problem if admin.state else None,
            state_write_error=admin.state.write_error if admin.state else None,
            sources=statuses_of(admin.core.sources),
            cluster=admin.core.cluster.value if admin.core.cluster else None,
            remote_index=admin.core.remote_index.value if admin.core.remote_index else None,
            late_processes=sorted(admin.reports.late),
            still_failing=bool(self._trends.gateway.growth(JUST_NOW_SECS)[0].get("errors")),
            lately=self._trends.gateway.growth(LATELY_SECS)[0]
            | self._trends.routing.growth(LATELY_SECS)[0],
        )

    def judge(self, survey: RouterSurvey) -> Verdict:
        return verdict(survey, self._relapses, trio.current_time())

    async def _overview(self, selector: SelectorStatus | None) -> Overview:
        survey = await self.survey(selector)
        summary, supervisor = asdict(self.judge(survey)), survey.supervisor
        await trio.lowlevel.checkpoint()
        summary |= {
            "policy": survey.config.policy,
            "fleet": fleet_summary(survey),
            "pressure": pressure_summary(selector) if selector else None,
            "sides": self._sides.rows(),
            "usage": usage_summary(survey.config, survey.gateway.metrics),
            "cluster": survey.cluster,
            "sources": survey.sources,
            "crashes": crash_rows(supervisor.crashes) if supervisor else [],
        }
        await trio.lowlevel.checkpoint()
        rates = self._message_rates(supervisor) if supervisor else {}
        await trio.lowlevel.checkpoint()
        return Overview(survey, ActorTree(supervisor.actors if supervisor else [], rates), summary)

    def _message_rates(self, supervisor: SupervisorStatus) -> dict[str, float]:
        (then, before), now = self._messages, trio.current_time()
        counts = {actor.name: actor.messages for actor in supervisor.actors}
        self._messages = now, counts
        return {
            name: max(0, count - before[name]) / (now - then)
            for name, count in counts.items()
            if name in before
        }

    async def _board(self, overview: Overview) -> Board:
        points = msgspec.Raw(msgspec.json.encode(list(self._trends.points)))
        return Board(overview, points, await self._decisions(False), await self._decisions(True))

    async def _decisions(self, notable: bool) -> msgspec.Raw:
        question = partial(Recall, limit=_DECISIONS_SHOWN, notable=notable)
        records: list[Record] | None = await inquire(self._admin.core.historian, question)
        return msgspec.Raw(msgspec.json.encode(list(map(summarise, records or ()))))


def _place_in_table(standing: Standing) -> tuple[int, int]:
    usual = len(_TROUBLE_FIRST) + (not standing.condition.load.rejects_with)
    return _TROUBLE_FIRST.get(standing.status, usual), standing.worker.id
