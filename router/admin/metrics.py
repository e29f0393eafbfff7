"""/metrics: the gateway's instruments, and what the actors say when asked.

Here workers are counted and summed, since there is no limit to their number.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import islice
from typing import Any, TypeVar, get_args

import trio
from prometheus_client import Metric, generate_latest
from quart import Response, current_app

from messages.address import Address
from messages.admin import WorkerStatus
from messages.cache import IndexStatus, InspectIndex
from messages.cluster import ClusterStatus, ReplicaState
from messages.fleet import Fleet
from messages.load import BreakerState, InspectSelector, Load, SelectorStatus
from messages.processes import MetricFamily
from messages.supervision import InspectSupervisor, SupervisorStatus
from router.admin.api import Admin, AdminApi, inquire
from router.admin.tally_metrics import side_families, worker_families
from router.admin.workers import standing_of
from router.discovery import statuses_of
from router.process.metrics import MAX_SERIES, family, summed

M = TypeVar("M")

api = AdminApi("metrics")

_VERSION = version("warmroute")  # now, since another may be installed later
_FEED_STATES = ("connecting", "syncing", "live", "down")
_HOLD_OUTCOMES = ("room", "budget", "deadline", "refused", "client_left")

# By model: the field of `CachePressure`, and the meaning.
_PRESSURE_GAUGES = {
    "kv_capacity_tokens": ("capacity_tokens", "Room in the available workers' KV caches."),
    "working_set_tokens": ("working_set_tokens", "Running, held, or expected back."),
    "held_requests": ("held_requests", "Cold prompts that wait to spare the caches."),
    "workers_needed": ("workers_needed", "Roughly how many more; negative if some can go."),
}

# Counts that each worker keeps from its own start: its feed's field, if one, and the meaning.
_WORKER_COUNTS = {
    "predicted_cached_tokens": (None, "Cached tokens predicted for replies that gave a figure."),
    "reported_cached_tokens": (None, "Cached tokens that those replies reported."),
    "kv_event_stored_blocks": ("stored_blocks", "Blocks that feeds announced."),
    "kv_event_malformed": ("malformed_events", "Events skipped as malformed."),
    "kv_event_gaps": ("gaps", "Gaps in feeds' sequences."),
}


class FleetTotals:
    """Sums of the workers' counts that never fall, though workers leave and actors restart."""

    def __init__(self) -> None:
        self.totals = dict.fromkeys(_WORKER_COUNTS, 0)
        self._last: dict[str, dict[int, int]] = {}

    def add(self, loads: list[Load]) -> None:
        for name, (of_feed, _) in _WORKER_COUNTS.items():
            last, now = self._last.get(name, {}), {}
            for load in loads:
                count = getattr(load.feed, of_feed, 0) if of_feed else getattr(load, name)
                before, now[load.worker_id] = last.get(load.worker_id, 0), count
                self.totals[name] += count - before if count >= before else count
            self._last[name] = now


@dataclass
class Scrape:
    families: list[MetricFamily]

    def collect(self) -> Iterator[Metric]:
        for each in summed(self.families):
            metric = Metric(each.name, each.meaning, each.kind)
            for sample in each.samples:
                metric.add_sample(*sample)
            yield metric


