"""Kills what is around the router, and then upgrades and stops the router, all under load."""

import argparse
import shutil
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import trio

from tests.bench.soak.handovers import WAYS, hand_over
from tests.bench.soak.kills import soak


def show(figures):
    for name, value in figures.items():
        print(f"{name:<40}{value:>10}", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000, help="amid kills; 0 skips that")
    parser.add_argument("--max-secs", type=float, default=1800)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gateway-processes", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=10, help="of each upgrade and stop")
    arguments = vars(parser.parse_args())
    rounds, problems = arguments.pop("rounds"), []
    folder = Path(tempfile.mkdtemp(prefix="warmroute-soak-"))
    print(f"Logs: {folder}", flush=True)
    if arguments["requests"]:
        run = trio.run(partial(soak, folder=folder, **arguments))
        kills = {f"kills: {kind}": count for kind, count in run.kills.items()}
        show({"requests": run.outcomes.total(), "failed": 0, **run.outcomes} | kills | run.figures)
        problems += run.problems
    counts = sorted({1, arguments["gateway_processes"]})
    for way, processes in product(WAYS if rounds else (), counts):
        print(f"\n{rounds} times {way}, with gateway_processes = {processes}", flush=True)
        if way == "stop-with-reuse-port" and not shutil.which("redis-server"):
            print("Skipped, since redis-server is not installed.")
            continue
        (own := folder / f"{way}-{processes}").mkdir()
        run = trio.run(hand_over, way, processes, rounds, own)
        show({"failed": 0, **run.outcomes} | run.figures)
        problems += (f"{own.name}: {problem}" for problem in run.problems)
    print("\n".join(f"FAILED: {problem}" for problem in problems) or "Passed.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
