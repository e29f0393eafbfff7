"""`warmroute status`: a running router's workers, queue and actors, from its admin port."""

import argparse
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec
import trio
from msgspec.structs import replace

from actors.findings import cache_pressure
from actors.runtime.snapshots import Published
from messages.admin import ErrorResponse, QueueView, Verdict, WorkerList, WorkerView
from messages.config import Config
from messages.discovery import SourceList, SourceStatus
from messages.remote_index import RemoteIndexStatus
from messages.supervision import ActorStatus, SupervisorStatus
from router.commands.terminal import counted, print_lines, printable, table
from router.config.certificates import load_certificate
from router.config.convert import ConfigError, convert
from router.config.loader import read_toml
from router.config.references import expand
from router.config.workers import HTTP, worker_url
from router.http.client import HttpClient, HttpError
from router.process.listeners import is_loopback, listener_url
from router.storage.admin_token import dashboard_url, read_admin_token
from router.storage.state_folder import state_folder

T = TypeVar("T")

TOKEN_VARIABLE = "WARMROUTE_ADMIN_TOKEN"
EXIT_STATUSES = {"ok": 0, "impaired": 3, "down": 4}

_JSON_VERSION = 1
_UNITS_STATE = "/var/lib/warmroute"
_ANSWER_SECS = 15.0
_WAITING_SHOWN = 10
_MAX_BYTES = 256 * 2**20


class RouterState(SupervisorStatus, frozen=True, kw_only=True):
    """What `--json` prints."""

    verdict: Verdict
    workers: list[WorkerView]
    queue: QueueView
    remote_index: RemoteIndexStatus | None
    discovery: list[SourceStatus]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"The admin token is ${TOKEN_VARIABLE}, else the file's admin_token, else the one that "
        "a router on this host has made."
    )
    add = parser.add_argument
    add("--url", help="The admin port; else the file's, else http://127.0.0.1:30001.")
    add("--config", metavar="FILE", type=Path, help="The router's TOML file.")
    add("--ca-cert-path", metavar="PATH", help="Also trust this CA.")
    add("--json", action="store_true", help="Print JSON.")


def run(arguments: argparse.Namespace) -> int:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token.isprintable():
        raise ConfigError(TOKEN_VARIABLE, "holds a control character")
    config = _admin_settings(arguments.config, has_token=bool(token))
    trusted = arguments.ca_cert_path or config.ca_cert_path or config.tls_cert_path
    config = replace(config, ca_cert_path=trusted)
    load_certificate(Config(ca_cert_path=trusted))
    url = worker_url(arguments.url, "url", HTTP) if arguments.url else _admin_url(config)
    given = token or config.admin_token
    tokens = [given] if given else _made_tokens(config, url)
    state = trio.run(_fetch, config, url, tokens)
    if arguments.json:
        head = {"version": _JSON_VERSION, "status": state.verdict.status}
        print(json.dumps(head | msgspec.to_builtins(state), indent=2))
    else:
        print_lines(_lines(state))
        if tokens and not given and sys.stdout.isatty():  # else the token would reach a log
            print_lines(["", f"Dashboard: {dashboard_url(url, tokens[0])}"])
    return EXIT_STATUSES[state.verdict.status]


def _admin_settings(path: Path | None, has_token: bool) -> Config:
    """Only these: the rest may need the service's secrets, or be what a reload has just refused."""
    names = {"admin_host", "admin_port", "tls_cert_path", "ca_cert_path"}
    if not has_token:
        names.add("admin_token")
    data = read_toml(path) if path else {}
    settings = expand({name: data[name] for name in names & data.keys()}, os.environ)
    with suppress(ConfigError):  # it may name a variable that only the service has
        settings["state_dir"] = expand(data.get("state_dir"), os.environ)
    return convert(settings, Config)


def _made_tokens(config: Config, url: str) -> list[str]:
    """Those that a router on that port may have made, whether a shell or a unit started it."""
    parts = urlsplit(url)
    if not (parts.hostname and parts.port and is_loopback(parts.hostname)):
        return []
    usual = Config(admin_host=parts.hostname, admin_port=parts.port)
    folders = [state_folder(usual), Path(f"{_UNITS_STATE}-{parts.port}")]
    if parts.port == config.admin_port:  # any other port may be another user's program
        folders = [state_folder(config), *folders, Path(_UNITS_STATE)]
    tokens = (read_admin_token(folder) for folder in folders if folder)
    return list(dict.fromkeys(filter(None, tokens)))


def _admin_url(config: Config) -> str:
    return listener_url(config.admin_host, config.admin_port, encrypted=bool(config.tls_cert_path))


async def _fetch(config: Config, url: str, tokens: list[str]) -> RouterState:
    """Leaves the token that was accepted first in `tokens`."""
    client = HttpClient(Published(config))

    async def get(path: str, kind: type[T]) -> T:
        return await _get(client, url + path, tokens, kind)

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


async def _get(client: HttpClient, url: str, tokens: list[str], kind: type[T]) -> T:
    headers = {"connection": "close"} | ({"authorization": f"Bearer {tokens[0]}"} if tokens else {})
    try:
        reply = await client.fetch(
            "GET", url, headers=headers, timeout=_ANSWER_SECS, max_bytes=_MAX_BYTES
        )
        if reply.status == 200:
            return msgspec.json.decode(reply.body, type=kind)
        if reply.status == 401 and len(tokens) > 1:
            del tokens[0]
            return await _get(client, url, tokens, kind)
        problem = msgspec.json.decode(reply.body, type=ErrorResponse).error.message
        if reply.status == 401:
            problem = f"set {TOKEN_VARIABLE} to the admin token, or give --config"
            problem += "; if the router made the token, its log says where that is"
        problem = f"answered {reply.status}: {problem}"
    except HttpError as error:
        problem = str(error)
    except (ValueError, RecursionError):
        problem = f"answered {reply.status}, but not as warmroute's admin port does"
    raise OSError(printable(f"{url}: {problem[:500]}"))


def _lines(state: RouterState) -> Iterator[str]:
    verdict, workers, actors = state.verdict, state.workers, state.actors
    available = sum(worker.available for worker in workers)
    requests = counted(sum(worker.in_flight for worker in workers), "request")
    fleet = counted(len(workers), "worker")
    yield f"{verdict.status}: {available} of {fleet} available, {requests} open"
    if index := state.remote_index:
        yield f"The remote index at {index.url} is {index.state}."
    for finding in verdict.findings:
        if finding.cause == "cache_pressure":  # told with the queue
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
