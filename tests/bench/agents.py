"""Coding agents and batch jobs in closed loops: in virtual time, or by socket beside peer routers.

`python -m tests.bench.agents SESSIONS`; see docs/benchmarks.md.
"""

import argparse
import gc
import json
import math
import operator
import sys
from contextlib import ExitStack
from functools import partial
from itertools import product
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
from router.sim.replay.live import LiveReplay
from router.sim.replay.results import AGENT_HEADINGS, failures, summarise_agents
from router.sim.replay.trace import TraceError, read_sessions
from router.sim.replay.virtual import simulate
from router.sim.settings import EngineSettings
from tests.bench import peers
from tests.bench.loads import LOADS, loops_of
from tests.bench.routing import TOLERABLE_LATENESS_SECS, Run, measure_lateness, side_by_side
from tests.bench.routing_entrants import ENTRANTS

ROUTERS = ("warmroute", "smg", "vllm-router", "vllm-router-programs")

_COMPARISONS = {">=": operator.ge, "<=": operator.le}
_HALVES = {"all": slice(None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}
_PROGRAMS = (  # without "auto", it ignores session headers
    "--enable-program-scheduling",
    "--program-scheduling-config-json",
    '{"program_scheduling_enable_key": "auto"}',
)
_HEADINGS = ("Load", "Key", *AGENT_HEADINGS, "p95 TTFT")
_TIMES = ("mean_ttft", "median_ttft", "longest_ttft", "longest_wait")
_SETTLE_SECS = 8  # for the other routers to finish starting


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.agents", description=__doc__)
    add, forms = parser.add_argument, ("text", "feeds")
    add("trace", type=Path)
    add("--sessions", choices=_HALVES, default="odd", help="the defaults were tuned on 'even'")
    add("--loads", nargs="+", choices=LOADS, default=list(LOADS), metavar="LOAD")
    add("--forms", nargs="+", choices=forms, default=forms, help="in virtual time")
    add("--seeds", nargs="+", type=int, default=[0])
    add("--config", type=json.loads, default={}, metavar="JSON", help="warmroute's settings")
    add("--engine", type=json.loads, default={}, metavar="JSON", help="the engines' settings")
    add("--speedup", type=float, default=1, help="of engines and clients")
    add("--at-once", type=int, default=2, help="runs side by side")
    add("--real-time", nargs="+", choices=ROUTERS, metavar="ROUTER", help="by socket, as chats")
    arguments = parser.parse_args()
    try:
        sessions = read_sessions(arguments.trace)[_HALVES[arguments.sessions]]
        msgspec.convert(arguments.config, Config), _engines(LOADS["80"], arguments)
    except (TraceError, OSError, msgspec.ValidationError) as error:
        parser.error(str(error))
    configure_logs("error")
    print("Figures are scaled to normal speed; times are in seconds.\n")
    run = _in_real_time if arguments.real_time else _in_virtual_time
    return 0 if run(sessions, arguments) else 1


def _settings(load, arguments):
    keys = sorted({crowd.key for crowd in load.crowds if crowd.key})
    listed = {"client_keys": [{"name": key, "key": key} for key in keys]} if keys else {}
    return listed | arguments.config | load.config


def _engines(load, arguments, **fields):
    # Few chunks to a stream, so that several fleets fit on two cores.
    given = {"tokens_per_chunk": 256} | load.engine | arguments.engine
    engine = msgspec.convert(given, EngineSettings)
    return [replace(engine, speed=engine.speed * arguments.speedup, **fields)] * load.workers


def _in_virtual_time(sessions, arguments):
    runs, figures = list(product(arguments.forms, arguments.seeds, arguments.loads)), {}
    _print_head("Prompts", "Seed", *_HEADINGS)
    with Pool(arguments.at_once) as pool:
        ended = pool.imap(partial(_simulate, sessions, arguments), runs)
        for (form, seed, name), (loops, results) in zip(runs, ended, strict=True):
            figures[form, seed, name] = _report((form, seed), name, loops, results)
    return _judge(figures)


def _simulate(sessions, arguments, run):
    form, seed, name = run
    load = LOADS[name]
    gc.freeze()  # the sessions
    loops = loops_of(load, sessions, arguments.speedup, seed)
    results = [[] for _ in loops]

    async def drive(clients):
        async with trio.open_nursery() as nursery:
            for crowd, loop, own in zip(load.crowds, loops, results, strict=True):
                nursery.start_soon(loop.run, clients(crowd.key, crowd.streamed), own.append)

    config = msgspec.convert(_settings(load, arguments), Config)
    simulate(drive, config, _engines(load, arguments, events=form == "feeds"), seed)
    return [loop._replace(sessions=[]) for loop in loops], results


def _in_real_time(sessions, arguments):
    for package in set(arguments.real_time) & set(peers.VERSIONS):
        peers.install(package)
    (peers.BENCH / "agents").mkdir(parents=True, exist_ok=True)
    raise_descriptor_limit()
    runs = list(product(arguments.real_time, arguments.seeds, arguments.loads))
    figures, lateness = {}, 0.0
    _print_head("Router", "Seed", *_HEADINGS, "Router CPU s", "Lateness ms, p99")
    for first in range(0, len(runs), arguments.at_once):
        group = runs[first : first + arguments.at_once]
        loops = [loops_of(LOADS[name], sessions, arguments.speedup, s) for _, s, name in group]
        jobs = [(_drive, *run, own, arguments) for run, own in zip(group, loops, strict=True)]
        for (router, seed, name), own, run in zip(group, loops, side_by_side(jobs), strict=True):
            lateness = max(lateness, late := np.percentile(run.lateness, 99))
            costs = f"{run.router_cpu_secs:.1f}", f"{late * 1e3:.0f}"
            found = _report((router, seed), name, own, run.results, *costs)
            figures |= {(router, seed, name): found} if router == "warmroute" else {}
    met = _judge(figures)
    if lateness > TOLERABLE_LATENESS_SECS:
        print("The simulators ran late, so these figures do not count: lower --at-once.")
    return met and lateness <= TOLERABLE_LATENESS_SECS


async def _drive(router, seed, name, loops, arguments):
    load, results, lateness = LOADS[name], [[] for _ in loops], []
    engines = _engines(load, arguments, framework="sglang" if router == "smg" else "vllm")
    header = "x-session-id" if router == "vllm-router-programs" else None
    log = peers.BENCH / "agents" / f"{router}-{name}-{seed}.log"
    async with open_fleet(engines, "none") as workers:
        with ExitStack() as stack:
            starting = _router(router, workers, _settings(load, arguments), log)
            url, process = await trio.to_thread.run_sync(stack.enter_context, starting)
            gc.freeze()
            await trio.sleep(_SETTLE_SECS)
            cpu_before = peers.cpu_secs(process.pid)
            async with trio.open_nursery() as watching:
                watching.start_soon(measure_lateness, lateness)
                async with trio.open_nursery() as crowds:
                    for crowd, loop, own in zip(load.crowds, loops, results, strict=True):
                        live = LiveReplay(url, "chat", crowd.streamed, crowd.key, header)
                        crowds.start_soon(live.run_agents, loop, own.append, engines[0].model)
                watching.cancel_scope.cancel()
            return Run(results, lateness, peers.cpu_secs(process.pid) - cpu_before)


def _router(name, workers, settings, log):
    urls = [worker.url for worker in workers]
    if name == "smg":
        return ENTRANTS["smg-unguarded"].start(workers, log=log)
    if name.startswith("vllm-router"):
        return peers.vllm_router(urls, *(_PROGRAMS if name.endswith("programs") else ()), log=log)
    config = _write_config(log, worker_urls=urls, state_dir="off", **settings)
    return peers.warmroute("--config", config, log=log)


def _write_config(log, **settings):
    path = log.with_suffix(".toml")
    path.write_text("\n".join(f"{k} = {_toml(v)}" for k, v in settings.items()))
    return path


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{k} = {_toml(v)}" for k, v in value.items()) + "}"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list) else json.dumps(value)


