"""`warmroute replay`: compares policies in virtual time, or drives a router in real time."""

import argparse
import os
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import trio
from msgspec import Meta
from msgspec.structs import replace
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Column, Table
from rich.text import Text

from actors.selector import check_policies
from messages.config import Config, Count, CountOrZero, Name, Secret, Settings, about
from router.commands import raise_descriptor_limit
from router.config.convert import ConfigError, convert, expand, nearest
from router.config.flags import add_flags, given_flags
from router.config.loader import load_config
from router.config.schema import settings_of
from router.http.client import HttpError
from router.logs import configure_logs
from router.sim.replay.live import LiveReplay
from router.sim.replay.report import render_report
from router.sim.replay.results import HEADINGS, Record, Result, failures, summarise
from router.sim.replay.trace import Row, TraceError, describe_pace, read_trace, seems_in_seconds
from router.sim.replay.virtual import replay_virtual
from router.sim.replay.workloads import WORKLOADS, Workload, generate
from router.sim.settings import EngineSettings

_GENERATED_REQUESTS = 2000
_ENGINE = EngineSettings()
_Factor = Annotated[float, Meta(ge=0.001, le=1000)]
_VIRTUAL_ONLY = ("policies", "config", "block_size", "kv_capacity_tokens")


class ReplaySettings(Settings, frozen=True, kw_only=True):
    trace: Annotated[Name | None, about("A Mooncake-format file, in place of a workload.")] = None
    workload: Annotated[Name, about(f"One of {', '.join(WORKLOADS)}.")] = "conversations"
    requests: Annotated[
        Annotated[int, Meta(gt=0, le=1_000_000)] | None,
        about(f"How many to send; else the whole trace, or {_GENERATED_REQUESTS} generated."),
    ] = None
    skip: Annotated[CountOrZero, about("Rows to skip at the start of the trace.")] = 0
    timestamp_unit: Annotated[
        Literal["ms", "s"] | None, about("Of the trace's timestamps; else milliseconds.")
    ] = None
    speedup: Annotated[_Factor, about("How many times faster the requests arrive.")] = 1
    prompts: Annotated[
        Literal["tokens", "text"], about("Token ids, with KV events; or text, without.")
    ] = "tokens"
    stream: Annotated[bool | None, about("Stream the answers; else as the workload does.")] = None
    seed: Annotated[CountOrZero, about("For the workload and for random choices.")] = 0
    report: Annotated[Name, about("Where to write the HTML report.")] = "replay.html"

    policies: Annotated[
        tuple[Name, ...],
        about("To compare; else fastest, cache_aware, kv_cost, least_load and round_robin."),
    ] = ()
    config: Annotated[Name | None, about("A TOML file whose routing settings apply.")] = None
    workers: Annotated[Annotated[int, Meta(gt=0, le=4096)], about("Simulated engines.")] = 8
    engine_speeds: Annotated[
        tuple[_Factor, ...], about("Their speeds, taken in turn; the reference engine's is 1.")
    ] = ()
    block_size: Annotated[Count, about("Tokens in a KV block.")] = _ENGINE.block_size
    kv_capacity_tokens: Annotated[Count, about("Each one's KV cache.")] = _ENGINE.kv_capacity_tokens

    url: Annotated[Name | None, about("Drive this router in real time instead.")] = None
    model: Annotated[Name | None, about("The model to ask for; else the first it lists.")] = None
    api_key: Annotated[Secret | None, about("Its bearer token.")] = None


_COMPARED = ("fastest", "cache_aware", "kv_cost", "least_load", "round_robin")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, "settings", settings_of(ReplaySettings))


def run(arguments: argparse.Namespace) -> int:
    flags = given_flags(arguments, settings_of(ReplaySettings))
    settings = convert(expand(flags, os.environ), ReplaySettings)
    _check(settings, set(flags))
    configure_logs("error")
    workload = WORKLOADS[settings.workload]
    engines = _engines(settings, workload)
    rows = _rows(settings, workload, sum(engine.speed for engine in engines))
    streamed = workload.streamed if settings.stream is None else settings.stream

    if settings.url:
        replays = {settings.url.rpartition("@")[2]: partial(_live, settings, rows, streamed)}
        where = "in real time"
    else:
        replay = partial(
            replay_virtual, speedup=settings.speedup, streamed=streamed, seed=settings.seed
        )
        replays = {c.policy: partial(replay, rows, c, engines) for c in _configs(settings)}
        where = f"on {len(engines)} simulated engines, in virtual time"

    runs: dict[str, list[Result]] = {name: [] for name in replays}
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as progress:
        bars = {name: progress.add_task(name.replace("[", r"\["), total=len(rows)) for name in runs}
        for name, start in replays.items():

            def record(result: Result, name: str = name) -> None:
                runs[name].append(result)
                progress.advance(bars[name])

            start(record)

    source = Path(settings.trace).name if settings.trace else f"the {settings.workload} workload"
    summary = f"{len(rows)} requests of {source} at {settings.speedup:g}x speed, {where}."
    _print_table(runs, summary)
    Path(settings.report).write_text(render_report(runs, summary), "utf-8", "replace")
    print(f"Report: {settings.report}")
    return 0 if any(not result.error for results in runs.values() for result in results) else 1


