"""Agents in a closed loop: each sends a turn, waits for the whole answer, pauses, and goes on."""

import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from itertools import count
from random import Random
from typing import NamedTuple

import trio
from msgspec.structs import replace

from router.sim.replay.results import Record, Result
from router.sim.replay.trace import Session, TraceRow

_LONGEST_PAUSE_SECS = 60.0
_PAUSE_AFTER_FAILURE_SECS = 1.0  # at least, so that a refusing router is not flooded


class Patience(NamedTuple):
    """The clock's times at which a client gives up on a request."""

    whole: float = math.inf
    first_token: float = math.inf


# Takes a row, its seconds into the run, when to give up, and its session's id.
Send = Callable[[TraceRow, float, Patience, str], Awaitable[Result]]


class ClosedLoop(NamedTuple):
    """`speedup` makes the run, its warm-up and every pause that many times shorter."""

    sessions: list[Session]
    agents: int
    run_secs: float = 1500.0
    warmup_secs: float = 400.0
    speedup: float = 1.0
    seed: int = 0
    join_secs: float = 120.0  # the agents all start within this

    @property
    def counted(self) -> tuple[float, float]:
        """The seconds into the run between which a turn must end to be counted."""
        return self.warmup_secs / self.speedup, self.run_secs / self.speedup

    async def run(self, send: Send, record: Record) -> None:
        """Records every turn that was sent, even one that the end of the run cut short."""
        random, start = Random(self.seed), trio.current_time()
        end = start + self.run_secs / self.speedup
        supply = _endless(random.sample(self.sessions, len(self.sessions)))

        async def work(agent: int, session: Session, pause: float) -> None:
            turn = 0
            while (due := trio.current_time() + pause / self.speedup) < end:
                await trio.sleep_until(due)
                sent = session[turn]
                result = await send(sent.row(), due - start, Patience(end), str(sent.session_id))
                record(replace(result, agent=agent))
                if (turn := turn + 1) == len(session):
                    session, turn = next(supply), 0
                pause = min(session[turn].delay / 1000, _LONGEST_PAUSE_SECS)
                if result.error:
                    pause = max(pause, _PAUSE_AFTER_FAILURE_SECS)

        async with trio.open_nursery() as nursery:
            for agent, session in zip(range(self.agents), supply, strict=False):
                rest = session[random.randrange(len(session)) :]
                nursery.start_soon(work, agent, rest, random.uniform(0, self.join_secs))


def _endless(sessions: list[Session]) -> Iterator[Session]:
    """A session that comes round again has new blocks, apart from those that it shares."""
    yield from sessions
    users = Counter(
        id_ for session in sessions for id_ in set().union(*(turn.hash_ids for turn in session))
    )
    for lap in count(1):
        shift = lap * (max(users) - min(users) + 1)
        fresh = {id_: id_ if sharing > 1 else id_ + shift for id_, sharing in users.items()}
        for session in sessions:
            name = f"{session[0].session_id}.{lap}"
            yield [
                replace(turn, session_id=name, hash_ids=[fresh[id_] for id_ in turn.hash_ids])
                for turn in session
            ]
