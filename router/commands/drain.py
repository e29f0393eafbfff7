"""`warmroute drain`: stops a worker's new requests, and waits until its open ones have gone."""

import argparse
import math
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from urllib.parse import quote

import trio

from messages.admin import WorkerList, WorkerView
from messages.requests import RequestList
from router.commands.admin_port import AdminCallFailed, AdminPort, add_admin_arguments
from router.commands.terminal import counted, print_lines, printable

TIMED_OUT, UNKNOWN_WORKER = 3, 4

_POLL_SECS = 0.2
_PROGRESS_SECS = 1.0
_REQUESTS_NAMED = 10
_OUTAGE_SECS = 30.0  # as while the router restarts


def add_worker_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s WORKER [flags]"
    parser.add_argument("worker", metavar="WORKER", help="The worker's URL, or its id.")
    add_admin_arguments(parser)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_worker_arguments(parser)
    add = parser.add_argument
    add("--move", action="store_true", help="Move its streams to other workers, where possible.")
    add("--timeout", metavar="SECS", type=_seconds, default=1800.0, help="By default, 1800.")
    parser.epilog = (
        f"It exits with 0 once the worker is idle, {TIMED_OUT} at the timeout, {UNKNOWN_WORKER} if "
        f"there is no such worker, and 1 after any other failure. {parser.epilog}"
    )


def run(arguments: argparse.Namespace) -> int:
    return run_on_worker(partial(_drain, AdminPort(arguments), arguments))


def run_on_worker(work: Callable[[], Awaitable[int]]) -> int:
    try:
        return trio.run(work)
    except AdminCallFailed as error:
        if error.code != "worker_not_found":
            raise
        complain(str(error))
        return UNKNOWN_WORKER


def path_of(worker: str) -> str:
    is_id = worker.isascii() and worker.isdigit()
    return f"/workers/{worker}" if is_id else f"/workers?url={quote(worker, errors='replace')}"


def complain(text: str) -> None:
    print(printable(f"warmroute: {text}"), file=sys.stderr)


def _seconds(text: str) -> float:
    try:
        if 0 <= (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("must be a number of seconds")


async def _drain(port: AdminPort, arguments: argparse.Namespace) -> int:
    deadline = trio.current_time() + arguments.timeout
    others = (await port.call("GET", "/workers", WorkerList)).workers
    order = {"moving" if arguments.move else "draining": True}
    worker = await port.call("PATCH", path_of(arguments.worker), WorkerView, order)
    _say(f"{worker.url} gets no new requests.")
    peers = [w for w in others if w.available and w.id != worker.id and w.role == worker.role]
    for model in worker.models:
        if not any(model in peer.models for peer in peers):
            kind = "" if worker.role == "regular" else f"{worker.role} "
            complain(f"warning: no other {kind}worker of {model} is available")
    told, told_at = "", -math.inf
    while not (worker := await _look_at(port, worker.url, deadline)).idle:
        if not worker.draining:
            raise OSError(printable(f"{worker.url} has been resumed meanwhile"))
        awaited, now = _awaited(worker), trio.current_time()
        if now >= deadline:
            complain(f"{worker.url} is not idle after {arguments.timeout:g} s: {awaited}")
            await _name_requests(port, worker.url)
            complain("it stays drained until `warmroute resume`")
            return TIMED_OUT
        if awaited != told and now >= told_at + _PROGRESS_SECS:
            _say(f"{'Moving' if worker.moving else 'Waiting'}: {awaited}.")
            told, told_at = awaited, now
        await trio.sleep(_POLL_SECS)
    _say(f"{worker.url} is idle.")
    return 0


async def _look_at(port: AdminPort, url: str, deadline: float) -> WorkerView:
    """By URL, since another replica may answer, with ids of its own."""
    give_up_at = min(deadline, trio.current_time() + _OUTAGE_SECS)
    while True:
        try:
            return await port.call("GET", path_of(url), WorkerView)
        except AdminCallFailed as error:
            if (error.status or 500) < 500 or trio.current_time() > give_up_at:
                raise
        await trio.sleep(_POLL_SECS)


async def _name_requests(port: AdminPort, url: str) -> None:
    found = await port.call("GET", f"/requests?worker={quote(url)}", RequestList)
    for each in found.requests[:_REQUESTS_NAMED]:
        obstacle = each.moves[-1].obstacle if each.moves else None
        why = f", and cannot move: {obstacle}" if obstacle else ""
        complain(f"request {each.request_id} has run for {each.age_secs:.0f} s{why}")


def _awaited(worker: WorkerView) -> str:
    if worker.in_flight or not worker.idle_unknown:
        return f"{counted(worker.in_flight, 'request')} open"
    return worker.idle_unknown


def _say(line: str) -> None:
    print_lines([line])
    sys.stdout.flush()