def _check(settings: ReplaySettings, given: set[str]) -> None:
    if settings.workload not in WORKLOADS:
        raise ConfigError("workload", "unknown name" + nearest(settings.workload, WORKLOADS))
    unused = dict.fromkeys(_VIRTUAL_ONLY, "has no effect with --url")
    if not settings.url:
        unused = dict.fromkeys(("model", "api_key"), "needs --url")
    if settings.trace:
        unused["workload"] = "cannot go with --trace"
    else:
        unused |= dict.fromkeys(("skip", "timestamp_unit"), "needs --trace")
    for name in sorted(given & unused.keys()):
        raise ConfigError(name, unused[name])
    report = Path(settings.report)
    if report.is_dir() or not os.access(report if report.exists() else report.parent, os.W_OK):
        raise ConfigError("report", f"cannot write {report}")
    if settings.trace and report.exists() and report.samefile(settings.trace):
        raise ConfigError("report", "would overwrite the trace")


def _engines(settings: ReplaySettings, workload: Workload) -> list[EngineSettings]:
    speeds = settings.engine_speeds or workload.engine_speeds
    return [
        EngineSettings(
            speed=speeds[number % len(speeds)],
            block_size=settings.block_size,
            kv_capacity_tokens=settings.kv_capacity_tokens,
            events=settings.prompts == "tokens",
            tokens_per_chunk=16,  # only a policy that tracks output hears of them
        )
        for number in range(settings.workers)
    ]


def _rows(settings: ReplaySettings, workload: Workload, fleet_speed: float) -> list[Row]:
    if not settings.trace:
        requests = settings.requests or _GENERATED_REQUESTS
        return generate(workload, requests, fleet_speed, settings.seed)
    try:
        rows = read_trace(Path(settings.trace), settings.skip, settings.requests)
    except TraceError as error:
        raise ConfigError("", str(error)) from None
    if settings.timestamp_unit == "s":
        rows = [replace(row, timestamp=row.timestamp * 1000) for row in rows]
    print(describe_pace(rows), flush=True)
    if not settings.timestamp_unit and seems_in_seconds(rows):
        print(
            "warning: the timestamps were read as milliseconds, but look like seconds; "
            "say which they are with --timestamp-unit s or --timestamp-unit ms",
            file=sys.stderr,
        )
    return rows


def _configs(settings: ReplaySettings) -> list[Config]:
    path = Path(settings.config) if settings.config else None
    base = load_config(argparse.Namespace(config=path, prefill=[], decode=[]))
    configs = [replace(base, policy=name, models={}) for name in settings.policies or _COMPARED]
    try:
        for config in configs:
            check_policies(config)
    except ValueError as error:
        raise ConfigError("", str(error)) from None
    return configs


def _live(settings: ReplaySettings, rows: list[Row], streamed: bool, record: Record) -> None:
    raise_descriptor_limit()
    replay = LiveReplay(settings.url or "", settings.prompts, streamed, settings.api_key)
    try:
        trio.run(replay.run, rows, record, settings.speedup, settings.model)
    except* HttpError as errors:
        raise OSError(f"url: {errors.exceptions[0]}") from None


def _print_table(runs: dict[str, list[Result]], summary: str) -> None:
    figures = (Column(heading.replace(" ", "\n"), justify="right") for heading in HEADINGS)
    table = Table(Column("Run", overflow="fold"), *figures, box=None, pad_edge=False)
    for name, results in runs.items():
        table.add_row(Text(name), *summarise(results).cells())
    Console().print(Text(f"\n{summary}\nTimes are in seconds.\n"), table, "", soft_wrap=False)
    for name, results in runs.items():
        for line in failures(results):
            print(f"{name}: {line}", file=sys.stderr)
