"""What following a hybrid model's checkpoints gains, on simulated engines in virtual time.

python -m tests.bench.hybrid [WORKLOAD ...] [--seeds N ...]
"""

import argparse
import time
from itertools import product
from statistics import fmean, quantiles
from unittest.mock import patch

from actors.indexer import actor
from actors.indexer.index import Index
from messages.config import Config
from router.process.logs import configure_logs
from router.sim.replay import virtual
from router.sim.replay.virtual_engine import VirtualEngine
from router.sim.replay.workloads import WORKLOADS, generate
from router.sim.settings import EngineSettings

ENGINES, REQUESTS = 8, 2000
LAYOUTS = {
    "window": {"layers": "sliding_window", "window_tokens": 1024, "block_size": 64},
    "mamba": {"layers": "mamba", "block_size": 512},
}


class PassesForDense(VirtualEngine):
    """What a router sees that follows only full attention."""

    def __init__(self, settings):
        super().__init__(settings)
        self.checkpoints = self.sparse = None


CALLS = []


class RecordedIndex(Index):
    """Notes its work, to be done again and timed apart from the simulation."""

    def follow(self, targets):
        CALLS.append((Index.follow, targets))
        super().follow(targets)

    def match(self, prompt):
        CALLS.append((Index.match, prompt))
        return super().match(prompt)

    def record(self, routed):
        CALLS.append((Index.record, routed))
        super().record(routed)

    def apply(self, *event):
        CALLS.append((Index.apply, *event))
        super().apply(*event)


def index_cost():
    """The least seconds of three tries, and the bytes at the end."""
    secs = []
    for _ in range(3):
        index, began = Index(2**40), time.process_time()
        for work, *arguments in CALLS:
            work(index, *arguments)
        secs.append(time.process_time() - began)
    CALLS.clear()
    return min(secs), index.estimated_bytes


WAYS = {
    "exact": (VirtualEngine, {}),
    "presumed, with a feed": (VirtualEngine, {"framework": "sglang"}),
    "presumed, without one": (VirtualEngine, {"events": False}),
    "full attention only": (PassesForDense, {}),
    "the same, without a feed": (PassesForDense, {"events": False}),
}


def replay(workload, layout, way, seed):
    kind, settings = WAYS[way]
    engines, results = [EngineSettings(**LAYOUTS[layout], **settings)] * ENGINES, []
    rows = generate(WORKLOADS[workload], REQUESTS, ENGINES, seed)
    with patch.object(virtual, "VirtualEngine", kind), patch.object(actor, "Index", RecordedIndex):
        virtual.replay_virtual(rows, Config(), engines, results.append, seed=seed)
    assert not any(result.error for result in results)
    return results


def measure(workload, layout, way, seeds):
    done, costs = [], []
    for seed in seeds:
        done += replay(workload, layout, way, seed)
        costs.append(index_cost())
    index_secs, index_bytes = map(fmean, zip(*costs, strict=True))
    secs = [each.first_token_secs for each in done]
    cached = sum(each.cached_tokens for each in done) / sum(each.prompt_tokens for each in done)
    return (
        f"{workload:10} {layout:6} {way:24} mean TTFT {fmean(secs):.3f} s, "
        f"p99 {quantiles(secs, n=100)[-1]:.2f} s, cached {cached:.1%}, "
        f"index {index_secs / REQUESTS * 1e6:.0f} us and {index_bytes / 1e6:.1f} MB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["documents", "agents"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12])
    parser.add_argument("--layouts", nargs="+", default=list(LAYOUTS))
    parser.add_argument("--ways", nargs="+", default=list(WAYS))
    given = parser.parse_args()
    configure_logs("error")
    for case in product(given.workloads, given.layouts, given.ways):
        print(measure(*case, given.seeds), flush=True)


if __name__ == "__main__":
    main()
