"""Recognises coding agents by their headers. A new one is a function, and a line in `_CLIENTS`."""

from collections.abc import Callable
from hashlib import blake2b

import msgspec
from msgspec.structs import replace

from messages.routing import Agent
from router.http.wire import Headers

_LONGEST_ID = 512
_LONGEST_METADATA = 16384


class _TurnMetadata(msgspec.Struct):
    request_kind: str | None = None


def _dynamo(session: str, headers: Headers) -> Agent:
    parent = _id(headers, "x-dynamo-parent-session-id")
    final = headers.get("x-dynamo-session-final", "").lower() == "true"
    return Agent(
        client="dynamo", session=session, parent=parent, subagent=bool(parent), is_last=final
    )


def _claude_code(tree: str, headers: Headers) -> Agent:
    """Its session id covers a conversation and all of its subagents."""

    def within(header: str) -> str:
        return f"{tree}\0{agent}" if (agent := _id(headers, header)) else tree

    session, kind = within("x-claude-code-agent-id"), headers.get("x-claude-code-request-class")
    if kind == "auxiliary":  # such as making a title: it has the id, but not the context
        return Agent(client="claude_code", session=f"{session}\0\0", parent=session, is_last=True)
    compacted = headers.get("x-claude-code-context-compacted", "").lower()
    return Agent(
        client="claude_code",
        session=session,
        parent=within("x-claude-code-parent-agent-id") if session != tree else None,
        subagent=session != tree,
        starts_afresh=compacted not in ("", "0", "false"),
        is_last=kind == "compaction",
    )


def _codex(thread: str, headers: Headers) -> Agent:
    parent, metadata = (
        _id(headers, "x-codex-parent-thread-id"),
        headers.get("x-codex-turn-metadata", "{}"),
    )
    try:
        kind = msgspec.json.decode(metadata[:_LONGEST_METADATA], type=_TurnMetadata).request_kind
    except (ValueError, RecursionError):
        kind = None
    helper = headers.get("x-openai-subagent")
    return Agent(
        client="codex",
        session=thread,
        parent=parent,
        subagent=bool(parent) or helper not in (None, "", "compact"),
        is_last=kind == "compaction" or helper == "compact",
    )


def _opencode(session: str, headers: Headers) -> Agent:
    parent = _id(headers, "x-parent-session-id")
    return Agent(client="opencode", session=session, parent=parent, subagent=bool(parent))


# By the header with the session's id. The first that is well formed decides.
_CLIENTS: dict[str, Callable[[str, Headers], Agent]] = {
    "x-dynamo-session-id": _dynamo,
    "x-claude-code-session-id": _claude_code,
    "thread-id": _codex,
    "thread_id": _codex,
    "x-session-affinity": _opencode,
}
_ID_HEADERS = frozenset(_CLIENTS)


def agent_of(headers: Headers, tenant: str, seed: int) -> Agent | None:
    """Its ids are hashed with the tenant's name, under the key that replicas share."""
    if _ID_HEADERS.isdisjoint(headers):
        return None

    def hashed(name: str) -> str:
        text = f"{tenant}\0{name}".encode()
        return blake2b(text, key=seed.to_bytes(8), digest_size=12, person=b"session").hexdigest()

    for header, read in _CLIENTS.items():
        if session := _id(headers, header):
            agent = read(session, headers)
            parent = agent.parent and hashed(agent.parent)
            return replace(agent, session=hashed(agent.session), parent=parent)
    return None


def _id(headers: Headers, name: str) -> str | None:
    given = headers.get(name, "")
    return given if 0 < len(given) <= _LONGEST_ID and given.isprintable() else None
