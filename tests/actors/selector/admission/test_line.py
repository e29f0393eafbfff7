"""Two properties of the line of cold prompts: nobody passes it, and nobody is held for nothing."""

from random import Random

import pytest
from msgspec.structs import replace

from messages.fleet import WorkerFacts
from messages.routing import Agent, Constraints, Leg
from tests.actors.selector.crowded import SIZE, cold_prompt, crowded, full, keys, stranger, work
from tests.actors.selector.rig import QUEUES, prompt

WANTED = 100_000  # tokens


def disguise(random):
    """Fields that a client may choose, none of which should make a difference."""
    options = {
        "session": str(random.random()),
        "agent": Agent(client="codex", session=str(random.random()), starts_afresh=True),
        "streamed": False,
        "routing_key": "k",
        "max_wait_secs": random.choice([0, 1, 500]),
        "constraints": Constraints(pinned_worker=1),
    }
    return {name: value for name, value in options.items() if random.random() < 0.3}


def grow_in_steps(rig, random):
    topic, cached, fields = random.randrange(10**7, 10**8), 0, disguise(random)
    growth, ending = random.uniform(0, 0.9), random.choice(["ok", "cancelled"])
    junk = random.choice([0, 0.2])  # at the end of each step, so that the next does not extend it
    while cached < WANTED:
        size = (cached + max(random.randrange(1000, 3000), int(cached * growth))) // 64 * 64
        given = prompt(size + int(size * junk) // 64 * 64, shared=size, topic=topic)
        call = rig.ask(given, cached=[cached], **fields)
        if not call.worker:
            break
        rig.first_token(call)
        rig.finish(call, ending)
        cached = size
    return cached


def hide_in_a_batch(rig, random):
    first = prompt(random.choice([0, 64, 3000]))
    batch = replace(first, tokens=WANTED, longest=WANTED - first.tokens)
    return WANTED if rig.ask(batch, sequences=2, **disguise(random)).worker else 0


def flood_the_line(rig, random):
    calls = [stranger(rig, **disguise(random)) for _ in range(3 * rig.config.queue_size)]
    return SIZE * sum(bool(call.worker) for call in calls)


def flood_the_queue(rig, random):
    for _ in range(2 * rig.config.queue_size):
        rig.ask(2000)
    return WANTED if stranger(rig, WANTED, **disguise(random)).worker else 0


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("trick", [grow_in_steps, hide_in_a_batch, flood_the_line, flood_the_queue])
def test_nobody_passes_the_line(trick, seed):
    rig = crowded(speed=QUEUES, queue_size=8)
    first = stranger(rig)
    rig.wait(0.5)
    assert trick(rig, Random(seed)) < 12_000
    assert first.waiting


def test_a_conversation_that_grows_at_an_agents_pace_is_never_held():
    rig, size = crowded(), 12_800
    rig.finish(rig.ask(prompt(size, shared=size, topic=77), leg=Leg(spares_caches=False)))
    for _ in range(12):
        work(rig, 2)
        call = rig.ask(prompt(size + 1280, shared=size + 1280, topic=77), cached=[size])
        assert call.worker
        rig.finish(call)
        size += 1280


@pytest.mark.parametrize("seed", range(30))
def test_nobody_is_held_beside_a_worker_with_room(seed):
    random = Random(seed)
    tenants = random.choice([[""], ["a", "b"]])
    own = keys(**{name: {} for name in tenants if name})
    rig = crowded(tenants[0], client_keys=own)
    sessions = [None, "new", "old"]
    rig.finish(rig.ask(64, session="old", tenant=tenants[0]))  # so it is bound to the full worker
    pinned = [
        stranger(rig, constraints=Constraints(pinned_worker=1), tenant=tenants[0])
        for _ in range(random.randrange(3))
    ]
    earlier = [stranger(rig, session=random.choice(sessions), tenant=tenants[0]) for _ in range(3)]
    empty = rig.add(WorkerFacts(kv_capacity_tokens=10**7))
    later = [
        rig.ask(
            cold_prompt(random.randrange(5000, SIZE)),
            session=random.choice(sessions),
            tenant=tenants[0],
            streamed=random.random() < 0.5,
        )
        for _ in range(3)
    ]
    rig.wait(2.5)
    assert [call.worker for call in earlier + later] == [empty] * 6
    assert all(call.waiting for call in pinned)


def test_a_hard_session_waits_for_its_own_worker():
    rig = full(session_affinity="hard")
    rig.finish(rig.ask(64, session="s"))
    rig.add(WorkerFacts(kv_capacity_tokens=10**7))
    assert stranger(rig, session="s").waiting and stranger(rig).worker == 2
