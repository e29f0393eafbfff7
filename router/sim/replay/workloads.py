"""Generated workloads. Each keeps a fleet busy, but within what good routing can serve."""

import math
from collections.abc import Callable, Iterator
from itertools import count, islice
from random import Random
from typing import NamedTuple

from messages.recording import TOKENS_PER_ID
from router.sim.replay.trace import Session, SessionTurn, TraceRow

_LONGEST_PROMPT = 120_000
_CODING_SESSIONS = 200


class _Turn(NamedTuple):
    after_secs: float  # since the session's previous turn
    prompt_tokens: int
    output_tokens: int


class _Session(NamedTuple):
    """Each turn's prompt extends the last. The first starts with one of a few system prompts."""

    turns: list[_Turn]
    system: int = 0
    system_tokens: int = 0
    document_tokens: int = 0  # if there are any, each turn keeps only these, and asks anew


class Workload(NamedTuple):
    session: Callable[[Random], _Session]
    sessions_per_second: float  # for each engine of the reference speed
    streamed: bool = True
    engine_speeds: tuple[float, ...] = (1.0,)


def _around(random: Random, median: float, spread: float) -> int:
    """Log-normal, without its farthest tail."""
    return math.ceil(median * math.exp(min(random.gauss(0, spread), 3 * spread)))


def _short(random: Random) -> _Session:
    return _Session([_Turn(0, _around(random, 200, 0.7), _around(random, 100, 0.7))])


def _hot_prefix(random: Random) -> _Session:
    turn = _Turn(0, 8192 + _around(random, 300, 0.8), _around(random, 150, 0.7))
    return _Session([turn], system_tokens=8192)


def _agent(random: Random) -> _Session:
    turns, context, pause = [], 6144 + _around(random, 3000, 0.8), 0.0
    for _ in range(random.randint(5, 30)):
        output = _around(random, 120, 0.7)
        turns.append(_Turn(pause, context, output))
        context += output + _around(random, 1500, 1.0)  # a tool's result
        pause = 0.03 * output + random.expovariate(1 / 2)
    return _Session(turns, random.randrange(3), 6144)


def _conversation(random: Random) -> _Session:
    pasted_document = random.random() < 0.25
    turns, pause = [], 0.0
    context = 1024 + _around(random, 12_000 if pasted_document else 800, 0.9)
    for _ in range(1 + int(random.expovariate(1 / 2.5))):
        output = _around(random, 220, 0.7)
        turns.append(_Turn(pause, context, output))
        context += output + _around(random, 200, 1.2)
        pause = 0.05 * output + random.expovariate(1 / 10)
    return _Session(turns, random.randrange(8), 1024)


def _document(random: Random) -> _Session:
    document = 1024 + _around(random, 16_000, 0.6)
    turns = [
        _Turn(
            random.expovariate(1 / 10) if number else 0.0,
            document + _around(random, 300, 0.8),
            _around(random, 200, 0.7),
        )
        for number in range(1 + int(random.expovariate(1 / 5)))
    ]
    return _Session(turns, random.randrange(8), 1024, document)


WORKLOADS = {
    "conversations": Workload(_conversation, 1.6),
    "short": Workload(_short, 10.0),
    "hot_prefix": Workload(_hot_prefix, 5.0),
    "agents": Workload(_agent, 0.14),
    "documents": Workload(_document, 0.4),
    "non_streaming": Workload(_conversation, 1.6, streamed=False),
    "uneven": Workload(_conversation, 1.4, engine_speeds=(1.0, 1 / 3)),
}


def generate(workload: Workload, requests: int, fleet_speed: float, seed: int) -> list[TraceRow]:
    """The first `requests` to arrive, at a rate in proportion to the sum of the engines' speeds."""
    random, ids = Random(seed), count(1_000_000)
    rows: list[TraceRow] = []
    started = 0.0
    while True:
        rows += _rows(workload.session(random), started, ids)
        started += random.expovariate(workload.sessions_per_second * fleet_speed)
        if len(rows) > 2 * requests:
            rows = sorted(rows, key=lambda row: row.timestamp)[:requests]
            if rows[-1].timestamp < started * 1000:  # no later session can be among them
                return rows


def generate_sessions(seed: int = 0, scale: float = 1.0) -> list[Session]:
    """Coding agents' sessions. About 14 of their contexts fill a reference engine's cache.

    `scale` multiplies every length and pause: scale the engines' caches by as much.
    """
    random, ids = Random(seed), count(1_000_000)
    sessions = []
    for name in range(_CODING_SESSIONS):
        blocks = list(range(round(20 * scale)))  # the tools' definitions, common to all
        context, turns = 20_000 + _around(random, 30_000, 0.5), Session()
        for _ in range(random.randint(20, 70)):
            prompt, output = math.ceil(context * scale), _around(random, 300, 0.8)
            blocks += islice(ids, -(-prompt // TOKENS_PER_ID) - len(blocks))
            delay = _around(random, 10_000, 1.0) * scale if turns else 0
            turns.append(SessionTurn(name, prompt, math.ceil(output * scale), blocks.copy(), delay))
            context += output + _around(random, 700, 1.0)  # a tool's result
        sessions.append(turns)
    return sessions


def _rows(session: _Session, at: float, ids: Iterator[int]) -> Iterator[TraceRow]:
    blocks = [session.system * 1000 + n for n in range(session.system_tokens // TOKENS_PER_ID)]
    for turn in session.turns:
        if turn.prompt_tokens > _LONGEST_PROMPT:
            return
        if session.document_tokens:
            del blocks[session.document_tokens // TOKENS_PER_ID :]
        while len(blocks) * TOKENS_PER_ID < turn.prompt_tokens:
            blocks.append(next(ids))
        at += turn.after_secs
        yield TraceRow(at * 1000, turn.prompt_tokens, turn.output_tokens, blocks.copy())
