"""Agents whose contexts overflow a real vLLM's KV cache, with and without holding.

`WARMROUTE_TEST_ENGINES=.venv/engines python -m tests.bench.thrash`, after `make test-vllm`.
The model is cut to one layer of random weights, so that one core prefills it in seconds.
"""

import argparse
import os
import re
import tempfile
from pathlib import Path
from random import Random
from urllib.request import ProxyHandler, build_opener

import trio

from router.sim.replay.agents import ClosedLoop
from router.sim.replay.live import LiveReplay
from router.sim.replay.results import AGENT_HEADINGS, failures, summarise_agents
from router.sim.replay.trace import TOKENS_PER_ID, SessionTurn
from tests.real.engines.servers import MODEL, Router, get, vllm_and_bridge, wait_until

SPEEDUP = 4  # agents join within 30 s
RUN_SECS, WARMUP_SECS, MEAN_PAUSE_SECS = 150, 50, 2
CONTEXT_TOKENS = range(5000, 7500, 64)  # of a session's turns
OUTPUT_TOKENS = 4
BLOCK_TOKENS, CACHE_BLOCKS = 32, 1600  # about eight contexts


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.thrash", description=__doc__)
    parser.add_argument("--agents", type=int, default=12)
    parser.add_argument("--waits", nargs="+", default=["0", "default"], help="cache_wait_secs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-feed", action="store_true", help="ignore the engine's KV events")
    arguments = parser.parse_args()
    loop = closed_loop(arguments.agents, arguments.seed)
    with tempfile.TemporaryDirectory() as name, small_vllm(Path(name)) as engine:
        engine.wait_ready()
        for wait in arguments.waits:
            measure(Path(name), engine.url, loop, wait, arguments.no_feed)


def small_vllm(folder, blocks=CACHE_BLOCKS):
    os.environ["VLLM_SERVER_DEV_MODE"] = "1"  # for /reset_prefix_cache
    engine, _ = vllm_and_bridge(folder)
    engine._command += [  # of a repeated flag, the last counts
        *("--hf-overrides", '{"num_hidden_layers": 1}', "--load-format", "dummy"),
        *("--max-model-len", "8192", "--max-num-seqs", "32"),
        *("--num-gpu-blocks-override", str(blocks)),
    ]
    return engine


def closed_loop(agents, seed):
    random = Random(seed)

    def turn(session, tokens):
        ids = [100 * session + n for n in range(-(-tokens // TOKENS_PER_ID))]
        pause = random.expovariate(1 / MEAN_PAUSE_SECS) * SPEEDUP
        return SessionTurn(session, tokens, OUTPUT_TOKENS, ids, 1000 * pause)

    sessions = [[turn(n, tokens) for tokens in CONTEXT_TOKENS] for n in range(10 * agents)]
    return ClosedLoop(sessions, agents, RUN_SECS * SPEEDUP, WARMUP_SECS * SPEEDUP, SPEEDUP, seed)


def measure(folder, url, loop, wait, no_feed):
    empty_cache(url)
    results, counts = [], []

    async def drive(router):
        live = LiveReplay(router.url, "chat")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(live.run_agents, loop, results.append, MODEL)
            start = trio.current_time()
            for secs in loop.counted:
                await trio.sleep_until(start + secs)
                counts.append(await trio.to_thread.run_sync(engine_counts, url))

    config = "" if wait == "default" else f"cache_wait_secs = {wait}\n"
    config += f'[[workers]]\nurl = "{url}"\n'
    with Router(folder, config + ('kv_events = "off"' if no_feed else "")) as router:
        router.wait_ready("/readiness")
        trio.run(drive, router)
        holds = samples(router._admin_url, "warmroute_cache_holds_total")

    hits, queries, preemptions = (after - before for before, after in zip(*counts, strict=True))
    cells = summarise_agents(results, loop.agents, loop.counted).cells()
    print(f"\n{loop.agents} agents, cache_wait_secs: {wait}")
    for heading, cell in zip(AGENT_HEADINGS, cells, strict=True):
        print(f"{heading}: {cell}")
    print(f"By vLLM's counters: {hits / queries:.1%} hits, {preemptions:.0f} preemptions")
    print(*holds, *failures(results), sep="\n", flush=True)


def empty_cache(url):
    # The engine keeps its cache if a request of the last run is still there.
    wait_until(lambda: not total(url, "vllm:num_requests_(?:running|waiting)"))
    build_opener(ProxyHandler({})).open(f"{url}/reset_prefix_cache", b"", 10).close()


def engine_counts(url):
    names = "prefix_cache_hits", "prefix_cache_queries", "num_preemptions"
    return [total(url, f"vllm:{name}_total") for name in names]


def total(url, metric):
    return sum(float(line.split()[-1]) for line in samples(url, metric))


def samples(url, metric):
    return re.findall(rf"^{metric}[{{ ].*", get(f"{url}/metrics").decode(), re.MULTILINE)


if __name__ == "__main__":
    main()
