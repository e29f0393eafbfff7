"""A rig whose one worker's cache is just filled by agents that keep returning."""

from itertools import count

from messages.config import ClientKey
from messages.fleet import WorkerFacts
from messages.load import RankLoad
from tests.actors.selector.rig import Rig, prompt

SIZE, AGENTS, PAUSE = 32_000, 10, 10.0
_strangers = count(1000)


def turn(rig, topic, **fields):
    """That agent's whole context, which the one worker has, and a little more."""
    return rig.ask(prompt(SIZE + 64, shared=SIZE, topic=topic), **{"cached": [SIZE], **fields})


def cold_prompt(size=SIZE):
    return prompt(size, shared=size, topic=next(_strangers))


def stranger(rig, size=SIZE, **fields):
    return rig.ask(cold_prompt(size), **fields)


def work(rig, rounds=1, pause=PAUSE, returning=True, **fields):
    for _ in range(rounds):
        for agent in range(AGENTS):
            call = turn(rig, agent if returning else next(_strangers), **fields)
            rig.first_token(call)
            rig.finish(call)
            rig.wait(pause / AGENTS)


def full(capacity=(SIZE + 64) * AGENTS, rig=None, pause=PAUSE, returning=True, tenant="", **config):
    """One worker, whose cache the agents just fill."""
    rig = rig or Rig(0, **config)
    rig.add(WorkerFacts(kv_capacity_tokens=capacity))
    work(rig, 6, pause, returning, tenant=tenant)
    return rig


def keys(**settings):
    """Client keys, from each one's name and settings."""
    return tuple(ClientKey(name=name, key=name, **own) for name, own in settings.items())


def crowded(tenant="", **settings):
    """Its agents have also paused for longer, so they are expected after a few idle seconds."""
    rig = full(rig=Rig(0, **settings), tenant=tenant)
    work(rig, 2, pause=25, tenant=tenant)
    work(rig, tenant=tenant)
    return rig


def report_a_queue(rig, secs):
    for _ in range(secs // 2):
        rig.load(1, report=(RankLoad(running=4, waiting=4),), reported_at=rig.now)
        rig.wait(2)


def with_four_slots(**config):
    """One worker whose reports have shown that it runs four sequences, and queues the rest."""
    rig = Rig(1, client_keys=keys(a={}, b={}), **config)
    rig.finish(rig.ask(64, tenant="b"))
    calls = [rig.ask(64, tenant="a", streamed=False) for _ in range(8)]
    for _ in range(3):
        report_a_queue(rig, 2)
        calls.append(rig.ask(64, tenant="a", streamed=False))
    assert calls[-1].waiting
    return rig, calls
