"""One key's large bodies neither hold up another's, nor outlast their clients."""

import time

import trio

from messages.config import ClientKey
from router.apis import large_json
from router.process import threads
from tests.support.cluster import start_cluster
from tests.support.waiting import eventually

KEYS = tuple(ClientKey(name=name, key=name) for name in "ab")
A, B = ({"authorization": f"Bearer {name}"} for name in "ab")
LARGE = {"metadata": [12345] * 200_000}


async def test_slow_bodies_hold_up_no_other_key_and_stop_with_their_clients(nursery, monkeypatch):
    decoding = []

    def endless_for_a():
        if threads.working_for.get() == "a":
            decoding.append(None)
            try:
                while True:
                    time.sleep(0.01)
                    threads.checkpoint()
            finally:
                decoding.pop()

    monkeypatch.setattr(large_json, "checkpoint", endless_for_a)
    client = (await start_cluster(nursery, "none", client_keys=KEYS)).client
    async with trio.open_nursery() as slow:
        for _ in range(3):
            slow.start_soon(client.post, "/v1/chat/completions", client.chat_body("a", **LARGE), A)
        await eventually(lambda: len(decoding) == 2)
        await client.chat("Hi", B, **LARGE)
        slow.cancel_scope.cancel()
    await eventually(lambda: not decoding)


async def test_a_body_that_takes_too_long_is_refused(nursery, monkeypatch):
    monkeypatch.setattr(threads, "MAX_CPU_SECS", 0)
    client = (await start_cluster(nursery, "none")).client
    reply = await client.post("/v1/chat/completions", client.chat_body("a", **LARGE))
    assert (reply.status, reply.json["error"]["code"]) == (413, "payload_too_large")
