"""Scripted workers and clients that several tests share."""

import json

from messages.config import ClientKey
from messages.fleet import WorkerFacts
from messages.routing import Finished
from tests.router.gateway.rig import (
    Worker,
)
from tests.support.waiting import eventually


def event(name, **fields):
    return f"event: {name}\ndata: {json.dumps({'type': name, **fields})}\n\n".encode()


def outcomes(rig):
    return [each.outcome for each in rig.told(Finished)]


def in_turn(*scripts):
    """One script for several workers, so that it does not matter which is picked first."""
    remaining = list(scripts)
    return lambda exchange: remaining.pop(0)(exchange)


def key(name, **settings):
    return ClientKey(name=name, key=name, **settings)


def auth(name):
    return {"x-api-key": name}


TWO = (key("a"), key("b"))


def pair(framework, prefill=None, decode=None, **spec):
    facts = WorkerFacts(models=("m",), framework=framework)
    return (
        Worker(prefill, facts=facts, role="prefill"),
        Worker(decode, facts=facts, role="decode", **spec),
    )


def bodies(worker):
    return [json.loads(seen.body) for seen in worker.requests]


KEYS = (ClientKey(name="team", key="k"),)
AUTH = {"authorization": "Bearer k"}
COUNTS = b'{"prompt_tokens":9,"completion_tokens":2,"prompt_tokens_details":{"cached_tokens":8}}'
USAGE = b'data: {"id":"c","choices":[],"usage":%b}\n\n' % COUNTS


def engine(name, script):
    return Worker(script, facts=WorkerFacts(models=("m",), framework=name))


async def counted(rig, prompt, cached, completion, estimated=False):
    def check():
        for name in ("tokens_total", "estimated_tokens_total"):
            kinds = ("prompt", "cached", "completion")
            found = [rig.metric(name, key="team", model="m", kind=kind) for kind in kinds]
            expected = [prompt, cached, completion]
            assert found == (expected if estimated or name == "tokens_total" else [None] * 3)
        return True

    await eventually(check, timeout=5)
