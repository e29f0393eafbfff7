"""`warmroute replay`: compares policies in virtual time, or drives a router in real time."""

import argparse
import os
import sys
from collections.abc import Awaitable, Callable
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
from messages.config import (
    Config,
    Count,
    CountOrZero,
    Name,
    NonNegative,
    Positive,
    Secret,
    Settings,
    about,
)
from router.commands import raise_descriptor_limit
from router.config.convert import ConfigError, convert, nearest
from router.config.flags import add_flags, given_flags
from router.config.loader import load_config
from router.config.references import expand
from router.config.schema import settings_of
from router.http.client import HttpError
from router.process.logs import configure_logs
from router.sim.replay.agents import ClosedLoop
from router.sim.replay.live import LiveReplay, PromptForm
from router.sim.replay.report import render_agent_report, render_report
from router.sim.replay.results import (
    AGENT_HEADINGS,
    AGENT_LEGEND,
    HEADINGS,
    AgentSummary,
    Record,
    Result,
    failures,
    summarise,
    summarise_agents,
)
from router.sim.replay.trace import (
    TraceError,
    TraceRow,
    describe_pace,
    is_brief_flood,
    is_dated_in_seconds,
    read_sessions,
    read_trace,
)
from router.sim.replay.virtual import replay_agents, replay_virtual
from router.sim.replay.workloads import WORKLOADS, Workload, generate, generate_sessions
from router.sim.settings import EngineSettings

_GENERATED_REQUESTS = 2000
_ENGINE = EngineSettings()
_Factor = Annotated[float, Meta(ge=0.001, le=1000)]
_VIRTUAL_ONLY = (
    "policies",
    "config",
    "cache_wait_secs",
    "block_size",
    "kv_capacity_tokens",
    "host_capacity_tokens",
    "p2p_tokens_per_sec",
    "attention_cost",
    "decode_cost",
)
_OPEN_LOOP_ONLY = ("workload", "requests", "skip", "timestamp_unit")
_AGENTS_ONLY = ("run_secs", "warmup_secs", "session_header")


class ReplaySettings(Settings, frozen=True, kw_only=True):
    trace: Annotated[
        Name | None, about("A file of requests or sessions, in place of a workload.")
    ] = None
    workload: Annotated[Name, about(f"One of {', '.join(WORKLOADS)}.")] = "conversations"
    requests: Annotated[
        Annotated[int, Meta(gt=0, le=1_000_000)] | None,
        about(f"How many to send; else the whole trace, or {_GENERATED_REQUESTS} generated."),
    ] = None
    recorded_model: Annotated[
        Name | None, about("Whose requests to take, from a recorded trace of several models.")
    ] = None
    skip: Annotated[CountOrZero, about("Rows to skip at the start of the trace.")] = 0
    timestamp_unit: Annotated[
        Literal["ms", "s"] | None, about("The unit of the trace's timestamps; else ms.")
    ] = None
    speedup: Annotated[
        _Factor, about("How many times faster requests arrive, or agents' time passes.")
    ] = 1
    prompts: Annotated[
        Literal["tokens", "text"], about("Token ids, with KV events; or text, without.")
    ] = "tokens"
    stream: Annotated[bool | None, about("Stream the answers; else as the workload does.")] = None
    seed: Annotated[CountOrZero, about("For the workload and for random choices.")] = 0
    report: Annotated[Name, about("Where to write the HTML report.")] = "replay.html"

    agents: Annotated[
        tuple[Annotated[int, Meta(gt=0, le=10_000)], ...],
        about("Replay sessions in a closed loop, once with each of these numbers of agents."),
    ] = ()
    run_secs: Annotated[Positive, about("How long the agents run.")] = 1500
    warmup_secs: Annotated[NonNegative, about("Turns that end before this are not counted.")] = 400

    policies: Annotated[
        tuple[Name, ...],
        about("Compare these; else fastest, cache_aware, kv_cost, least_load and round_robin."),
    ] = ()
    config: Annotated[Name | None, about("A TOML file whose routing settings apply.")] = None
    cache_wait_secs: Annotated[
        NonNegative | None, about("The longest that a cold prompt is held; overrides that file.")
    ] = None
    workers: Annotated[Annotated[int, Meta(gt=0, le=4096)], about("Simulated engines.")] = 8
    engine_speeds: Annotated[
        tuple[_Factor, ...], about("The engines' speeds, in turn; the reference engine's is 1.")
    ] = ()
    block_size: Annotated[Count, about("Tokens in a KV block.")] = _ENGINE.block_size
    kv_capacity_tokens: Annotated[Count, about("The tokens in each engine's KV cache.")] = (
        _ENGINE.kv_capacity_tokens
    )
    host_capacity_tokens: Annotated[
        CountOrZero, about("The tokens in each engine's host tier.")
    ] = 0
    p2p_tokens_per_sec: Annotated[
        Annotated[float, Meta(ge=1, le=1e12)] | None,
        about("Turns on transfer hints; the engines copy from each other at this rate."),
    ] = None
    attention_cost: Annotated[_Factor, about("Scales the cost of attention in their prefill.")] = 1
    decode_cost: Annotated[_Factor, about("Scales the cost of their decoding steps.")] = 1

    url: Annotated[Name | None, about("Drive this router in real time instead.")] = None
    model: Annotated[Name | None, about("The model to ask for; else the first it lists.")] = None
    api_key: Annotated[Secret | None, about("The key to present to that router.")] = None
    session_header: Annotated[Name | None, about("A header for each agent's session id.")] = None


