"""What the selector tells of itself when asked."""

from collections import defaultdict
from heapq import nsmallest

from actors.selector.admission.admission import Admission
from actors.selector.admission.cold_queues import ColdQueues
from actors.selector.loads.table import Table
from actors.selector.loads.targets import Col, TargetState
from actors.selector.pending import PendingRequest
from actors.selector.placement.placement import Placement
from actors.selector.pressure.report import kept_tokens, pressure_on
from messages.load import CachePressure, SelectorStatus, WaitingRequest, WorkerLoad

_WAITING_LISTED = 50


def status_of(
    admission: Admission,
    placement: Placement,
    with_workers: bool,
    now: float,
    request_id: str | None,
) -> SelectorStatus:
    table, waiting = placement.table, admission.waiting()
    queued: dict[str, tuple[int, int]] = {}
    for entry in waiting:
        request = entry.route.request
        requests, tokens = queued.get(request.model, (0, 0))
        queued[request.model] = (requests + 1, tokens + request.prompt.tokens)
    return SelectorStatus(
        available_workers=table.available_workers
        or sum(table.targets[worker][0].usable for worker in table.open_breakers),
        serving=not admission.closed and any(m.serving for m in table.models.values()),
        unserved=[name for name, m in table.models.items() if with_workers and not m.serving],
        in_flight=len(placement.bookings.by_attempt)
        - (placement.replicas.in_flight if placement.replicas else 0),
        queued=len(waiting),
        queued_tokens=queued,
        plugin_failures=dict(placement.plugin_failures),
        pressure=_pressure(table, admission.cold_queues, now) if with_workers else {},
        longest_waiting=_longest(waiting, now, request_id) if with_workers else [],
        cache_holds=dict(admission.cache_holds),
        approximated=dict(placement.approximated),
        workers=_worker_loads(table, now) if with_workers else {},
        sides=placement.tallies.sides() if with_workers else [],
        tallies=placement.tallies.workers() if with_workers else {},
    )


def _worker_loads(table: Table, now: float) -> dict[int, WorkerLoad]:
    running = table.columns[Col.REQUESTS].tolist()
    active = table.columns[Col.ACTIVE_TOKENS].tolist()

    def summed(targets: list[TargetState]) -> WorkerLoad:
        rows = slice(targets[0].row, targets[-1].row + 1)
        return WorkerLoad(
            load=targets[0].load,
            available=targets[0].unavailable is None,
            in_flight=int(sum(running[rows])),
            active_tokens=int(sum(active[rows])),
            backlog_secs=max([table.backlog(target, now) for target in targets]),
            kept_tokens=kept_tokens(targets[0]),
        )

    return {worker_id: summed(targets) for worker_id, targets in table.targets.items()}


def _pressure(table: Table, cold_queues: ColdQueues, now: float) -> dict[str, CachePressure]:
    held = defaultdict[str, list[int]](list)
    for entry in cold_queues.by_attempt.values():
        held[entry.route.request.model].append(entry.route.request.prompt.tokens)
    return {
        name: pressure_on(model, table.contexts[name], held[name], now)
        for name, model in table.models.items()
    }


def _longest(
    waiting: list[PendingRequest], now: float, request_id: str | None
) -> list[WaitingRequest]:
    waiting = [entry for entry in waiting if request_id in (None, entry.route.request.id)]
    return [
        WaitingRequest(
            request_id=(request := entry.route.request).id,
            model=request.model,
            session=request.agent.session if request.agent else None,
            prompt_tokens=request.prompt.tokens,
            waited_secs=now - entry.arrived,
            reason=entry.held_for,
            eviction_harm=entry.harm,
        )
        for entry in nsmallest(_WAITING_LISTED, waiting, key=lambda e: (e.arrived, e.route.attempt))
    ]
