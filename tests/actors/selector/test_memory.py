"""A new selector carries on from the memories of an old one."""

from random import Random

import msgspec
import pytest
from msgspec.structs import replace

from actors.selector import Succession
from actors.selector.memory import recollection
from actors.selector.state import Selector
from messages.config import WorkerSpec
from messages.fleet import WorkerFacts
from messages.load import ResumeSpeed
from messages.memory import Memory, Recollect, TakeMemories
from messages.routing import Announced, Constraints
from tests.actors.indexer.builders import keys_of
from tests.actors.selector.indexed_rig import A, B, C, Indexed
from tests.actors.selector.rig import QUEUES, Call, Rig, prompt

SIZE, AGENTS = 32_000, 10
FULL = WorkerFacts(kv_capacity_tokens=(SIZE + 64) * AGENTS, process="first")


def memories(rig, audience="later"):
    found, call = [], Call(0)
    rig.tell(Recollect(1, audience, call))
    while call.heard[-1] is not None:
        found += call.heard[-1]
        rig.tell(Recollect(1, None, call))
    return msgspec.msgpack.decode(msgspec.msgpack.encode(found), type=list[Memory])


def give(rig, pieces, age_secs=0.0):
    aged = [replace(each, age_secs=each.age_secs + age_secs) for each in pieces]
    rig.tell(TakeMemories(aged, call := Call(0)))
    settle(rig)
    assert call.heard == [None]
    return rig


def settle(rig):
    while rig.selector.memory.due_at <= rig.now:
        rig.tell()


def on(*facts):
    """Its clock is far from any other's."""
    rig = Rig(0)
    rig.now = 1e5
    for each in facts:
        rig.add(each)
    return rig


def turn(rig, agent):
    return rig.ask(prompt(SIZE + 64, shared=SIZE, topic=agent))


def work(rig, rounds=1):
    """Each agent returns every 10 s."""
    for agent in list(range(AGENTS)) * rounds:
        rig.first_token(call := turn(rig, agent))
        rig.finish(call)
        rig.wait(1)


def busy(facts=FULL):
    rig = Rig(0)
    rig.add(facts)
    work(rig, 6)
    return rig


def credited(rig, agent=0):
    return turn(rig, agent).heard[-1].credited_tokens


def branching(random, count):
    return [keys_of(random.choices((0, 0, 0, 1), k=random.randint(1, 12))) for _ in range(count)]


@pytest.mark.parametrize("seed", range(20))
def test_the_index_is_the_same_and_stays_so(seed):
    random, old, new = Random(seed), Indexed(40, 60, 500), Indexed(40, 60, 500)
    prompts = branching(random, 60)

    def serve(*rigs):
        keys, worker = random.choice(prompts), random.randint(1, 3)
        for rig in rigs:
            rig.serve(keys, worker=worker)

    def held(rig):
        return [rig.held(*prompts, worker=worker) for worker in (1, 2, 3)]

    for audience in ("successor", "news", "news"):
        for _ in range(30):
            serve(old)
        assert held(give(new, memories(old, audience))) == held(old)
    for _ in range(60):
        serve(old, new)
        assert held(new) == held(old)


def test_what_was_learned_before_the_memories_came_is_kept():
    old, new = Indexed(100), Indexed(100)
    fork = keys_of([0, 1, 2, 9, 9], root=1)
    old.serve(fork, A, B)
    new.serve(fork, C)
    assert give(new, memories(old)).held(A, B, C, fork) == [6, 6, 6, 5]


@pytest.mark.parametrize("announced_first", [True, False])
def test_a_running_prompt_that_is_announced_too_takes_its_room_once(announced_first):
    old, new = Indexed(12), Indexed(12)
    old.serve(A)
    announced = Announced([], [old.start(B).heard[-1].booked])
    new.tell(*[announced] * announced_first)
    give(new, memories(old)).tell(announced)
    assert new.selector.bookings.by_attempt and new.held(A, B) == [6, 6]


def test_news_is_only_what_has_changed():
    rig = Indexed(100, 100)
    rig.serve(A, B)
    memories(rig, "successor")
    assert memories(rig, "news") == []
    rig.serve(C)
    [news] = memories(rig, "news")
    assert len(news.runs) == 1 and not news.learned


def test_a_targets_share_goes_to_its_newest_prompts(monkeypatch):
    monkeypatch.setattr(recollection, "_FLEET_BYTES", 1400)
    old = Indexed(100, 100)
    old.serve(A, B, C)
    assert give(Indexed(100, 100), memories(old)).held(A, B, C) == [0, 6, 6]


def test_blocks_go_on_expiring_while_the_router_is_away():
    old = Indexed(None, cache_ttl_secs=60)
    old.serve(A)
    old.wait(30)
    old.serve(B)
    new = give(Indexed(None, cache_ttl_secs=60), memories(old), age_secs=40)
    assert new.held(A, B) == [0, 6]
    new.wait(25)
    assert new.held(B) == [0]


