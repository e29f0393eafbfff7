import json
from collections import defaultdict
from itertools import pairwise

import pytest
import trio

from actors.runtime.snapshots import Published
from messages.config import Config
from router.http.server import HttpServer
from router.sim.replay.agents import ClosedLoop
from router.sim.replay.live import LiveReplay
from router.sim.replay.results import Result, summarise_agents
from router.sim.replay.trace import SessionTurn, TraceRow
from router.sim.replay.virtual import replay_agents
from router.sim.replay.workloads import generate_sessions
from router.sim.settings import EngineSettings
from router.sim.tokenizer import encode_chat


def session(name, *delays_secs):
    return [
        SessionTurn(name, 1024 + turn, 1, [0, name, name + 100], 1000 * delay)
        for turn, delay in enumerate(delays_secs)
    ]


async def sent_by(loop, secs=1.0, error=None):
    """Each turn's time, row and session, with answers that take `secs`."""
    sent = []

    async def send(row, at, until, name):
        sent.append((at, row, name))
        await trio.sleep(secs)
        return Result(at, row.input_length, secs, secs, error=error)

    await loop.run(send, lambda result: None)
    return sent


@pytest.mark.parametrize("speedup", [1, 4])
async def test_an_agent_pauses_after_each_answer_for_a_minute_at_most(autojump_clock, speedup):
    sent = await sent_by(ClosedLoop([session(1, 0, 5, 900)], 1, speedup=speedup))
    pauses = {
        (row.input_length - 1024, round((at - before - 1) * speedup, 6))
        for (before, *_), (at, row, _) in pairwise(sent)
    }
    assert pauses == {(0, 0), (1, 5), (2, 60)}
    assert sent[0][0] < 120 / speedup
    assert 1400 / speedup < sent[-1][0] < 1500 / speedup


async def test_a_reused_session_shares_only_the_common_blocks(autojump_clock):
    users = defaultdict(set)
    for _, row, name in await sent_by(ClosedLoop([session(1, 9, 9), session(2, 9, 9)], 5)):
        for id_ in row.hash_ids:
            users[id_].add(name)
    assert len(users.pop(0)) > 100
    assert {len(names) for names in users.values()} == {1}


async def test_a_refusing_router_is_not_flooded(autojump_clock):
    sent = await sent_by(ClosedLoop([session(1, 0)], 1, run_secs=200), secs=0, error="no")
    assert 80 <= len(sent) <= 200


def test_starved_agents_and_unfinished_waits_count():
    results = [
        Result(0, 100, 1, 2, 0, agent=1, queued_secs=0),  # in the warm-up
        Result(20, 100, 1, 2, 50, queued_secs=0.5),
        Result(30, 100, 3, 4, 100, queued_secs=0),
        Result(5, 100, 105, 105, agent=1, queued_secs=104, unfinished=True),
        Result(100, 100, 1, 10, queued_secs=0, unfinished=True),
    ]
    assert summarise_agents(results, 2, (10, 110)) == (0.02, 0.75, 2, 2, 105, 104, 0, 1, 0)


def test_the_end_of_a_run_cuts_a_wait_short_and_records_it():
    results, loop = [], ClosedLoop([session(1, 0)], 1, run_secs=150, warmup_secs=0)
    replay_agents(loop, Config(), [EngineSettings(speed=1e-5)], results.append)
    (cut,) = results
    assert cut.unfinished
    assert cut.at + cut.first_token_secs == pytest.approx(150)


def test_throughput_collapses_once_the_contexts_outgrow_the_caches_unless_some_wait():
    sessions = generate_sessions(scale=0.25)
    engines = [EngineSettings(kv_capacity_tokens=300_000, block_size=512, events=False)] * 2

    def run(agents, policy="cache_aware"):
        results, loop = [], ClosedLoop(sessions, agents, run_secs=260, warmup_secs=140)
        replay_agents(loop, Config(policy=policy), engines, results.append)
        return summarise_agents(results, agents, loop.counted)

    fitting, thrashing = run(24), run(48)
    assert fitting.cache_hits > 0.9
    assert thrashing.cache_hits < 0.3
    assert thrashing.turns_per_sec < 0.7 * fitting.turns_per_sec
    held = run(48, "fastest")
    assert held.cache_hits > 0.8
    assert held.turns_per_sec > 0.9 * fitting.turns_per_sec


def test_a_longer_chat_extends_a_shorter_one():
    short, long = (encode_chat(TraceRow(0, n, 1, [*range(20)]).chat()) for n in (5000, 10_000))
    assert long[: 5000 * 4] == short[: 5000 * 4]
    assert len(long) / 4 == pytest.approx(10_000, rel=0.01)


async def test_an_early_head_and_comments_are_not_a_first_token(nursery, mock_clock):
    seen, results = [], []

    async def hold_then_answer(exchange):
        seen.append(
            (exchange.path, exchange.headers["x-id"], json.loads(await exchange.read_body()))
        )
        exchange.start(200, {"content-type": "text/event-stream"})
        for _ in range(44):
            await exchange.send(b": waiting\n\n")
            await trio.testing.wait_all_tasks_blocked(0.002)
            mock_clock.jump(15)
        await exchange.end(b'data: {"choices": []}\n\ndata: [DONE]\n\n')

    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    nursery.start_soon(HttpServer(hold_then_answer, Published(Config())).serve, listeners)
    url = f"http://127.0.0.1:{listeners[0].socket.getsockname()[1]}"
    mock_clock.rate = 1
    loop = ClosedLoop([session(7, 0)], 1, run_secs=1e9, speedup=1e6)
    with trio.CancelScope() as scope:
        live = LiveReplay(url, "chat", session_header="x-id")
        await live.run_agents(loop, lambda result: (results.append(result), scope.cancel()), "sim")
    assert results[0].error is None
    assert results[0].first_token_secs > 660
    path, name, body = seen[0]
    assert (path, name, body["stream"]) == ("/v1/chat/completions", "7", True)
