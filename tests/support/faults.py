"""What the tests of faults share: a worker as the operator sees it, and held requests."""

from contextlib import asynccontextmanager

import pytest
import trio
from prometheus_client.parser import text_string_to_metric_families

import router.sim.dialects
from router.prompts.exact.local import LocalTokenizer
from tests.support.sim.engine import Fault
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"


async def view(cluster, worker):
    return (await cluster.admin.get(f"/workers/{cluster.registered(worker).id}")).json


async def cause(cluster, worker):
    return ((await view(cluster, worker))["degraded"] or {}).get("cause")


async def families(cluster):
    return list(text_string_to_metric_families((await cluster.admin.get("/metrics")).body.decode()))


async def metric(cluster, name, **labels):
    return sum(
        sample.value
        for family in await families(cluster)
        for sample in family.samples
        if sample.name == f"warmroute_{name}" and labels.items() <= sample.labels.items()
    )


def pin(cluster, worker):
    """Headers for a cluster with `allow_pin_headers`."""
    return {"x-warmroute-pin-worker": str(cluster.registered(worker).id)}


def received(cluster):
    return [len(worker.engine.received) for worker in cluster.workers]


@asynccontextmanager
async def holding(cluster):
    """Engines answer nothing until the block ends. Yields `send(texts, ...)`, which returns once
    those chats have reached engines; they must all succeed in the end."""
    release = trio.Event()

    async def send(texts, headers=None, **fields):
        for worker in cluster.workers:
            worker.engine.faults.extend([Fault(hold=release)] * len(texts))
        expected = sum(received(cluster)) + len(texts)
        for text in texts:
            nursery.start_soon(lambda text=text: cluster.client.chat(text, headers, **fields))
        await eventually(lambda: sum(received(cluster)) == expected)
        for worker in cluster.workers:
            worker.engine.faults.clear()

    async with trio.open_nursery() as nursery:
        yield send
        release.set()


@pytest.fixture
def real_tokenizer(folder, monkeypatch):
    """Simulated engines use a real tokenizer and template. Gives its folder."""
    local = LocalTokenizer(folder)

    def encode_chat(messages, tools=None):
        return local.encode(local.render({"messages": messages, "tools": tools}, "vllm"), False)

    monkeypatch.setattr(router.sim.dialects, "encode", lambda text: local.encode(text, True))
    monkeypatch.setattr(router.sim.dialects, "encode_chat", encode_chat)
    return folder


@pytest.fixture
def wrong_template(tmp_path):
    path = tmp_path / "wrong.jinja"
    path.write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:")
    return str(path)