@pytest.mark.parametrize(("away_secs", "is_held"), [(0, True), (100, True), (3600, False)])
def test_contexts_are_still_expected_back_unless_the_router_was_long_away(away_secs, is_held):
    assert not on(FULL).ask(SIZE).waiting
    assert give(on(FULL), memories(busy()), away_secs).ask(SIZE).waiting == is_held


def test_the_time_away_does_not_count_as_a_pause_between_turns():
    new = give(on(FULL), memories(busy()), 100)
    work(new)
    gaps = [each.gap for each in new.selector.table.contexts["m"].returns.samples]
    assert len(gaps) == 7 * AGENTS and max(gaps[:-AGENTS]) < 11


def test_a_prompt_that_was_running_is_found_by_its_next_turn():
    old = on(FULL)
    turn(old, 0)
    assert credited(give(on(FULL), memories(old))) == SIZE


def test_an_evicted_context_is_looked_for_at_its_old_depth():
    old = busy(small := replace(FULL, kv_capacity_tokens=SIZE * 3))
    new, depths = give(on(small), memories(old)), []
    for rig in (old, new):
        long = rig.selector.table.contexts["m"].arrived(prompt(SIZE, SIZE, 0), None, rig.now)
        assert long.previous.was_evicted
        depths.append(rig.selector.table.target(1, 0).cache.depth_of(long.previous, long))
    assert depths[1] == pytest.approx(depths[0])


def test_a_held_prompt_keeps_its_place():
    old, cold = busy(), prompt(SIZE)
    assert old.ask(cold).waiting
    work(old)
    new = give(on(FULL), memories(old), 5)
    assert new.ask(cold).waiting
    [entry] = new.selector.admission.waiting()
    assert new.now - entry.waiting_since == pytest.approx(15, abs=0.5)


@pytest.mark.parametrize(
    ("then", "now", "away_secs", "is_kept"),
    [
        ("first", "first", 3600, True),
        ("first", "second", 1, False),
        ("first", None, 1, False),
        (None, None, 100, True),
        (None, None, 140, False),
    ],
)
def test_all_that_was_known_of_an_engine_goes_with_its_process(then, now, away_secs, is_kept):
    old = busy(replace(FULL, process=then))
    old.load(1, speed=QUEUES)
    old.selector.table.target(1, 0).cache.capacity.learned = 1e6
    new = give(on(replace(FULL, process=now)), memories(old), away_secs)
    target = new.selector.table.target(1, 0)
    assert list(target.worker.tracker.pending()) == [ResumeSpeed(QUEUES)] * is_kept
    assert (target.cache.capacity.tokens(target.worker) == 1e6) == is_kept
    assert credited(new) == SIZE * is_kept


def test_what_an_engine_lost_earlier_is_not_passed_on_under_its_new_process():
    old, restarted = busy(), replace(FULL, models=("m",), process="second")
    old.roster.discovered(1, restarted)
    old.publish()
    old.finish(turn(old, 1))
    new = give(on(restarted), memories(old))
    assert (credited(new, 0), credited(new, 1)) == (0, SIZE)


@pytest.mark.parametrize(("waited_secs", "expected"), [(10, SIZE), (700, 0)])
def test_memories_wait_for_their_worker_even_through_another_restart(waited_secs, expected):
    between = give(on(), memories(busy()))
    between.wait(waited_secs)
    new = give(on(), memories(between))
    new.add(FULL)
    settle(new)
    assert credited(new) == expected


def test_workers_and_sessions_are_matched_by_url():
    old, new = Rig(2), Rig(0)
    old.ask(prompt(SIZE, SIZE, 0), session="s", constraints=Constraints(pinned_worker=1))
    for url in ("http://w2", "http://w1"):
        worker = new.roster.add(WorkerSpec(url=url), "api")
        new.roster.discovered(worker.id, WorkerFacts(models=("m",)))
        new.publish()
        new.load(worker.id)
    give(new, memories(old))
    assert new.ask(prompt(SIZE, SIZE, 0)).worker == 2
    assert {new.ask(session="s").worker for _ in range(4)} == {2}


def test_a_crashed_selectors_table_is_salvaged_and_a_reader_is_not_misled():
    rig, succession, reader = Indexed(100), Succession(), Call(0)
    for keys in (A, B):
        rig.selector = Selector(rig.config, succession=succession)
        rig.load(1)
        settle(rig)
        rig.serve(keys)
    assert rig.held(A, B) == [6, 6]
    reader.close = lambda: reader.heard.append("closed")
    rig.tell(Recollect(1, None, reader))
    assert reader.heard == ["closed"]


def test_a_hybrid_model_is_still_presumed_to_resume_at_the_end_of_each_prompt():
    old, new = (Indexed(100, checkpoints="presumed") for _ in "ab")
    old.serve(A, B)
    assert give(new, memories(old)).held(A, [*B, 1], A[:3]) == [6, 6, 0]