_COMPARED = ("fastest", "cache_aware", "kv_cost", "least_load", "round_robin")
_Replay = Callable[[Record], None]
_Runs = dict[str, list[Result]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, "settings", settings_of(ReplaySettings))


def run(arguments: argparse.Namespace) -> int:
    flags = given_flags(arguments, settings_of(ReplaySettings))
    settings = convert(expand(flags, os.environ), ReplaySettings)
    _check(settings, set(flags))
    configure_logs("error")
    workload = WORKLOADS[settings.workload]
    engines = _engines(settings, workload)
    streamed = workload.streamed if settings.stream is None else settings.stream
    try:
        page, runs = (_closed_loop if settings.agents else _open_loop)(settings, engines, streamed)
    except TraceError as error:
        raise ConfigError("", str(error)) from None
    for line in _failures(runs):
        print(line, file=sys.stderr)
    Path(settings.report).write_text(page, "utf-8", "replace")
    print(f"Report: {settings.report}")
    return 0 if any(not result.error for results in runs.values() for result in results) else 1


def _open_loop(
    settings: ReplaySettings, engines: list[EngineSettings], streamed: bool
) -> tuple[str, _Runs]:
    rows = _rows(settings, WORKLOADS[settings.workload], sum(engine.speed for engine in engines))
    replays: dict[str, _Replay]
    if settings.url:
        live = LiveReplay(settings.url, settings.prompts, streamed, settings.api_key)
        drive = partial(live.run, rows, speedup=settings.speedup, model=settings.model)
        replays = {_shown(settings.url): partial(_in_real_time, drive)}
    else:
        replay = partial(
            replay_virtual, speedup=settings.speedup, streamed=streamed, seed=settings.seed
        )
        replays = {c.policy: partial(replay, rows, c, engines) for c in _configs(settings)}
    runs = _run_all(replays, len(rows), len)

    summary = f"{len(rows)} requests of {_setting(settings, f'the {settings.workload} workload')}"
    cells = [[name, *summarise(results).cells()] for name, results in runs.items()]
    _print_table(f"{summary}\nTimes are in seconds.", HEADINGS, cells)
    return render_report(runs, summary), runs


def _closed_loop(
    settings: ReplaySettings, engines: list[EngineSettings], streamed: bool
) -> tuple[str, _Runs]:
    trace, seed = settings.trace, settings.seed
    sessions = (
        read_sessions(Path(trace), settings.recorded_model) if trace else generate_sessions(seed)
    )
    loop = ClosedLoop(sessions, 0, settings.run_secs, settings.warmup_secs, settings.speedup, seed)
    configs = [] if settings.url else _configs(settings)
    replays: dict[tuple[str, int], _Replay] = {}
    for agents in sorted(set(settings.agents)):
        loop = loop._replace(agents=agents)
        if settings.url:
            form: PromptForm = "chat" if settings.prompts == "text" else "tokens"
            live = LiveReplay(
                settings.url, form, streamed, settings.api_key, settings.session_header
            )
            drive = partial(live.run_agents, loop, model=settings.model)
            replays[_shown(settings.url), agents] = partial(_in_real_time, drive)
        for config in configs:
            replay = partial(replay_agents, loop, config, engines, streamed=streamed)
            replays[config.policy, agents] = replay
    start, end = loop.counted
    runs = _run_all(
        {f"{name}, {agents} agents": replay for (name, agents), replay in replays.items()},
        end,
        lambda results: results[-1].at + results[-1].total_secs,
    )

    figures: dict[str, dict[int, AgentSummary]] = {}
    for (name, agents), results in zip(replays, runs.values(), strict=True):
        figures.setdefault(name, {})[agents] = summarise_agents(results, agents, loop.counted)
    summary = f"{len(sessions)} sessions of {_setting(settings, 'generated coding agents')}"
    summary += f" Turns count if they end between {start:g} and {end:g} s."
    cells = [[name, str(n), *s.cells()] for name in figures for n, s in figures[name].items()]
    _print_table(f"{summary}\n{AGENT_LEGEND}", ("Agents", *AGENT_HEADINGS), cells)
    return render_agent_report(figures, summary, _failures(runs)), runs


