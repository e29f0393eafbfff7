"""Three replicas beside one router and three that share nothing; and what sharing costs.

`python -m tests.bench.cluster TRACE`; see docs/benchmarks.md.
"""

import argparse
import gc
import json
import random
import re
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import trio

from router.commands import raise_descriptor_limit
from router.sim.fleet import open_fleet
from router.sim.replay.live import LiveReplay
from router.sim.replay.results import HEADINGS, failures, summarise
from router.sim.replay.trace import TraceError, arrivals, read_trace
from tests.bench import peers, routing
from tests.bench.cpu import rig
from tests.bench.routing_entrants import ENGINE
from tests.support.store import Store

ONE, SHARING, APART = "one router", "three replicas", "three that share nothing"
OUTPUT = peers.BENCH / "cluster"
_TARGET = 1.15
_START_SECS = 25
_CHAT_BYTES = 4096
_PACED_A_SECOND = 50


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.cluster", description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--only", choices=("routing", "costs"))
    parser.add_argument("--form", choices=("tokens", "text"), default="tokens")
    parser.add_argument("--requests", type=int, default=3000)
    parser.add_argument("--speedup", type=float, default=3.3)
    parser.add_argument("--seed", type=int, default=0, help="for the split")
    arguments = parser.parse_args()
    try:
        rows = read_trace(arguments.trace, 0, arguments.requests)
    except (TraceError, OSError) as error:
        parser.error(str(error))
    OUTPUT.mkdir(parents=True, exist_ok=True)
    raise_descriptor_limit()
    met = arguments.only == "costs" or _compare_routing(rows, arguments)
    if arguments.only != "routing":
        _measure_costs()
    return 0 if met else 1


def _compare_routing(rows, arguments):
    names, start = (ONE, SHARING, APART), time.monotonic() + _START_SECS
    # Requests come in bursts. Spread the three over one gap, so that theirs do not collide.
    gaps = np.diff(arrivals(rows, arguments.speedup))
    gap = float(np.median(gaps[gaps > 0.05])) if (gaps > 0.05).any() else 1.0
    jobs = [(_run, name, rows, arguments, start + n * gap / 3) for n, name in enumerate(names)]
    runs = dict(zip(names, routing.side_by_side(jobs), strict=True))
    table, sums = [], {name: summarise(run.results) for name, run in runs.items()}
    late = {name: np.percentile(run.lateness, 99) for name, run in runs.items()}
    for name, run in runs.items():
        used = [f"{run.router_cpu_secs:.1f}", f"{late[name] * 1e3:.0f}"]
        table.append([name, *sums[name].cells(), *used])
        for line in failures(run.results):
            print(f"{name}: {line}")
    _print_table(["Routers", *HEADINGS, "Router CPU s", "Lateness ms, p99"], table)
    ratio = sums[SHARING].mean_ttft / sums[ONE].mean_ttft
    met = ratio <= _TARGET and not sums[SHARING].failed
    print(
        f"Mean TTFT: {ratio:.2f} of one router's; at most {_TARGET}: {'met' if met else 'MISSED'}"
    )
    if max(late.values()) > routing.TOLERABLE_LATENESS_SECS:
        print("The simulators ran late, so these figures do not count.")
        return False
    return met


async def _run(name, rows, arguments, start):
    results, lateness, form = [], [], arguments.form
    feed = "zmq" if form == "tokens" else "none"
    async with open_fleet([ENGINE] * routing.WORKERS, feed) as workers:
        with ExitStack() as stack:
            flags = ["--worker-urls", *(worker.url for worker in workers)]
            if name == SHARING:
                flags += ["--cluster-url", stack.enter_context(Store()).url]
            routers = []
            for number in range(1 if name == ONE else 3):
                router = peers.warmroute(*flags, log=OUTPUT / f"{name} {number}.log")
                routers.append(await trio.to_thread.run_sync(stack.enter_context, router))
            split, shares = random.Random(arguments.seed), {}
            for row, at in zip(rows, arrivals(rows, arguments.speedup), strict=True):
                shares.setdefault(split.choice(routers)[0], (at, []))[1].append(row)
            gc.collect()
            gc.freeze()
            await trio.sleep(max(start - time.monotonic(), 4))
            began = trio.current_time()

            async def replay(url, first_at, share):
                live = LiveReplay(url, form)
                await trio.sleep_until(began + first_at)
                await live.run(share, results.append, arguments.speedup, ENGINE.model)

            before = sum(peers.cpu_secs(process.pid) for _, process in routers)
            async with trio.open_nursery() as watch:
                watch.start_soon(routing.measure_lateness, lateness)
                async with trio.open_nursery() as replays:
                    for url, share in shares.items():
                        replays.start_soon(replay, url, *share)
                watch.cancel_scope.cancel()
            used = sum(peers.cpu_secs(process.pid) for _, process in routers) - before
            return routing.Run(results, lateness, used)


def _measure_costs():
    """Loads one of two replicas, and a router alone, before workers that answer at once."""
    rig.OUTPUT.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        store = stack.enter_context(Store())
        workers = stack.enter_context(rig.instant_workers(routing.WORKERS))
        alone, own, remote = (
            stack.enter_context(
                peers.warmroute("--worker-urls", *workers.urls, *flags, log=OUTPUT / f"{n}.log")
            )
            for n, flags in enumerate([(), *[("--cluster-url", store.url)] * 2])
        )
        time.sleep(2)

        def per_request(load):
            before = rig.cpu_secs(alone[1].pid)
            requests = load(alone[0])
            single = (rig.cpu_secs(alone[1].pid) - before) / requests
            before = _used(store, own[1], remote[1])
            requests = load(own[0])
            return [single, *(_used(store, own[1], remote[1]) - before) / requests]

        table = []
        for title, load in (
            ("Idle, for each second", _idle),
            (f"{_PACED_A_SECOND} a second, for each", _paced),
            ("Saturated, for each", partial(_saturate, _CHAT_BYTES)),
            ("Saturated with 48 kB chats, for each", partial(_saturate, 12 * _CHAT_BYTES)),
        ):
            samples = [per_request(load) for _ in range(3)]
            *cpu, size, messages = map(median, zip(*samples, strict=True))
            table.append(
                [title, *(f"{s * 1e6:,.0f}" for s in cpu), f"{size:,.0f}", f"{messages:.2f}"]
            )
    processes = ["One router, µs", "Own replica, µs", "Other replica, µs", "Store, µs"]
    _print_table(["Requests", *processes, "Bytes", "Messages"], table)


def _used(store, *replicas):
    info = store.cli("INFO", "everything").decode()
    patterns = (r"total_net_input_bytes:(\d+)", r"cmdstat_publish:calls=(\d+)")
    cpu = [rig.cpu_secs(process.pid) for process in (*replicas, store.process)]
    return np.array(cpu + [int(re.search(pattern, info)[1]) for pattern in patterns])


def _idle(url, secs=3):
    time.sleep(secs)
    return secs


def _paced(url, requests=3 * _PACED_A_SECOND):
    for _ in range(requests):
        body = json.loads(rig.chat(_CHAT_BYTES).replace("@", str(random.random())))
        rig.call(f"{url}/v1/chat/completions", body)
        time.sleep(1 / _PACED_A_SECOND)
    return requests


def _saturate(size, url):
    with rig.wrk(url, rig.chat(size), 32, 2) as process:
        return rig.wrk_summary(process)["requests"]


def _print_table(headings, rows):
    for row in (headings, ["---"] * len(headings), *rows):
        print("| " + " | ".join(row) + " |")
    print()


if __name__ == "__main__":
    sys.exit(main())
