"""Coding agents in a closed loop, against the targets: in virtual time, or beside peer routers.

`python -m tests.bench.agents SESSIONS`; see docs/benchmarks.md.
"""

import argparse
import gc
import json
import operator
import sys
import time
from contextlib import ExitStack
from functools import partial
from multiprocessing import Pool
from pathlib import Path

import msgspec
import numpy as np
import trio
from msgspec.structs import replace

from messages.config import Config
from router.commands import raise_descriptor_limit
from router.process.logs import configure_logs
from router.sim.fleet import open_fleet
from router.sim.replay.agents import ClosedLoop
from router.sim.replay.live import LiveReplay
from router.sim.replay.results import AGENT_HEADINGS, failures, summarise_agents
from router.sim.replay.trace import TraceError, read_sessions
from router.sim.replay.virtual import replay_agents
from router.sim.settings import EngineSettings
from tests.bench import peers
from tests.bench.routing import (
    TOLERABLE_LATENESS_SECS,
    WORKERS,
    Run,
    measure_lateness,
    side_by_side,
)
from tests.bench.routing_entrants import ENTRANTS

WAITS = {"off": {"cache_wait_secs": 0}, "default": {}, "300": {"cache_wait_secs": 300}}
# By agents and longest wait: figure, comparison, limit, and whether that is a share of "off".
_NO_WORSE = [("turns_per_sec", ">=", 0.97, True), ("mean_ttft", "<=", 1.1, True)]
TARGETS = {
    (80, "default"): _NO_WORSE,
    (112, "default"): _NO_WORSE,
    (160, "default"): [("turns_per_sec", ">=", 2.1, False), ("median_ttft", "<=", 1, False)],
    (160, "300"): [
        ("turns_per_sec", ">=", 2.5, False),
        ("longest_ttft", "<=", 340, False),
        ("p5_turns", ">=", 4, False),
    ],
    (240, "300"): [("turns_per_sec", ">=", 1.9, False)],
}
ROUTERS = ("warmroute", "warmroute-300", "smg", "vllm-router", "vllm-router-programs")