def _run_all(
    replays: dict[str, _Replay], total: float, done: Callable[[list[Result]], float]
) -> _Runs:
    """One after another, each with a bar that shows `done` out of `total`."""
    runs: _Runs = {name: [] for name in replays}
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as progress:
        bars = {name: progress.add_task(name.replace("[", r"\["), total=total) for name in runs}
        for name, start in replays.items():

            def record(result: Result, name: str = name) -> None:
                runs[name].append(result)
                progress.update(bars[name], completed=done(runs[name]))

            start(record)
            progress.update(bars[name], completed=total)
    return runs


def _check(settings: ReplaySettings, given: set[str]) -> None:
    if settings.workload not in WORKLOADS:
        raise ConfigError("workload", "unknown name" + nearest(settings.workload, WORKLOADS))
    unused = dict.fromkeys(_VIRTUAL_ONLY, "has no effect with --url")
    if not settings.url:
        unused = dict.fromkeys(("model", "api_key", "session_header"), "needs --url")
    if settings.trace:
        unused["workload"] = "cannot go with --trace"
    else:
        unused |= dict.fromkeys(("skip", "timestamp_unit", "recorded_model"), "needs --trace")
    if not settings.url and not (settings.host_capacity_tokens and settings.prompts == "tokens"):
        unused["p2p_tokens_per_sec"] = "needs --host-capacity-tokens, and prompts as tokens"
    if settings.agents:
        unused |= dict.fromkeys(_OPEN_LOOP_ONLY, "cannot go with --agents")
    else:
        unused |= dict.fromkeys(_AGENTS_ONLY, "needs --agents")
    for name in sorted(given & unused.keys()):
        raise ConfigError(name, unused[name])
    if settings.warmup_secs >= settings.run_secs:
        raise ConfigError(
            "run_secs", f"must be over --warmup-secs, which is {settings.warmup_secs:g}"
        )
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
            host_capacity_tokens=settings.host_capacity_tokens,
            p2p_tokens_per_sec=settings.p2p_tokens_per_sec,
            attention_cost=settings.attention_cost,
            decode_cost=settings.decode_cost,
            events=settings.prompts == "tokens",
            tokens_per_chunk=16,  # only a policy that tracks output hears of them
        )
        for number in range(settings.workers)
    ]


def _rows(settings: ReplaySettings, workload: Workload, fleet_speed: float) -> list[TraceRow]:
    if not settings.trace:
        requests = settings.requests or _GENERATED_REQUESTS
        return generate(workload, requests, fleet_speed, settings.seed)
    rows = read_trace(
        Path(settings.trace), settings.skip, settings.requests, settings.recorded_model
    )
    if settings.timestamp_unit == "s":
        rows = [replace(row, timestamp=row.timestamp * 1000) for row in rows]
    elif not settings.timestamp_unit and is_dated_in_seconds(rows):
        reason = "the timestamps look like seconds since 1970; say whether they are s or ms"
        raise ConfigError("--timestamp-unit", reason)
    print(describe_pace(rows), flush=True)
    if not settings.timestamp_unit and is_brief_flood(rows):
        print(
            "warning: the timestamps were read as milliseconds, but look like seconds; "
            "say which they are with --timestamp-unit s or --timestamp-unit ms",
            file=sys.stderr,
        )
    return rows


def _configs(settings: ReplaySettings) -> list[Config]:
    path = Path(settings.config) if settings.config else None
    base = load_config(argparse.Namespace(config=path, prefill=[], decode=[], model_alias=[]))
    if settings.cache_wait_secs is not None:
        base = replace(base, cache_wait_secs=settings.cache_wait_secs)
    if settings.p2p_tokens_per_sec:
        base = replace(base, p2p_tokens_per_sec=settings.p2p_tokens_per_sec)
    configs = [replace(base, policy=name, models={}) for name in settings.policies or _COMPARED]
    try:
        for config in configs:
            check_policies(config)
    except ValueError as error:
        raise ConfigError("", str(error)) from None
    return configs


def _in_real_time(drive: Callable[[Record], Awaitable[None]], record: Record) -> None:
    raise_descriptor_limit()
    try:
        trio.run(drive, record)
    except* HttpError as errors:
        raise OSError(f"url: {errors.exceptions[0]}") from None


def _shown(url: str) -> str:
    return url.rpartition("@")[2]  # without a password


def _setting(settings: ReplaySettings, generated: str) -> str:
    source = Path(settings.trace).name if settings.trace else generated
    virtual = f"on {settings.workers} simulated engines, in virtual time"
    return (
        f"{source} at {settings.speedup:g}x speed, {'in real time' if settings.url else virtual}."
    )


def _failures(runs: _Runs) -> list[str]:
    return [f"{name}: {line}" for name, results in runs.items() for line in failures(results)]


def _print_table(summary: str, headings: tuple[str, ...], rows: list[list[str]]) -> None:
    figures = (Column(h.replace(" ", "\n"), justify="right", no_wrap=True) for h in headings)
    gap = (0, 1) if headings == HEADINGS else (0, 1, 0, 0)  # to fit 80 columns
    table = Table(Column("Run", overflow="fold"), *figures, box=None, padding=gap, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    Console().print(Text(f"\n{summary}\n"), table, "", soft_wrap=False)
