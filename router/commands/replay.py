"""`warmroute replay`: compares policies or sizes a fleet in virtual time, or drives a router."""

import argparse
import os
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import trio

from router.commands import raise_descriptor_limit
from router.commands.replays.output import Replay, Runs, print_table, run_all
from router.commands.replays.settings import ReplaySettings, check, configs, engine, fleet, requests
from router.commands.replays.sizing import size_fleet
from router.config.convert import ConfigError, convert
from router.config.flags import add_flags, given_flags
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
    failures,
    summarise,
    summarise_agents,
)
from router.sim.replay.trace import read_sessions
from router.sim.replay.trace_file import TraceError
from router.sim.replay.virtual import replay_agents, replay_virtual
from router.sim.replay.workloads import WORKLOADS, generate_sessions
from router.sim.settings import EngineSettings

_COMPARED = ("fastest", "cache_aware", "kv_cost", "least_load", "round_robin")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, "settings", settings_of(ReplaySettings))


def run(arguments: argparse.Namespace) -> int:
    flags = given_flags(arguments, settings_of(ReplaySettings))
    settings = convert(expand(flags, os.environ), ReplaySettings)
    check(settings, set(flags))
    configure_logs("error")
    workload = WORKLOADS[settings.workload]
    engines = fleet(settings, engine(settings), settings.workers)
    streamed = workload.streamed if settings.stream is None else settings.stream
    try:
        if settings.target_ttft:
            page, runs = size_fleet(settings, set(flags), settings.target_ttft)
        else:
            loop = _closed_loop if settings.agents else _open_loop
            page, runs = loop(settings, engines, streamed)
    except TraceError as error:
        raise ConfigError("", str(error)) from None
    for line in _failures(runs):
        print(line, file=sys.stderr)
    Path(settings.report).write_text(page, "utf-8", "replace")
    print(f"Report: {settings.report}")
    return 0 if any(not result.error for results in runs.values() for result in results) else 1


def _open_loop(
    settings: ReplaySettings, engines: list[EngineSettings], streamed: bool
) -> tuple[str, Runs]:
    rows = requests(settings)
    replays: dict[str, Replay]
    if settings.url:
        live = LiveReplay(settings.url, settings.prompts, streamed, settings.api_key)
        drive = partial(live.run, rows, speedup=settings.speedup, model=settings.model)
        replays = {_shown(settings.url): partial(_in_real_time, drive)}
    else:
        replay = partial(
            replay_virtual, speedup=settings.speedup, streamed=streamed, seed=settings.seed
        )
        replays = {
            c.policy: partial(replay, rows, c, engines) for c in configs(settings, _COMPARED)
        }
    runs = run_all(replays, len(rows), len)

    summary = f"{len(rows)} requests of {_setting(settings, f'the {settings.workload} workload')}"
    cells = [[name, *summarise(results).cells()] for name, results in runs.items()]
    print_table(f"{summary}\nTimes are in seconds.", HEADINGS, cells)
    return render_report(runs, summary), runs


def _closed_loop(
    settings: ReplaySettings, engines: list[EngineSettings], streamed: bool
) -> tuple[str, Runs]:
    trace, seed = settings.trace, settings.seed
    sessions = (
        read_sessions(Path(trace), settings.recorded_model) if trace else generate_sessions(seed)
    )
    loop = ClosedLoop(sessions, 0, settings.run_secs, settings.warmup_secs, settings.speedup, seed)
    compared = [] if settings.url else configs(settings, _COMPARED)
    replays: dict[tuple[str, int], Replay] = {}
    for agents in sorted(set(settings.agents)):
        loop = loop._replace(agents=agents)
        if settings.url:
            form: PromptForm = "chat" if settings.prompts == "text" else "tokens"
            live = LiveReplay(
                settings.url, form, streamed, settings.api_key, settings.session_header
            )
            drive = partial(live.run_agents, loop, model=settings.model)
            replays[_shown(settings.url), agents] = partial(_in_real_time, drive)
        for config in compared:
            replay = partial(replay_agents, loop, config, engines, streamed=streamed)
            replays[config.policy, agents] = replay
    start, end = loop.counted
    runs = run_all(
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
    print_table(f"{summary}\n{AGENT_LEGEND}", ("Agents", *AGENT_HEADINGS), cells)
    return render_agent_report(figures, summary, _failures(runs)), runs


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
    kind = "engines" if settings.hardware == "reference" else f"{settings.hardware} engines"
    virtual = f"on {settings.workers} simulated {kind}, in virtual time"
    return (
        f"{source} at {settings.speedup:g}x speed, {'in real time' if settings.url else virtual}."
    )


def _failures(runs: Runs) -> list[str]:
    return [f"{name}: {line}" for name, results in runs.items() for line in failures(results)]
