"""Chats beside a batch job that overfills a real vLLM, with a client key each and with one.

`WARMROUTE_TEST_ENGINES=.venv/engines python -m tests.bench.batch`, after `make test-vllm`.
It is the agents benchmark's batch load, cut to one engine's share of the clients.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import trio
from msgspec.structs import replace

from router.sim.replay.live import LiveReplay
from router.sim.replay.results import failures, summarise_agents
from tests.bench import peers
from tests.bench.loads import LOADS, loops_of
from tests.bench.thrash import BLOCK_TOKENS, empty_cache, small_vllm, total
from tests.real.engines.servers import MODEL, Router
from tests.support.command import children_of

NAMES = ("batch", "batch-one-key")
GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.batch", description=__doc__)
    add = parser.add_argument
    add("--loads", nargs="+", choices=NAMES, default=NAMES)
    add("--shrink", type=int, default=4, help="divides prompts, answers and the cache")
    add("--secs", type=float, nargs=2, default=LOADS["batch"].secs, metavar=("RUN", "WARMUP"))
    add("--seed", type=int, default=0)
    arguments = parser.parse_args()
    loads = [shrunk(LOADS[name], arguments.shrink, arguments.secs) for name in arguments.loads]
    blocks = loads[0].engine["kv_capacity_tokens"] // BLOCK_TOKENS
    with tempfile.TemporaryDirectory() as name, small_vllm(Path(name), blocks) as engine:
        engine.wait_ready()
        print(f"One engine, with a cache of {blocks * BLOCK_TOKENS:,} tokens")
        for load in loads:
            measure(Path(name), engine, load, arguments.seed)


def shrunk(load, factor, secs):
    crowds = tuple(
        crowd._replace(
            clients=crowd.clients // load.workers, sizes=tuple(n // factor for n in crowd.sizes)
        )
        for crowd in load.crowds
    )
    engine = {"kv_capacity_tokens": load.engine["kv_capacity_tokens"] // factor}
    return replace(load, crowds=crowds, engine=engine, workers=1, secs=tuple(secs))


def measure(folder, engine, load, seed):
    empty_cache(url := engine.url)
    loops, keys = loops_of(load, [], 1, seed), sorted({crowd.key for crowd in load.crowds})
    results, gauges, cpu = [[] for _ in loops], [], []

    def read_gauges():
        return [total(url, f"vllm:{name}") for name in GAUGES]

    async def drive(router):
        async with trio.open_nursery() as nursery:
            for crowd, loop, own in zip(load.crowds, loops, results, strict=True):
                live = LiveReplay(router.url, "chat", crowd.streamed, crowd.key)
                nursery.start_soon(live.run_agents, loop, own.append, MODEL)
            for at in trio.current_time() + np.arange(*loops[0].counted, 2):
                await trio.sleep_until(at)
                gauges.append(await trio.to_thread.run_sync(read_gauges))
                cpu.append((trio.current_time(), busiest_cpu_secs(engine._process.pid)))

    config = "".join(f'[[client_keys]]\nname = "{key}"\nkey = "{key}"\n' for key in keys)
    preemptions = total(url, "vllm:num_preemptions_total")
    with Router(folder, f'{config}[[workers]]\nurl = "{url}"\n') as router:
        router.wait_ready("/readiness")
        trio.run(drive, router)
    preemptions = total(url, "vllm:num_preemptions_total") - preemptions

    print(f"\nKeys: {', '.join(keys)}")
    for crowd, loop, own in zip(load.crowds, loops, results, strict=True):
        print(describe(crowd, loop, own), *failures(own), sep="\n")
    running, waiting, usage = np.mean(gauges, axis=0)
    secs, cpu_secs = np.subtract(cpu[-1], cpu[0])
    print(
        f"In vLLM, on average: {running:.1f} running, {waiting:.1f} waiting, "
        f"{usage:.0%} of the cache in use; {preemptions:.0f} preemptions in all\n"
        f"It had {cpu_secs / secs:.0%} of a core; rates compare only where that is alike.",
        flush=True,
    )


def busiest_cpu_secs(pid):
    """The model runs in a grandchild of vLLM's server, while the others spin in wait for it."""
    return max([peers.cpu_secs(pid), *map(busiest_cpu_secs, children_of(pid))])


def describe(crowd, loop, results):
    summary = summarise_agents(results, loop.agents, loop.counted)
    done = [r for r in results if r.at + r.total_secs >= loop.counted[0]]
    waits = [r.first_token_secs for r in done if not (r.error or r.unfinished)] or [np.nan]
    return (
        f"{crowd.clients} clients, {crowd.sizes[0]} tokens in and {crowd.sizes[1]} out: "
        f"{summary.turns_per_sec:.2f} requests/s, {summary.failed} failed, "
        f"{'first token' if crowd.streamed else 'answer'} after {summary.mean_ttft:.2f} s "
        f"(p95 {np.percentile(waits, 95):.2f} s)"
    )


if __name__ == "__main__":
    main()