def _report(labels, name, loops, results, *costs):
    """Prints a row for each crowd, and gives the figures by the names that targets use."""
    figures, turns = {}, []
    for number, (crowd, loop, own) in enumerate(
        zip(LOADS[name].crowds, loops, results, strict=True)
    ):
        summary = summarise_agents(own, loop.agents, loop.counted)
        summary = summary._replace(
            turns_per_sec=summary.turns_per_sec / loop.speedup,
            **{each: getattr(summary, each) * loop.speedup for each in _TIMES},
        )
        counted = [r for r in own if r.at >= loop.counted[0] and not (r.error or r.unfinished)]
        p95 = np.percentile([r.first_token_secs for r in counted] or [math.nan], 95) * loop.speedup
        _print_row(*labels, name, crowd.key, *summary.cells(), f"{p95:.2f}", *costs)
        for line in failures(own):
            print(line)
        prefix = f"{crowd.key}." if number else ""
        figures |= {prefix + k: v for k, v in (summary._asdict() | {"p95_ttft": p95}).items()}
        turns.append(summary.turns_per_sec)
    failed = sum(result.error is not None for own in results for result in own)
    return figures | {"share": turns[0] / sum(turns), "failed": failed}


def _judge(figures):
    """A target that cannot be measured in these runs is passed over."""
    print()
    met = True
    for (*labels, name), own in figures.items():
        for figure, sign, limit, *others in [*LOADS[name].targets, ("failed", "<=", 0)]:
            for other in others:
                limit *= figures.get((*labels, other), {}).get(figure, math.nan)
            if math.isnan(own[figure] + limit):
                continue
            met &= (good := _COMPARISONS[sign](own[figure], limit))
            if figure != "failed" or not good:
                label = f"{labels[0]}, seed {labels[1]}, {name}: {figure} {own[figure]:.3g}"
                print(f"{label} {sign} {limit:.3g}: {'met' if good else 'MISSED'}")
    return met


def _print_head(*headings):
    _print_row(*headings)
    print("|---" * len(headings) + "|", flush=True)


def _print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    sys.exit(main())
