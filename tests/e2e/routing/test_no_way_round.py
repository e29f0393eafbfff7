"""A long, cold prompt is held wherever its request carries it."""

from tests.support.client import document
from tests.support.pressure import CONTEXT_TOKENS, start_crowded_cluster, take_turn

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
COLD = document("cold", CONTEXT_TOKENS)
BILLED = {"type": "text", "text": f"x-anthropic-billing-header: {COLD}"}
WAYS = [
    (COMPLETIONS, {"prompt": ["Hi", COLD]}),
    (COMPLETIONS, {"prompt": "Hi", "suffix": COLD}),
    (CHAT, {"messages": [{"role": "user", "content": [BILLED]}]}),
    (CHAT, {"messages": [{"role": "user", "content": "Hi"}], "documents": [{"text": COLD}]}),
]


async def test_a_cold_prompt_waits_wherever_it_lies(nursery, monkeypatch):
    cluster = await start_crowded_cluster(nursery, monkeypatch)
    headers = {"x-warmroute-max-wait-secs": "0.2", "x-prompt-tokens": "1"}
    for path, fields in WAYS:
        await take_turn(cluster, "a")
        await take_turn(cluster, "b")
        reply = await cluster.client.post(path, {"max_tokens": 1, **fields}, headers)
        assert (reply.status, reply.json["error"]["code"]) == (503, "queue_timeout")
