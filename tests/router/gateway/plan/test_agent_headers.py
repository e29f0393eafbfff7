"""What coding agents' headers say of a request."""

import pytest

from messages.routing import Route
from router.gateway.plan.agents import agent_of
from tests.router.gateway.rig import CHAT, Worker, running

CLAUDE = {"x-claude-code-session-id": "s"}
SUBAGENT = CLAUDE | {"x-claude-code-agent-id": "a"}
CODEX = {"thread-id": "s", "session-id": "s"}
OPENCODE = {"x-session-id": "s", "x-session-affinity": "s"}
DYNAMO = {"x-dynamo-session-id": "s"}


def read(headers, tenant="", seed=7):
    return agent_of(headers, tenant, seed)


@pytest.mark.parametrize(
    ("client", "parent", "child"),
    [
        ("claude_code", CLAUDE, SUBAGENT),
        (
            "claude_code",
            SUBAGENT,
            CLAUDE | {"x-claude-code-agent-id": "b", "x-claude-code-parent-agent-id": "a"},
        ),
        ("codex", CODEX, CODEX | {"thread-id": "t", "x-codex-parent-thread-id": "s"}),
        ("codex", {"thread_id": "s"}, {"thread_id": "t", "x-codex-parent-thread-id": "s"}),
        ("opencode", OPENCODE, {"x-session-affinity": "t", "x-parent-session-id": "s"}),
        (
            "dynamo",
            DYNAMO,
            CLAUDE | {"x-dynamo-session-id": "t", "x-dynamo-parent-session-id": "s"},
        ),
    ],
)
def test_a_subagent_has_its_own_session_and_names_its_parent(client, parent, child):
    above, below = read(parent), read(child)
    assert above.client == below.client == client
    assert below.subagent and below.parent == above.session != below.session
    assert above.subagent is (parent is SUBAGENT) is (above.parent is not None)


@pytest.mark.parametrize(
    ("headers", "starts_afresh", "is_last"),
    [
        (CLAUDE | {"x-claude-code-request-class": "main"}, False, False),
        (CLAUDE | {"x-claude-code-request-class": "compaction"}, False, True),
        (CLAUDE | {"x-claude-code-context-compacted": "auto"}, True, False),
        (CODEX | {"x-codex-turn-metadata": '{"request_kind":"compaction","x":1}'}, False, True),
        (CODEX | {"x-codex-turn-metadata": '{"request_kind":"turn"}'}, False, False),
        (CODEX | {"x-codex-turn-metadata": '{"x":' + "[" * 9000}, False, False),
        (CODEX | {"x-codex-turn-metadata": "\xff"}, False, False),
        (DYNAMO | {"x-dynamo-session-final": "True"}, False, True),
    ],
)
def test_signs_that_a_context_is_finished(headers, starts_afresh, is_last):
    agent = read(headers)
    assert (agent.starts_afresh, agent.is_last) == (starts_afresh, is_last)
    assert agent.session == read(DYNAMO).session


def test_a_side_request_does_not_stand_for_its_conversation():
    aside = read(CLAUDE | {"x-claude-code-request-class": "auxiliary"})
    assert aside.is_last and aside.parent == read(CLAUDE).session != aside.session


def test_the_hash_depends_on_the_tenant_and_the_shared_key():
    sessions = [read(CLAUDE, *given).session for given in [("a", 1), ("b", 1), ("a", 2), ("a", 1)]]
    assert len(set(sessions)) == 3 and sessions[0] == sessions[3]


@pytest.mark.parametrize("bad", ["", "a" * 513, "a\tb"])
def test_a_malformed_id_is_ignored(bad):
    assert read({"thread-id": bad}) is None
    assert read(CLAUDE | {"x-dynamo-session-id": bad, "x-claude-code-agent-id": bad}) == read(
        CLAUDE
    )


async def test_only_x_session_id_ties_a_request_to_a_worker():
    async with running(worker := Worker()) as rig:
        for headers in (CLAUDE, OPENCODE, {"x-session-id": "s"}):
            await rig.post(CHAT, headers)
        requests = [route.request for route in rig.told(Route)]
    told = [(each.agent and each.agent.client, each.session) for each in requests]
    assert told == [("claude_code", None), ("opencode", "s"), (None, "s")]
    assert requests[0].body_bytes == len(worker.requests[0].body)
