"""Finds the prompt in a body of any API and flattens it to bytes, without a tokenizer.

This runs for every request. The bytes of a conversation only grow at the end as turns are added.
Whatever else an engine may read is measured, so that no place in a body hides a long prompt.
"""

from array import array
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from actors.blockkeys import ROUGH_BLOCK_BYTES, TOKEN_BYTES, chain, pack_tokens
from router.apis.body import DecodedBody, Table
from router.apis.turns import Stretch
from router.prompts.budget import Budget
from router.prompts.chains import chain_onward
from router.prompts.media.blobs import hidden_bytes
from router.prompts.media.names import PROMPT_MEDIA
from router.prompts.rough import fields
from router.prompts.rough.changing_heads import WATCHED_CHARACTERS
from router.prompts.rough.flattener import FlatPrompt, Flattener, Form
from router.prompts.turn_cache import Memo

_HEAD_TOKENS = 256
_MAX_HASHED_BYTES = 16 * 2**20
_UNCOUNTED_BYTES = 1024  # more than a billing line has, or a body's usual settings

_CHAT_FIELDS = (*fields.CHAT_PREAMBLE, "system", "messages")
_FORMS: dict[str, Form] = {
    "/v1/chat/completions": "chat",
    "/v1/messages": "messages",
    "/v1/responses": "responses",
}


class _Addition(NamedTuple):
    """What a stretch of messages adds to all that comes before it."""

    rough: bytes  # its keys, packed
    left_over: bytes  # short of a whole block
    length: int
    characters: int
    media: int
    items: int
    left_out: int


def flatten(
    body: DecodedBody, framework: str, root: int | None, memo: Memo, budget: Budget
) -> FlatPrompt:
    """`budget` is in bytes of text. Without a `root` there are no rough blocks."""
    flat, unread = Flattener(framework, budget), list(body.turns)
    found, read = _find(body, flat, unread)
    if root is not None:
        found.rough = chain(found.data[:_MAX_HASHED_BYTES], ROUGH_BLOCK_BYTES, root)
    if unread:
        _add_unread(found, flat, unread, memo)
    if flat.left_out > _UNCOUNTED_BYTES:
        left_out = min(flat.left_out, len(body.raw))  # text can imitate an abridged string
        found.beyond += left_out
        found.characters += left_out
    if len(body.raw) > found.length + _UNCOUNTED_BYTES:
        found.aside = _bytes_aside(body, read, found.length, budget)
    return found


def conversation_form(body: DecodedBody) -> Form | None:
    """The form that a conversation would have without its media, unless that is opaque too."""
    is_opaque = any(map(body.parsed.get, fields.UNUSUAL_FIELDS))
    return None if is_opaque else _FORMS.get(body.endpoint.name)


def _find(
    body: DecodedBody, flat: Flattener, unread: list[Stretch]
) -> tuple[FlatPrompt, Collection[str]]:
    """Also gives the fields that it read."""
    parsed, opaque = body.parsed, False
    if not fields.UNUSUAL_FIELDS.isdisjoint(parsed):
        opaque = any(map(parsed.get, fields.OPAQUE_FIELDS))
        for item in filter(None, map(parsed.get, PROMPT_MEDIA)):
            flat.add_media(item)  # first, since its place in the text is unknown

    form, others = _FORMS.get(body.endpoint.name, "opaque"), []
    if form == "responses":
        read: Collection[str] = ("tools", "instructions", "input")
        flat.add_preamble([parsed.get("tools")], parsed.get("instructions"))
        question = parsed.get("input")
        flat.add(["user", question] if isinstance(question, str) else question)
    elif "messages" in parsed:
        read = _CHAT_FIELDS
        flat.add_preamble(map(parsed.get, fields.CHAT_PREAMBLE), parsed.get("system"))
        if chat := parsed["messages"]:  # those of a route that has no turns
            chat, *others = chat if _is_batch(chat, list) else [chat]
            flat.add(chat)
    elif any(map(parsed.get, fields.PAIR_FIELDS)):
        return _pairs(parsed, flat), fields.PAIR_FIELDS
    else:
        name = next(filter(parsed.get, fields.PROMPT_FIELDS), "prompt")
        return _bare_prompt(parsed.get(name) or "", flat, opaque), [name]
    _add_first_turns(flat, unread)
    found = flat.finish("opaque" if opaque else form)
    if others:
        _add_batch(found, flat, others, preamble=flat.tools_end)
    return found, read