@api.operation("GET", "/metrics")
async def get_metrics(admin: Admin) -> Response:
    """Prometheus metrics. An actor that does not answer leaves its families out."""
    core, fleet = admin.core, admin.core.fleet.value
    answers: dict[str, Any] = {}

    async def inspect(name: str, address: Address[M], question: Callable[..., M]) -> None:
        answers[name] = await inquire(address, question)

    async with trio.open_nursery() as nursery:
        start = nursery.start_soon
        start(admin.reports.refresh)
        start(inspect, "supervisor", core.supervisor, partial(InspectSupervisor, actors=False))
        start(inspect, "selector", core.selector, partial(InspectSelector, workers=True))
        for model in islice(fleet.models.values(), MAX_SERIES):
            if model.indexer:
                start(inspect, f"indexer:{model.name}", model.indexer.queries, InspectIndex)

    scrape = Scrape([*admin.reports.total().metrics, *_daemon_families(admin, answers)])
    if core.cluster:
        scrape.families += cluster_families(core.cluster.value)
    if answers["supervisor"]:
        scrape.families += _supervisor_families(answers["supervisor"])
    if answers["selector"]:
        totals = current_app.extensions.setdefault("fleet_totals", FleetTotals())
        scrape.families += _selector_families(admin, answers["selector"], fleet, totals)
        scrape.families += _pressure_families(answers["selector"])
        scrape.families += side_families(answers["selector"].sides)
        scrape.families += worker_families(answers["selector"], fleet)
        causes = answers["selector"].approximated  # the gateway has causes of its own
        scrape.families.append(_counter("approximated_requests", "", causes, "cause"))
    scrape.families += _index_families([a for a in answers.values() if isinstance(a, IndexStatus)])
    body = generate_latest(scrape)
    return Response(body, content_type="text/plain; version=0.0.4; charset=utf-8")


_gauge = partial(family, "gauge")
_counter = partial(family, "counter")


def _tally(known: Iterable[str], seen: Iterable[str]) -> dict[str, int]:
    return dict.fromkeys(known, 0) | Counter(seen)


def _daemon_families(admin: Admin, answers: dict[str, Any]) -> Iterator[MetricFamily]:
    yield _gauge("build_info", "The release that is running.", {_VERSION: 1}, "version")
    reload, upgrade = admin.lifecycle.reload_error, admin.lifecycle.upgrade_error
    yield _gauge("reload_failed", "Whether the last reload was refused.", reload is not None)
    yield _gauge("upgrade_failed", "Whether the last upgrade failed.", upgrade is not None)
    answering = {name: float(answer is not None) for name, answer in answers.items()}
    yield _gauge("actor_answering", "Whether the actor answered this scrape.", answering, "actor")
    meaning = "Gateway processes that are serving; 0 if one process does everything."
    yield _gauge("gateway_processes", meaning, len(admin.core.gateway_processes))
    index = admin.core.remote_index  # without one, these have no sample
    in_use: Any = index.value.state == "live" if index else {}
    yield _gauge("remote_index_up", "Whether the remote index is in use.", in_use)
    lacking: Any = index.value.unindexed_workers if index else {}
    yield _gauge("remote_index_lacking_workers", "Workers that it does not cover.", lacking)
    damaged = bool(admin.state and admin.state.problem)
    yield _gauge("state_file_damaged", "Whether a state file was found unusable.", damaged)
    unwritten = bool(admin.state and admin.state.write_error)
    yield _gauge("state_file_unwritten", "Whether the state file's last write failed.", unwritten)
    sources = statuses_of(admin.core.sources)
    up = {each.name: float(each.state == "live") for each in sources}
    yield _gauge("discovery_up", "Whether a source of workers answers.", up, "source")
    listed = {each.name: each.workers for each in sources}
    yield _gauge("discovery_workers", "Workers in a source's last good list.", listed, "source")


def cluster_families(status: ClusterStatus) -> Iterator[MetricFamily]:
    yield _gauge("cluster_store_up", "Whether the store answers.", status.state == "live")
    lag = max((each.lag_secs for each in status.replicas if each.state == "live"), default=0)
    yield _gauge("cluster_max_lag_seconds", "The lag of the slowest live replica.", lag)
    unreadable, unshared = status.unreadable_workers, status.unshared_workers
    yield _gauge("cluster_unreadable_workers", "Records in the store that are skipped.", unreadable)
    yield _gauge("cluster_unshared_workers", "Workers kept back for want of a key.", unshared)
    states = _tally(get_args(ReplicaState), (each.state for each in status.replicas))
    yield _gauge("cluster_replicas", "Replicas.", states, "state")
    events = {e: getattr(status, f"{e}_messages") for e in ("sent", "received", "skipped")}
    yield _counter("cluster_messages", "Messages.", events, "event")


