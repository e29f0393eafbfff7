"""Checks `replay --target-ttft`: records on one engine, predicts two, and measures two.

`WARMROUTE_TEST_ENGINES=.venv/engines python -m tests.bench.sizing`, after `make test-llamacpp`.
Each llama.cpp has one thread, so it needs two idle cores. `--simulated` runs simulated engines over
sockets instead, whose true costs the fit should find.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from random import Random

import trio

from router.sim.replay.live import LiveReplay
from router.sim.replay.results import failures, summarise
from router.sim.replay.sizing import LatencyTarget
from router.sim.replay.trace import TraceRow
from router.sim.replay.workloads import WORKLOADS, generate
from tests.real.engines.servers import MODEL, Router, Server, llamacpp, wait_until
from tests.support.command import free_ports, warmroute

LOAD = 0.9  # the requests' times, each alone on an engine, as a share of the run
TIMED_ALONE = 6
SIMULATED = {
    "model": MODEL,
    "kv_capacity_tokens": 300_000,
    "costs": {
        "step_secs": 15e-3,
        "prefill_token_secs": 60e-6,
        "attention_pair_secs": 3e-9,
        "decoder_secs": 400e-6,
        "context_token_secs": 20e-9,
    },
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.sizing", description=__doc__)
    parser.add_argument("--secs", type=float, default=90, help="of each of the two runs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--simulated", action="store_true")
    parser.add_argument("--keep", type=Path, help="a new folder for the recordings and the logs")
    arguments = parser.parse_args()
    start = simulated if arguments.simulated else llamacpp
    with tempfile.TemporaryDirectory() as name:
        (folder := arguments.keep or Path(name) / "run").mkdir()
        if arguments.simulated:
            print("The true engine:", json.dumps(SIMULATED), flush=True)
            rows = generate(WORKLOADS["conversations"], 5000, 0.4, arguments.seed)
        else:
            rows = short_requests(folder, arguments.seed)
        rows = [row for row in rows if row.timestamp < 1000 * arguments.secs]
        on_one = measure(folder, start, 1, rows)
        # Whether one worker meets it or not, the search tries two.
        target = LatencyTarget(round(0.8 * LatencyTarget(0, 95).reached(on_one), 3), 95)
        flags = ("--trace", folder / "on-1.jsonl", "--target-ttft", target.secs)
        flags += ("--prompts", "text", "--report", folder / "replay.html")
        subprocess.run(warmroute("replay", *flags), check=False)
        for workers, results in ((1, on_one), (2, measure(folder, start, 2, rows))):
            summary = summarise(results)
            print(
                f"Measured on {workers}: {target.name} {target.reached(results):.3f}, "
                f"p50 TTFT {summary.median_ttft:.3f}, mean E2E {summary.mean_total:.3f}, "
                f"p99 E2E {summary.p99_total:.3f}, hits {summary.cache_hits:.1%}",
                *failures(results),
            )


def simulated(folder):
    [port] = free_ports(1)
    settings = json.dumps(SIMULATED | {"port": port})
    flags = ("--engines", 1, "--feed", "none", "--settings", settings)
    return Server(folder, "sim", port, [sys.executable, "-m", "router.sim", *flags])


def short_requests(folder, seed):
    """Unrelated ones at random times, at a rate that keeps one llama.cpp busy."""
    random, ids = Random(seed), count()

    def request(at):
        return TraceRow(1000 * at, random.randint(20, 140), random.randint(6, 26), [next(ids)])

    with engines(folder, llamacpp, 1) as [url]:
        alone = [send(url, [TraceRow(0, 80, 16, [next(ids)])])[0] for _ in range(TIMED_ALONE)]
    gap, at = summarise(alone).mean_total / LOAD, 0
    return [request(at := at + random.expovariate(1 / gap)) for _ in range(5000)]


@contextmanager
def engines(folder, start, workers):
    with ExitStack() as stack:
        servers = [stack.enter_context(start(folder)) for _ in range(workers)]
        for server in servers:
            server.wait_ready()
            send(server.url, [TraceRow(0, 32, 4, [-1])])  # the first request is slow
        yield [server.url for server in servers]


def measure(folder, start, workers, rows):
    trace = folder / f"on-{workers}.jsonl"
    with engines(folder, start, workers) as urls:
        config = f"record_trace = {json.dumps(str(trace))}\n"
        config += "".join(f'[[workers]]\nurl = "{url}"\nkv_events = "off"\n' for url in urls)
        with Router(folder, config) as router:
            router.wait_ready("/readiness")
            results = send(router.url, rows)
            served = sum(not result.error for result in results)
            wait_until(lambda: trace.read_text().count("\n") >= served)
    return results


def send(url, rows):
    results = []
    trio.run(LiveReplay(url, "text").run, rows, results.append, 1, MODEL)
    return results


if __name__ == "__main__":
    main()
