"""Recognises a conversation that has no session id, by what its user said first."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from xxhash import xxh3_64

from router.apis.body import DecodedBody

_MOST_ITEMS = 16  # messages, and parts of each
_EDGE_CHARACTERS = 2048


def conversation_key(body: DecodedBody, seed: int) -> int | None:
    """A hash of the user's text before the first answer. A system prompt is shared, or changes."""
    digest, found = xxh3_64(seed=seed), False
    for message in islice(_messages(body), _MOST_ITEMS):
        role = message.get("role") if isinstance(message, dict) else None
        if role not in ("system", "developer", "user"):
            break
        for text in _texts(message.get("content")) if role == "user" else ():
            edges = text[:_EDGE_CHARACTERS] + text[-_EDGE_CHARACTERS:]
            digest.update(edges.encode())
            found = True
    return digest.intdigest() if found else None


def _messages(body: DecodedBody) -> Iterator[Any]:
    if isinstance(question := body.parsed.get(str(body.endpoint.turns_field)), str):
        yield {"role": "user", "content": question}
    for stretch in body.turns:
        yield from stretch.messages


def _texts(content: object) -> Iterator[str]:
    """The same whether or not a client wraps the text in parts, as it may for `cache_control`."""
    for part in content[:_MOST_ITEMS] if isinstance(content, list) else [content]:
        if isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
            yield text