def _supervisor_families(status: SupervisorStatus) -> Iterator[MetricFamily]:
    restarts = {
        (kind, reason): count
        for kind, reasons in status.failures.items()
        for reason, count in reasons.items()
    }
    yield _counter("actor_restarts", "Restarts of actors.", restarts, "kind", "reason")
    yield _counter(
        "kv_event_subscription_failures",
        "Subscribers that crashed, or could not reach or keep their feed.",
        status.failures.get("subscriber", {}),
        "reason",
    )


def _selector_families(
    admin: Admin, status: SelectorStatus, fleet: Fleet, totals: FleetTotals
) -> Iterator[MetricFamily]:
    standings = [standing_of(admin, worker, status.workers) for worker in fleet.workers.values()]
    loads, statuses = [each.condition.load for each in standings], (e.status for e in standings)
    yield _gauge("workers", "Workers.", _tally(get_args(WorkerStatus), statuses), "status")
    yield _gauge("workers_available", "Workers that can take a request.", status.available_workers)
    causes = Counter(load.degraded.cause for load in loads if load.degraded)
    yield _gauge("degraded_workers", "Workers whose feed is not believed.", causes, "cause")
    breakers = _tally(get_args(BreakerState), (load.breaker for load in loads))
    yield _gauge("breakers", "Workers' circuit breakers.", breakers, "state")
    yield _gauge("in_flight_requests", "Requests booked on workers.", status.in_flight)
    yield _gauge("queued_requests", "Requests that wait in the router, held too.", status.queued)
    tokens = {model: tokens for model, (_, tokens) in status.queued_tokens.items()}
    yield _gauge("queued_tokens", "Prompt tokens that wait in the router.", tokens, "model")
    yield _counter("plugin_failures", "Failed calls of plugins.", status.plugin_failures, "plugin")

    feeds = [load.feed for load in loads if load.feed]
    states = _tally(_FEED_STATES, (feed.state for feed in feeds))
    yield _gauge("kv_event_feeds", "KV-event feeds.", states, "state")
    lag = max((feed.lag_secs for feed in feeds), default=0.0)
    yield _gauge("kv_event_max_lag_seconds", "The lag of the slowest feed.", lag)
    totals.add(loads)
    for name, (_, description) in _WORKER_COUNTS.items():
        yield _counter(name, description, totals.totals[name])


def _pressure_families(status: SelectorStatus) -> Iterator[MetricFamily]:
    for name, (attribute, meaning) in _PRESSURE_GAUGES.items():
        values = {model: getattr(each, attribute) for model, each in status.pressure.items()}
        yield _gauge(name, meaning, values, "model")
    ended = dict.fromkeys(_HOLD_OUTCOMES, 0) | status.cache_holds
    yield _counter("cache_holds", "Holds of cold prompts, by how they ended.", ended, "outcome")


def _index_families(indexes: list[IndexStatus]) -> Iterator[MetricFamily]:
    def by_model(name: str) -> dict[str, int]:
        return {index.model: getattr(index, name) for index in indexes}

    blocks = {
        (model, kind): count
        for kind in ("exact", "approximate")
        for model, count in by_model(f"{kind}_blocks").items()
    }
    yield _gauge("index_blocks", "Blocks in the index.", blocks, "model", "kind")
    yield _gauge("index_bytes", "The index's estimated size.", by_model("estimated_bytes"), "model")
    yield _gauge("index_budget_bytes", "The index's budget.", by_model("budget_bytes"), "model")
    applied, shed = by_model("applied_blocks"), by_model("shed_blocks")
    yield _counter("index_applied_blocks", "Block events applied.", applied, "model")
    yield _counter("index_shed_blocks", "Blocks dropped for the budget.", shed, "model")
