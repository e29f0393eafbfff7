"""`warmroute status`: a running router's workers, queue and actors, from its admin port."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator
from typing import TypeVar

import msgspec
import trio

from actors.findings import cache_pressure
from messages.admin import QueueView, Verdict, WorkerList, WorkerView
from messages.discovery import SourceList, SourceStatus
from messages.remote_index import RemoteIndexStatus
from messages.supervision import ActorStatus, SupervisorStatus
from router.commands.admin_port import AdminPort, add_admin_arguments
from router.commands.terminal import counted, print_lines, table
from router.storage.admin_token import dashboard_url

T = TypeVar("T")

EXIT_STATUSES = {"ok": 0, "impaired": 3, "down": 4}

_JSON_VERSION = 1
_WAITING_SHOWN = 10


class RouterState(SupervisorStatus, frozen=True, kw_only=True):
    """What `--json` prints."""

    verdict: Verdict
    workers: list[WorkerView]
    queue: QueueView
    remote_index: RemoteIndexStatus | None
    discovery: list[SourceStatus]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_admin_arguments(parser)
    parser.add_argument("--json", action="store_true", help="Print JSON.")


def run(arguments: argparse.Namespace) -> int:
    port = AdminPort(arguments)
    state = trio.run(_fetch, port)
    if arguments.json:
        head = {"version": _JSON_VERSION, "status": state.verdict.status}
        print(json.dumps(head | msgspec.to_builtins(state), indent=2))
    else:
        print_lines(_lines(state))
        if port.made_token and sys.stdout.isatty():  # else the token would reach a log
            print_lines(["", f"Dashboard: {dashboard_url(port.url, port.made_token)}"])
    return EXIT_STATUSES[state.verdict.status]


async def _fetch(port: AdminPort) -> RouterState:
    async def get(path: str, kind: type[T]) -> T:
        return await port.call("GET", path, kind)

    fleet, tree = await get("/workers", WorkerList), await get("/supervisor", SupervisorStatus)
    has_index = any(actor.kind == "remote_index" for actor in tree.actors)
    return RouterState(
        **msgspec.structs.asdict(tree),
        workers=fleet.workers,
        queue=await get("/queue", QueueView),
        verdict=await get("/status", Verdict),
        remote_index=await get("/remote_index", RemoteIndexStatus) if has_index else None,
        discovery=(await get("/discovery", SourceList)).sources,
    )


def _lines(state: RouterState) -> Iterator[str]:
    verdict, workers, actors = state.verdict, state.workers, state.actors
    available = sum(worker.available for worker in workers)
    requests = counted(sum(worker.in_flight for worker in workers), "request")
    fleet = counted(len(workers), "worker")
    yield f"{verdict.status}: {available} of {fleet} available, {requests} open"
    if index := state.remote_index:
        yield f"The remote index at {index.url} is {index.state}."
    is_holding = any(each.held_requests for each in state.queue.pressure.values())
    for finding in verdict.findings:
        if finding.cause == "cache_pressure" and is_holding:  # told with the queue
            continue
        yield f"{finding.title}: {finding.detail}"
        if finding.remedy:
            yield f"  {finding.remedy}"
    yield ""
    headings = "ID URL STATUS ROLE MODELS OPEN KV CAPACITY KEPT FEED BREAKER PREDICTED REPORTED"
    yield from table(headings.split(), map(_worker_row, workers))
    yield ""
    if sources := state.discovery:
        rows = ((each.name, each.origin, each.place, each.state, each.workers) for each in sources)
        yield from table(["SOURCE", "KIND", "PLACE", "STATE", "WORKERS"], rows)
        yield ""
    if state.queue.pressure:
        yield from _queue_lines(state.queue)
    kinds: dict[str, list[ActorStatus]] = {}
    for actor in actors:
        kinds.setdefault(actor.kind, []).append(actor)
    headings = "ACTORS RUNNING RESTARTS MAILBOX LAST-ERROR"
    yield from table(headings.split(), (_actors_row(*kind) for kind in kinds.items()))


def _queue_lines(queue: QueueView) -> Iterator[str]:
    models = (
        (
            name,
            each.working_set_tokens,
            each.capacity_tokens or None,
            each.held_requests,
            each.workers_needed,
        )
        for name, each in queue.pressure.items()
    )
    yield from table(["MODEL", "WORKING-SET", "CAPACITY", "HELD", "WORKERS-NEEDED"], models)
    for name, pressure in queue.pressure.items():
        if finding := cache_pressure(name, pressure):  # the verdict has it only after a long wait
            yield f"{finding.title}. {finding.detail}"
            yield f"  {finding.remedy}"
    yield ""
    waiting = [
        (
            each.request_id,
            each.model,
            each.session,
            each.prompt_tokens,
            f"{each.waited_secs:.1f}s",
            each.reason,
        )
        for each in queue.longest_waiting[:_WAITING_SHOWN]
    ]
    if waiting:
        yield from table(["WAITING", "MODEL", "SESSION", "TOKENS", "WAITED", "REASON"], waiting)
        if queue.queued > len(waiting):
            yield f"And {queue.queued - len(waiting)} more."
        yield ""


def _worker_row(worker: WorkerView) -> tuple[object, ...]:
    usage = max((rank.kv_usage for rank in worker.reported_load), default=None)
    return (
        *(worker.id, worker.url, worker.status, worker.role, ",".join(worker.models) or None),
        *(worker.in_flight, None if usage is None else f"{usage:.0%}"),
        *(worker.kv_capacity_tokens, worker.kept_tokens),
        *(worker.feed.state if worker.feed else None, worker.breaker),
        *(worker.predicted_cached_tokens, worker.reported_cached_tokens),
    )


def _actors_row(kind: str, actors: list[ActorStatus]) -> tuple[object, ...]:
    states = Counter(actor.state for actor in actors)
    failed = (actor for actor in actors if actor.last_error)
    latest = min(failed, key=lambda actor: actor.uptime_secs, default=None)
    return (
        *(kind, f"{states['running']}/{len(actors)}", sum(actor.restarts for actor in actors)),
        max(actor.mailbox for actor in actors),
        f"{latest.name}: {latest.last_error}" if latest else None,
    )
