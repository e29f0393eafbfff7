"""The loads of the agents benchmark: who sends what, to which fleet, and what they should get."""

import math
from itertools import count
from random import Random
from typing import NamedTuple

import trio
from msgspec import Struct
from msgspec.structs import replace

from router.sim.replay.agents import ClosedLoop
from router.sim.replay.trace import SessionTurn

_MADE_UP_TURNS = 50


class Crowd(NamedTuple):
    """Clients that behave alike. Without `sizes`, they are coding agents."""

    clients: int
    key: str = ""
    streamed: bool = True
    gives_up_secs: float = math.inf  # without a first token; then it sends the turn again
    sizes: tuple[int, int] | None = None  # tokens in and out, of prompts that share nothing
    pause_secs: float = 0.0  # on average, between those


class Load(Struct, frozen=True):
    """A target is a figure, a comparison and a limit, which may be a share of another load's.

    The figure is of the first crowd, unless it starts with another's key and a dot.
    """

    crowds: tuple[Crowd, ...]
    targets: tuple = ()
    config: dict = {}
    engine: dict = {}
    workers: int = 8
    secs: tuple[float, float] = (1500, 400)  # of the run, and of its warm-up


def _agents(agents, *targets, engine=None, **crowd):
    return Load((Crowd(agents, **crowd),), targets, engine=engine or {})


def _no_worse(agents):
    return _agents(agents, ("turns_per_sec", ">=", 0.97, f"{agents}-unheld"))


def _crowded(agents):
    return _agents(
        agents, ("turns_per_sec", ">=", 2.3), ("mean_ttft", "<=", 0.5, f"{agents}-unheld")
    )


def _as_good(agents, **crowd):
    targets = ("turns_per_sec", ">=", 0.9, str(agents)), ("longest_ttft", "<=", 1500)
    return _agents(agents, *targets, **crowd)


def _beside_a_batch(chat_key, *targets):
    chats = Crowd(6, chat_key, sizes=(300, 60), pause_secs=1)
    batch = Crowd(64, "batch", streamed=False, sizes=(8000, 200))
    engine = {"kv_capacity_tokens": 200_000}
    return Load((batch, chats), targets, engine=engine, workers=2, secs=(150, 30))


_HOST_TIER = {"kv_capacity_tokens": 460_000, "host_capacity_tokens": 1_200_000}

LOADS = {
    "80": _no_worse(80),
    "112": _no_worse(112),
    "160": _agents(160, ("turns_per_sec", ">=", 2.45), ("longest_wait", "<=", 300)),
    "240": _crowded(240),
    "320": _crowded(320),
    **{f"{n}-unstreamed": _as_good(n, streamed=False) for n in (240, 320)},
    **{f"{n}-impatient": _as_good(n, gives_up_secs=300) for n in (240, 320)},
    **{
        f"{n}-host": _agents(n, ("turns_per_sec", ">=", 1.9), engine=_HOST_TIER) for n in (160, 240)
    },
    "two-keys": Load((Crowd(60, "small"), Crowd(180, "large")), (("share", ">=", 0.4),)),
    "batch": _beside_a_batch(
        "chat",
        ("turns_per_sec", ">=", 0.9, "batch-one-key"),
        ("chat.mean_ttft", "<=", 0.5),
        ("chat.p95_ttft", "<=", 1.5),
    ),
    # Only to compare with.
    **{
        f"{n}-unheld": replace(_agents(n), config={"cache_wait_secs": 0})
        for n in (80, 112, 240, 320)
    },
    "batch-one-key": _beside_a_batch("batch"),
}


class CrowdLoop(ClosedLoop):
    gives_up_secs = math.inf

    async def run(self, send, record):
        async def send_until_answered(row, at, until, session):
            began = trio.current_time()
            while True:
                waited = (now := trio.current_time()) - began
                patience = now + self.gives_up_secs / self.speedup
                result = await send(row, at, until._replace(first_token=patience), session)
                if not result.unfinished or trio.current_time() >= until.whole:
                    break
            return replace(
                result,
                first_token_secs=result.first_token_secs + waited,
                total_secs=result.total_secs + waited,
                queued_secs=None if result.queued_secs is None else result.queued_secs + waited,
            )

        await super().run(send_until_answered, record)


def loops_of(load, sessions, speedup, seed):
    """One for each crowd. Crowds of agents divide the sessions by their sizes."""
    loops, ids, first = [], count(10**9), 0
    for crowd in load.crowds:
        if crowd.sizes:
            own, join_secs = _made_up(crowd, ids, Random(seed)), 1
        else:
            share = round(len(sessions) * crowd.clients / sum(c.clients for c in load.crowds))
            own, first, join_secs = sessions[first : first + share], first + share, 120
        loops.append(loop := CrowdLoop(own, crowd.clients, *load.secs, speedup, seed, join_secs))
        loop.gives_up_secs = crowd.gives_up_secs
    return loops


def _made_up(crowd, ids, random):
    tokens_in, tokens_out = crowd.sizes

    def turn(session):
        blocks = [next(ids) for _ in range(math.ceil(tokens_in / 512))]
        pause_ms = round(random.expovariate(1) * crowd.pause_secs * 1000)
        return SessionTurn(session, tokens_in, tokens_out, blocks, pause_ms)

    return [[turn(session) for _ in range(_MADE_UP_TURNS)] for session in range(crowd.clients)]