_COMPARISONS = {">=": operator.ge, "<=": operator.le}
_HALVES = {"all": slice(None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}
_PROGRAMS = (  # without "auto", it ignores session headers
    "--enable-program-scheduling",
    "--program-scheduling-config-json",
    '{"program_scheduling_enable_key": "auto"}',
)
_DEFAULT_WAIT_SECS = 120
_SETTLE_SECS = 8  # for the other routers to finish starting


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.agents", description=__doc__)
    add, forms = parser.add_argument, ("text", "feeds")
    add("trace", type=Path)
    add("--sessions", choices=_HALVES, default="all", help="hold the other half back")
    add("--agents", nargs="+", type=int, choices=sorted({n for n, _ in TARGETS}), help="rows")
    add("--waits", nargs="+", choices=("default", "300"), default=WAITS, help="rows")
    add("--forms", nargs="+", choices=forms, default=forms)
    add("--config", type=json.loads, default={}, metavar="JSON", help="warmroute's settings")
    add("--engine", type=json.loads, default={}, metavar="JSON", help="the engines' settings")
    add("--workers", type=int, default=WORKERS, help="the agents grow in proportion")
    add("--speedup", type=float, default=1, help="of engines, pauses and the longest wait")
    add("--run-secs", type=float, default=1500)
    add("--warmup-secs", type=float, default=400)
    add("--seed", type=int, default=0)
    add("--at-once", type=int, default=2, help="runs side by side")
    add("--real-time", nargs="*", choices=ROUTERS, metavar="ROUTER", help="160 agents, by socket")
    arguments = parser.parse_args()
    try:
        sessions = read_sessions(arguments.trace)[_HALVES[arguments.sessions]]
        _config(arguments, "default"), _engine(arguments)
    except (TraceError, OSError, msgspec.ValidationError) as error:
        parser.error(str(error))
    configure_logs("error")
    print(f"Figures are scaled to {WORKERS} workers at normal speed; times are in seconds.\n")
    run = _in_virtual_time if arguments.real_time is None else _in_real_time
    return 0 if run(sessions, arguments) else 1


def _overrides(arguments, wait):
    overrides = arguments.config | WAITS[wait]
    if arguments.speedup != 1:
        secs = overrides.get("cache_wait_secs", _DEFAULT_WAIT_SECS)
        overrides["cache_wait_secs"] = secs / arguments.speedup
    return overrides


def _config(arguments, wait):
    return msgspec.convert(_overrides(arguments, wait), Config)


def _engine(arguments, **fields):
    # Few chunks to a stream, so that several fleets fit on two cores.
    engine = msgspec.convert({"tokens_per_chunk": 256} | arguments.engine, EngineSettings)
    return replace(engine, speed=engine.speed * arguments.speedup, **fields)


def _loop(sessions, arguments, agents):
    lengths = arguments.run_secs, arguments.warmup_secs
    agents = round(agents * arguments.workers / WORKERS)
    return ClosedLoop(sessions, agents, *lengths, arguments.speedup, arguments.seed)


def _figures(results, loop, arguments):
    summary = summarise_agents(results, loop.agents, loop.counted)
    times = ("mean_ttft", "median_ttft", "longest_ttft", "longest_wait")
    return summary._replace(
        turns_per_sec=summary.turns_per_sec / loop.speedup * WORKERS / arguments.workers,
        **{name: getattr(summary, name) * loop.speedup for name in times},
    )


def _in_virtual_time(sessions, arguments):
    rows = [
        (form, agents, wait)
        for form in arguments.forms
        for agents, wait in TARGETS
        if agents in (arguments.agents or [agents]) and wait in arguments.waits
    ]
    baselines = [(form, n, "off") for form, n, wait in rows if TARGETS[n, wait] is _NO_WORSE]
    runs, figures = sorted(baselines + rows), {}
    _print_head("Prompts", "Agents", "Longest wait", *AGENT_HEADINGS, "CPU s")
    with Pool(arguments.at_once) as pool:
        ended = pool.imap(partial(_simulate, sessions, arguments), runs)
        for run, (summary, cpu_secs) in zip(runs, ended, strict=True):
            figures[run] = summary
            _print_row(*run, *summary.cells(), f"{cpu_secs:.0f}")
    print()
    verdicts = [
        _judge(form, n, wait, figures[form, n, wait], figures.get((form, n, "off")))
        for form, n, wait in rows
    ]
    return all(verdicts)


def _simulate(sessions, arguments, run):
    (form, agents, wait), results, began = run, [], time.process_time()
    gc.freeze()  # the sessions
    loop = _loop(sessions, arguments, agents)
    engines = [_engine(arguments, events=form == "feeds")] * arguments.workers
    replay_agents(loop, _config(arguments, wait), engines, results.append)
    return _figures(results, loop, arguments), time.process_time() - began


def _judge(name, agents, wait, summary, off=None):
    met = True
    for figure, sign, limit, relative in [*TARGETS[agents, wait], ("failed", "<=", 0, False)]:
        value, limit = getattr(summary, figure), limit * (getattr(off, figure) if relative else 1)
        met &= (good := _COMPARISONS[sign](value, limit))
        if figure != "failed" or not good:
            label = f"{name}, {agents} agents, wait {wait}: {figure}"
            print(f"{label} {value:.3g} {sign} {limit:.3g}: {'met' if good else 'MISSED'}")
    return met


def _in_real_time(sessions, arguments):
    names, at_once, runs = arguments.real_time or ROUTERS, arguments.at_once, {}
    for package in ("smg", "vllm-router"):
        peers.install(package)
    (peers.BENCH / "agents").mkdir(exist_ok=True)
    raise_descriptor_limit()
    loop = _loop(sessions, arguments, 160)
    for group in (names[n : n + at_once] for n in range(0, len(names), at_once)):
        print(f"Running {', '.join(group)}", file=sys.stderr)
        jobs = [(_drive, name, loop, arguments) for name in group]
        runs |= dict(zip(group, side_by_side(jobs), strict=True))

    figures = {name: _figures(run.results, loop, arguments) for name, run in runs.items()}
    late = {name: np.percentile(run.lateness, 99) for name, run in runs.items()}
    _print_head("Router", *AGENT_HEADINGS, "Router CPU s", "Lateness ms, p99")
    for name, run in runs.items():
        costs = f"{run.router_cpu_secs:.1f}", f"{late[name] * 1e3:.0f}"
        _print_row(name, *figures[name].cells(), *costs)
    print()
    for name, run in runs.items():
        for line in failures(run.results):
            print(f"{name}: {line}")
    ours = [name for name in runs if name.startswith("warmroute")]
    verdicts = [_judge(name, 160, _wait_of(name), figures[name]) for name in ours]
    if max(late.values()) > TOLERABLE_LATENESS_SECS:
        print("The simulators ran late, so these figures do not count: lower --at-once.")
        return False
    return all(verdicts)


def _wait_of(name):
    return name.partition("-")[2] or "default"


def _router(name, workers, arguments):
    urls, log = [worker.url for worker in workers], peers.BENCH / "agents" / f"{name}.log"
    if name == "smg":
        return ENTRANTS["smg-unguarded"].start(workers, log=log)
    if name.startswith("vllm-router"):
        return peers.vllm_router(urls, *(_PROGRAMS if name.endswith("programs") else ()), log=log)
    overrides = _overrides(arguments, _wait_of(name))
    flags = [f"--{setting.replace('_', '-')}={value}" for setting, value in overrides.items()]
    return peers.warmroute("--worker-urls", *urls, *flags, log=log)


async def _drive(name, loop, arguments):
    results, lateness = [], []
    engine = _engine(arguments, framework="sglang" if name == "smg" else "vllm")
    header = "x-session-id" if name == "vllm-router-programs" else None
    async with open_fleet([engine] * arguments.workers, "none") as workers:
        with ExitStack() as stack:
            router = _router(name, workers, arguments)
            url, process = await trio.to_thread.run_sync(stack.enter_context, router)
            gc.freeze()
            await trio.sleep(_SETTLE_SECS)
            cpu_before = peers.cpu_secs(process.pid)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(measure_lateness, lateness)
                live = LiveReplay(url, "chat", session_header=header)
                await live.run_agents(loop, results.append, engine.model)
                nursery.cancel_scope.cancel()
            return Run(results, lateness, peers.cpu_secs(process.pid) - cpu_before)


def _print_head(*headings):
    _print_row(*headings)
    print("|---" * len(headings) + "|", flush=True)


def _print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    sys.exit(main())
