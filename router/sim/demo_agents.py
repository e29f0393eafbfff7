"""The demo with coding agents whose contexts outgrow the caches, scaled down and sped up."""

import math

import trio

from messages.config import Config
from router.daemon import Daemon
from router.sim.demo import MODEL, open_demo
from router.sim.replay.agents import ClosedLoop
from router.sim.replay.live import LiveReplay
from router.sim.replay.results import Result, failures, summarise
from router.sim.replay.workloads import generate_sessions
from router.sim.settings import EngineSettings

AGENTS = 28
REPORT_SECS = 10.0

_SCALE = 0.25  # of real agents' lengths and pauses
_SPEEDUP = 4.0
_ENGINES = 2 * [
    EngineSettings(
        model=MODEL,
        block_size=256,
        kv_capacity_tokens=153_600,
        speed=_SPEEDUP,
        tokens_per_chunk=64,
        attention_cost=1 / _SCALE,  # as large a share of prefill as at full length
    )
]


async def run_agents_demo(
    config: Config, agents: int, *, task_status: trio.TaskStatus[Daemon] = trio.TASK_STATUS_IGNORED
) -> None:
    """Run until cancelled. The simulated workers replace any in `config`."""
    loop = ClosedLoop(generate_sessions(scale=_SCALE), agents, math.inf, speedup=_SPEEDUP)
    results: list[Result] = []
    async with open_demo(config, _ENGINES) as (daemon, _), trio.open_nursery() as nursery:
        print(_welcome(daemon, agents, config), flush=True)
        task_status.started(daemon)
        replay = LiveReplay(
            daemon.url, "chat", api_key=config.api_key, session_header="x-claude-code-session-id"
        )
        nursery.start_soon(replay.run_agents, loop, results.append, MODEL)
        started = trio.current_time()
        while True:
            await trio.sleep(REPORT_SECS)
            print(_progress(trio.current_time() - started, results), flush=True)
            results.clear()


def _welcome(daemon: Daemon, agents: int, config: Config) -> str:
    holding = (
        "Holding is off, so they will evict each other. Leave out --cache-wait-secs 0 to compare."
        if config.cache_wait_secs == 0
        else "Cold prompts are held to keep the others warm. Add --cache-wait-secs 0 to compare."
    )
    return f"""
warmroute is routing simulated coding agents to {len(_ENGINES)} simulated engines.

  Gateway    {daemon.url}
  Dashboard  {daemon.admin_url}

Over the next 30 s, {agents} agents join. The caches have room for about 14 of their contexts.
{holding}
Press Ctrl-C to stop.
"""


def _progress(secs: float, results: list[Result]) -> str:
    summary = summarise(results)
    turns = len(results) - summary.failed
    line = f"{secs:4.0f} s  {turns / REPORT_SECS:5.1f} turns a second"
    if turns:
        line += f"  {summary.cache_hits:4.0%} cache hits  median TTFT {summary.median_ttft:.2f} s"
    return "  ".join([line, *failures(results)])