def _is_batch(prompt: Any, of: type | tuple[type, ...] = (str, list, dict)) -> bool:
    return isinstance(prompt, list) and isinstance(prompt[0], of)


def _bare_prompt(prompt: Any, flat: Flattener, opaque: bool) -> FlatPrompt:
    first, *others = prompt if _is_batch(prompt) else [prompt]
    if isinstance(first, list) and first and isinstance(first[0], int):
        flat.budget.spend(len(first) * 2 * TOKEN_BYTES)
        data = "".join(flat.pieces).encode() + pack_tokens(first)
        head = xxh3_64_intdigest(data[: _HEAD_TOKENS * TOKEN_BYTES])
        form: Form = "opaque" if opaque or flat.media else "ids"
        found = FlatPrompt(form, data, len(data), len(first) * TOKEN_BYTES, head)
    else:
        flat.add(first)
        is_text = isinstance(first, str) and first != "" and not opaque
        found = flat.finish("text" if is_text else "opaque")
        found.text = first if is_text else ""
    if others:
        _add_batch(found, flat, others)
    return found


def _add_batch(found: FlatPrompt, flat: Flattener, others: list[Any], preamble: int = 0) -> None:
    """The prompts after the first, which are measured but have no keys."""
    rest = Flattener(flat.framework, flat.budget)
    sizes = rest.add_each(others)
    found.beyond = sum(sizes) + preamble * len(others)
    found.characters += rest.joined()[1] + preamble * len(others)
    found.longest = max(found.length, preamble + max(sizes))
    flat.left_out += rest.left_out


def _pairs(parsed: Table, flat: Flattener) -> FlatPrompt:
    """Each document is read together with its own query, or else with the only one."""
    queries: list[int] = []
    documents: list[int] = []
    for name in filter(parsed.get, fields.PAIR_FIELDS):
        sizes = flat.add_each(parsed[name] if _is_batch(parsed[name]) else [parsed[name]])
        (queries if name in fields.QUERY_FIELDS else documents).extend(sizes)
    found = flat.finish("opaque")
    if len(queries) == 1 and documents:
        found.beyond = queries[0] * (len(documents) - 1)
        found.characters += found.beyond
    found.longest = max(queries, default=0) + max(documents, default=0)
    return found


def _bytes_aside(body: DecodedBody, read: Collection[str], length: int, budget: Budget) -> int:
    budget.spend(len(body.raw) - max(length, sum(len(stretch.text) for stretch in body.turns)))
    names = (body.parsed.keys() - fields.SETTINGS).difference(read)
    encoded = msgspec.json.encode([body.parsed[name] for name in names])
    size = min(len(encoded) + hidden_bytes(encoded), len(body.raw))
    size = max(size, TOKEN_BYTES * encoded.count(b","))  # they may part token ids
    return size if size > _UNCOUNTED_BYTES else 0


def _add_first_turns(flat: Flattener, unread: list[Stretch]) -> None:
    """As many as give the prompt its head. A chat of one stretch is read whole."""
    is_whole, enough = len(unread) == 1, flat.tools_end + WATCHED_CHARACTERS
    while unread and (is_whole or sum(map(len, flat.pieces)) < enough):
        flat.add(unread.pop(0).messages)


def _add_unread(found: FlatPrompt, flat: Flattener, unread: Sequence[Stretch], memo: Memo) -> None:
    """Gives `found` the sizes and keys that it would have with all of its text."""
    left_over, hashed = found.data[len(found.rough) * ROUGH_BLOCK_BYTES :], bool(found.rough)
    for stretch in unread:
        before = (left_over, found.rough[-1]) if hashed else (b"", None)
        added = memo.of(stretch, _addition, flat.framework, *before, budget=flat.budget)
        left_over = added.left_over
        found.rough += array("Q", added.rough)
        found.length += added.length
        found.characters += added.characters
        flat.count(added.items, added.media)
        flat.left_out += added.left_out
    if flat.media:
        found.form = "opaque"


def _addition(
    stretch: Stretch, framework: str, left_over: bytes, parent: int | None, budget: Budget
) -> _Addition:
    alone = Flattener(framework, budget)
    alone.pieces.append("")  # so that its first piece gets a separator too
    alone.add(stretch.messages)
    (data, characters), rough = alone.joined(), b""
    if parent is not None:
        rough, left_over = chain_onward(left_over + data, ROUGH_BLOCK_BYTES, parent)
    tallies = len(data), characters, alone.media, alone.items, alone.left_out
    return _Addition(rough, left_over, *tallies)
