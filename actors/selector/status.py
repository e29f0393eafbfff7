"""What the selector tells of itself when asked."""

from heapq import nsmallest

from actors.selector.admission.admission import Admission
from actors.selector.loads.table import Table
from actors.selector.loads.targets import Col, TargetState
from actors.selector.pending import PendingRequest
from actors.selector.placement.placement import Placement
from actors.selector.pressure.report import kept_tokens
from actors.selector.service.watch import ServiceWatch
from messages.load import SelectorStatus, WaitingRequest, WorkerLoad

_WAITING_LISTED = 50


def status_of(
    admission: Admission,
    placement: Placement,
    service: ServiceWatch,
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
    # No worker would end a wait for max_concurrent_requests.
    for_workers = () if admission.is_at_limit else admission.queue.by_attempt.values()
    held = admission.cold_queues.by_attempt.values()
    symptoms, pressure = service.survey(for_workers, held, now) if with_workers else ({}, {})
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
        pressure=pressure,
        symptoms=symptoms,
        longest_waiting=_longest(waiting, now, request_id) if with_workers else [],
        cache_holds=dict(admission.cache_holds),
        approximated=dict(placement.approximated),
        workers=_worker_loads(table, now) if with_workers else {},
        sides=placement.tallies.sides(now) if with_workers else [],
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
