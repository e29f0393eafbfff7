"""Routing quality in real time: warmroute and its peers, each before its own simulated fleet.

`python -m tests.bench.routing TRACE`; see docs/benchmarks.md.
"""

import argparse
import gc
import os
import signal
import sys
import time
from contextlib import ExitStack, suppress
from multiprocessing import Pool
from pathlib import Path
from typing import NamedTuple

import numpy as np
import trio
from msgspec.structs import replace

from router.commands import raise_descriptor_limit
from router.sim.fleet import open_fleet
from router.sim.replay.live import LiveReplay
from router.sim.replay.report import render_report
from router.sim.replay.results import HEADINGS, Result, failures, summarise
from router.sim.replay.trace import TraceError, read_trace
from tests.bench import peers
from tests.bench.routing_entrants import DEFAULT, ENGINE, ENTRANTS

WORKERS = 8
_SETTLE_SECS = 8  # for feeds to connect, and for the other entrants to finish starting
_TICK_SECS = 0.02
TOLERABLE_LATENESS_SECS = 0.1  # at the 99th percentile


class Run(NamedTuple):
    results: list[Result]
    lateness: list[float]  # of the process that holds the engines and the client
    router_cpu_secs: float


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.routing", description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--entrants", nargs="+", choices=ENTRANTS, default=DEFAULT, metavar="NAME")
    parser.add_argument("--requests", type=int, default=3000)
    parser.add_argument("--skip", type=int, default=0)
    parser.add_argument("--speedup", type=float, default=3.3)
    parser.add_argument("--at-once", type=int, default=6, help="entrants that run side by side")
    parser.add_argument("--out", type=Path, default=peers.BENCH / "routing")
    arguments = parser.parse_args()
    try:
        rows = read_trace(arguments.trace, arguments.skip, arguments.requests)
    except (TraceError, OSError) as error:
        parser.error(str(error))
    for package in peers.VERSIONS:
        peers.install(package)
    arguments.out.mkdir(parents=True, exist_ok=True)
    raise_descriptor_limit()

    # Requests come in bursts. Spread the entrants over one gap, so that theirs do not collide.
    gaps = np.diff([row.timestamp for row in rows]) / 1000 / arguments.speedup
    burst_gap = float(np.median(gaps[gaps > 0.05])) if (gaps > 0.05).any() else 1.0
    names, at_once, runs = list(arguments.entrants), arguments.at_once, {}
    for group in (names[n : n + at_once] for n in range(0, len(names), at_once)):
        print(f"Running {', '.join(group)}", file=sys.stderr)
        start = time.monotonic() + _SETTLE_SECS + 3 * len(group)
        jobs = [
            (_run, name, rows, arguments, start + n * burst_gap / len(group))
            for n, name in enumerate(group)
        ]
        runs |= dict(zip(group, side_by_side(jobs), strict=True))

    _print_table(runs)
    about = f"{len(rows)} requests of {arguments.trace.name}, in real time, on simulated engines."
    page = render_report({name: run.results for name, run in runs.items()}, about)
    (arguments.out / "report.html").write_text(page, encoding="utf-8")
    return 0 if _meets_targets(runs) else 1


def side_by_side(jobs):
    """Runs each job's function and arguments under trio, in a process of its own."""
    with Pool(len(jobs), _stand_apart) as pool:
        results = pool.starmap(trio.run, jobs, chunksize=1)
        pool.close()  # an idle process can miss the SIGTERM of `terminate`, and hang it
        pool.join()
    return results


def _stand_apart():
    # Linux shares the CPU between sessions first, so in one they would all starve together.
    os.setsid()
    with suppress(OSError):  # `nice` counts only within a session, so pass it on
        Path("/proc/self/autogroup").write_text(str(os.nice(0)))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwinds, which ends the router too


async def _run(name, rows, arguments, start):
    entrant, results, lateness = ENTRANTS[name], [], []
    engines = [replace(ENGINE, framework=entrant.framework)] * WORKERS
    async with open_fleet(engines, "zmq" if entrant.form == "tokens" else "none") as workers:
        with ExitStack() as stack:
            router = entrant.start(workers, log=arguments.out / f"{name}.log")
            url, process = await trio.to_thread.run_sync(stack.enter_context, router)
            gc.collect()
            gc.freeze()
            await trio.sleep(max(start - time.monotonic(), _SETTLE_SECS / 2))
            cpu_before = peers.cpu_secs(process.pid)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(measure_lateness, lateness)
                replay = LiveReplay(url, entrant.form)
                await replay.run(rows, results.append, arguments.speedup, ENGINE.model)
                nursery.cancel_scope.cancel()
            return Run(results, lateness, peers.cpu_secs(process.pid) - cpu_before)


async def measure_lateness(lateness):
    while True:
        due = trio.current_time() + _TICK_SECS
        await trio.sleep_until(due)
        lateness.append(trio.current_time() - due)


def _print_table(runs):
    headings = ["Router", "Prompts", *HEADINGS, "Router CPU s", "Lateness ms, mean / p99"]
    print("| " + " | ".join(headings) + " |\n" + "|---" * len(headings) + "|")
    for name, run in runs.items():
        late = f"{np.mean(run.lateness) * 1e3:.1f} / {np.percentile(run.lateness, 99) * 1e3:.0f}"
        cells = [*summarise(run.results).cells(), f"{run.router_cpu_secs:.1f}", late]
        print("| " + " | ".join([name, ENTRANTS[name].form, *cells]) + " |")
    print()
    for name, run in runs.items():
        for line in failures(run.results):
            print(f"{name}: {line}")


def _meets_targets(runs):
    """Each figure is held against the best that any peer's entry reached on it."""
    sums = {name: summarise(run.results) for name, run in runs.items()}
    others = [s for name, s in sums.items() if not name.startswith("warmroute")]
    smg = [s for name, s in sums.items() if name.startswith("smg")]
    met = True
    for name, figure, rivals, most in (
        ("warmroute", "mean_ttft", others, 0.9),
        ("warmroute", "mean_total", others, 0.9),
        ("warmroute", "p99_ttft", others, 1.1),
        ("warmroute-text", "mean_ttft", smg, 0.6),
    ):
        if name in sums and rivals:
            ratio = getattr(sums[name], figure) / np.nanmin([getattr(s, figure) for s in rivals])
            good = ratio <= most and not sums[name].failed
            met &= good
            verdict = "met" if good else "MISSED"
            print(f"{name} {figure}: {ratio:.2f} of the best peer's; at most {most}: {verdict}")
    if max(np.percentile(run.lateness, 99) for run in runs.values()) > TOLERABLE_LATENESS_SECS:
        print("The simulators ran late, so these figures do not count: lower --at-once.")
        return False
    return met


if __name__ == "__main__":
    sys.exit(main())
