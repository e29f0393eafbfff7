import pytest
from msgspec.structs import replace

from messages.history import AttemptOutcome, Candidate, ExplainedDecision, NamedTarget
from router.admin.reasons import numbered, with_reasons
from tests.support.client import document
from tests.support.cluster import start_cluster
from tests.support.faults import holding


def decision(policy="fastest", costs=(1.0,), role="regular", result="ok"):
    return ExplainedDecision(
        request_id="r",
        at=0,
        model="m",
        role=role,
        basis=policy,
        prompt_tokens=1,
        queued_secs=0,
        chosen=NamedTarget(0, "http://gpu0", 0),
        cached_tokens=0,
        best_cached_tokens=0,
        index_fallback=False,
        session=None,
        held_for=None,
        outcome=AttemptOutcome(result=result),
        targets=len(costs),
        candidates=[
            Candidate(n, f"http://gpu{n}", 0, not n, {}, {"prefill": cost} if cost else {}, cost)
            for n, cost in enumerate(costs)
        ],
        excluded=[],
    )


@pytest.mark.parametrize(
    ("policy", "costs", "words"),
    [
        ("fastest", (0.1, 0.25), "lowest cost, 100 ms against 250 ms on gpu1"),
        ("fastest", (2.0001, 2.0), "2.0001 s against 2 s on gpu1. Costs within 2% count as a tie"),
        ("fastest", (0.1, 0.1), "tied for the lowest cost, 100 ms, and it had gone longest"),
        ("kv_cost", (8, 8), "8 blocks, and it was drawn at random"),
        ("kv_cost", (9, 8), "router_temperature"),
        ("mine", (9, 8), "9 against 8 on gpu1, but the policy mine picked it"),
        ("round_robin", (None, None), "next in turn"),
        ("plugin_failed", (None, None), "A plugin failed"),
        ("fastest", (1,), "only candidate"),
        ("queue_full", (), "No worker was chosen: queue full"),
    ],
)
def test_the_reason_follows_from_the_figures(policy, costs, words):
    assert words in with_reasons(decision(policy, costs)).why


@pytest.mark.parametrize(
    ("legs", "expected"),
    [
        ("encode encode decode prefill", "1 +1 +1 +1"),
        ("decode prefill! decode prefill", "1 +1 2 +2"),
        ("regular! regular! regular", "1 2 3"),
        ("regular! regular regular", "1 2 1"),  # the last is another request with the same id
        ("decode? regular", "1 +1"),
        ("prefill? decode prefill", "1 +1 +1"),
        ("decode? regular! decode? regular", "1 +1 2 +2"),
    ],
)
def test_legs_are_not_retries(legs, expected):
    """A leg with ! failed, and one with ? found no worker."""
    given = []
    for leg in legs.split():
        sent = decision(role=leg.rstrip("!?"), result="failed" if "!" in leg else "ok")
        given.append(replace(sent, chosen=None, outcome=None) if "?" in leg else sent)
    assert " ".join(f"{'+' * d.further_leg}{d.attempt}" for d in numbered(given)) == expected


async def test_cache_aware_says_which_rule_it_applied(nursery):
    settings = {"balance_abs_threshold": 0}
    cluster = await start_cluster(nursery, "zmq", "zmq", policy="cache_aware")

    async def applied():
        body = cluster.client.chat_body(document("a"))
        [attempt] = (await cluster.admin.post("/explain", body)).json["attempts"]
        assert attempt["basis"] == "cache_aware"
        return attempt["rule"], attempt["why"][:30]

    assert await applied() == ("miss", "No worker held enough of the p")
    await cluster.client.chat(document("a"))
    await cluster.settled()
    assert await applied() == ("best_holder", "It held the longest prefix of ")
    await cluster.daemon.reload(replace(cluster.config, policy_settings=settings))
    async with holding(cluster) as send:
        await send([document("a")])
        assert await applied() == ("spill", "The best holder of the prefix ")
