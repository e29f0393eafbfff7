"""Prompts that warm a cache, and checks that their follow-ups hit."""

from itertools import count

import pytest

from tests.support.client import document


async def warm(cluster, names, **fields):
    """Send one document for each name, and return the replies."""
    replies = {name: await cluster.client.chat(document(name), **fields) for name in names}
    assert [reply.cached_tokens for reply in replies.values()] == [0] * len(replies)
    await cluster.settled()
    return replies


async def assert_follow_ups_hit(cluster, warmed, **fields):
    for name, first in reversed(warmed.items()):
        reply = await cluster.client.chat(document(name) + " And then?", **fields)
        assert reply.worker == first.worker
        assert reply.cached_tokens >= 4000
        if cluster.served(reply).feed == "none":
            assert reply.predicted_tokens == pytest.approx(reply.cached_tokens, rel=0.1)
        else:
            assert reply.predicted_tokens == reply.cached_tokens
    await cluster.settled()


ROOMY = {"kv_capacity_tokens": 2**24}
_names = count()


def fresh():
    return document(f"text {next(_names)}", 1000)
