"""Finds the prompt in a body of any API and flattens it to bytes, without a tokenizer.

This runs for every request. The bytes of a conversation only grow at the end as turns are added.
"""

import json
from collections.abc import Callable
from typing import Any, Literal

import msgspec
from xxhash import xxh3_64_intdigest, xxh3_128_digest, xxh3_128_hexdigest

from actors.blockkeys import ROUGH_BLOCK_BYTES, TOKEN_BYTES, chain, pack_tokens
from messages.media import MAX_MEDIA
from router.engines.chat_format import BILLING_LINE
from router.prompts.media.names import PROMPT_MEDIA
from router.prompts.rough.changing_heads import OPENING_CHARACTERS
from router.prompts.turn_cache import Recall
from router.prompts.turns import Stretch, Turns

# Which API a conversation is written in; "ids" and "text" are bare prompts. The tokens that an
# engine makes of an "opaque" prompt cannot be known here.
Form = Literal["ids", "text", "chat", "responses", "messages", "opaque"]

_HEAD_TOKENS = 256
_HEAD_CHARACTERS = 1024
_MEDIA_BYTES = 512 * TOKEN_BYTES  # a guess at the tokens of one image or clip
_ITEM_COST = 256  # visiting an item takes about as long as hashing this many bytes
_MAX_ITEMS_COST = 2**18 * _ITEM_COST
_MAX_DEPTH = 8
_MAX_HASHED_BYTES = 16 * 2**20

_FORMS: dict[str, Form] = {
    "/chat/completions": "chat",
    "/messages": "messages",
    "/responses": "responses",
}
_PROMPT_FIELDS = ("prompt", "input", "text", "input_ids", "token_ids", "content", "texts", "inputs")
_PAIR_FIELDS = ("query", "queries", "text_1", "data_1", "documents", "items", "text_2", "data_2")
# Each makes the engine's tokens depend on something that the router does not have or run.
_OPAQUE_FIELDS = (
    "chat_template",
    "truncate_prompt_tokens",
    "suffix",
    "previous_response_id",
    "previous_input_messages",
)
_UNUSUAL_FIELDS = frozenset((*PROMPT_MEDIA, *_OPAQUE_FIELDS))
_TEXT_FIELDS = (
    *("role", "name", "reasoning", "reasoning_content", "thinking"),
    *("text", "refusal", "content", "output", "tool_name"),
)
_CALL_FIELDS = ("tool_calls", "arguments", "input", "tool")
# A part of any other type counts as media, which errs towards giving no credit.
_TEXT_TYPES = (
    *("text", "input_text", "output_text", "refusal", "message"),
    *("thinking", "reasoning", "reasoning_text", "summary_text"),
    *("tool_use", "tool_result", "function_call", "function_call_output"),
    *("custom_tool_call", "custom_tool_call_output", "redacted_thinking"),
    *("tool_reference", "tool_addition", "tool_removal"),
)


class TooLarge(Exception):
    """The body needs more work than the budget allows."""


class FlatPrompt(msgspec.Struct):
    form: Form
    data: bytes  # packed ids or flattened text; of a batch, the first prompt's
    length: int  # of `data`, which for `Turns` holds only the start
    size: int  # as `length`, but of the whole batch
    characters: int
    head: int | None
    text: str = ""  # the prompt, if the form is "text"
    opening: str = ""  # how it begins after its tools, if it is long enough to be worth caching
    rough: list[int] = []  # the keys of its rough blocks


class _Addition(msgspec.Struct, array_like=True):
    """What a stretch of messages adds to all that comes before it."""

    rough: list[int]
    left_over: bytes  # short of a whole block
    length: int
    characters: int
    media: int
    items_cost: int


_decode_addition = msgspec.msgpack.Decoder(_Addition).decode


def flatten(
    path: str,
    body: dict[str, Any],
    budget: float,
    kept_of_billing: Callable[[str], str],
    root: int | None,
    recall: Recall,
) -> FlatPrompt:
    """`budget` is in bytes of text; past it this raises `TooLarge` before doing the work.

    Without a `root` there are no rough blocks.
    """
    flat = _Flattener(budget, kept_of_billing)
    found = _find(path, body, flat)
    if root is not None:
        found.rough = chain(found.data[:_MAX_HASHED_BYTES], ROUGH_BLOCK_BYTES, root)
    if flat.unread:
        flat.add_unread(found, recall)
    return found


def conversation_form(path: str, body: dict[str, Any]) -> Form | None:
    """The form that a conversation would have without its media, unless that is opaque too."""
    if any(map(body.get, _UNUSUAL_FIELDS)):
        return None
    return next((form for end, form in _FORMS.items() if path.endswith(end)), None)


def _find(path: str, body: dict[str, Any], flat: "_Flattener") -> FlatPrompt:
    opaque = False
    if not _UNUSUAL_FIELDS.isdisjoint(body):
        opaque = any(body.get(field) for field in _OPAQUE_FIELDS)
        for field in PROMPT_MEDIA:
            if body.get(field):
                flat.add_media(body[field])  # first, since its place in the text is unknown

    form: Form = "opaque"
    if path.endswith("/responses"):
        form = "responses"
        turns = body.get("input")
        turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
        flat.add_conversation(body.get("tools"), body.get("instructions"), turns)
    elif "messages" in body:
        if path.endswith("/messages"):
            form = "messages"
        elif path.endswith("/chat/completions"):
            form = "chat"
        flat.add_conversation(body.get("tools"), body.get("system"), body["messages"])
    elif pair := [body[field] for field in _PAIR_FIELDS if body.get(field)]:
        flat.add(pair)
    else:
        prompt = next((body[field] for field in _PROMPT_FIELDS if body.get(field)), "")
        return _bare_prompt(prompt, flat, opaque)
    return flat.finish("opaque" if opaque else form)


def _bare_prompt(prompt: Any, flat: "_Flattener", opaque: bool) -> FlatPrompt:
    is_batch = isinstance(prompt, list) and not isinstance(prompt[0], int)
    first, others = prompt, []
    if is_batch:
        flat.visit(len(prompt))
        first, others = prompt[0], prompt[1:]
    characters = sum(len(other) for other in others if isinstance(other, str))
    ids = sum(len(other) for other in others if isinstance(other, list))

    if isinstance(first, list) and first and isinstance(first[0], int):
        flat.spend(len(first) * 2 * TOKEN_BYTES)
        data = "".join(flat.pieces).encode() + pack_tokens(first)
        head = xxh3_64_intdigest(data[: _HEAD_TOKENS * TOKEN_BYTES])
        form: Form = "opaque" if opaque or flat.media else "ids"
        found = FlatPrompt(form, data, len(data), len(data), 0, head)
    else:
        flat.add(first)
        is_text = isinstance(first, str) and first != "" and not opaque
        found = flat.finish("text" if is_text else "opaque")
        found.text = first if is_text else ""
        found.characters += characters
    found.size += characters + ids * TOKEN_BYTES
    return found


class _Flattener:
    def __init__(self, budget: float, kept_of_billing: Callable[[str], str]) -> None:
        self._kept_of_billing = kept_of_billing
        self.pieces: list[str] = []
        self.unread: list[Stretch] = []
        self.media = 0
        self._after_tools = 0
        self._budget = budget
        self._items_cost = 0

    def spend(self, cost: int) -> None:
        self._budget -= cost
        if self._budget < 0:
            raise TooLarge

    def visit(self, items: int) -> None:
        self.spend(items * _ITEM_COST)
        self._items_cost += items * _ITEM_COST
        if self._items_cost > _MAX_ITEMS_COST:
            raise ValueError("too many items for a prompt")

    def add_conversation(self, tools: Any, system: Any, turns: Any) -> None:
        if tools:
            self.pieces.append(_json(tools).decode())
            self._after_tools = sum(map(len, self.pieces)) + len(self.pieces)
        if system:
            self.pieces.append("system")
            self.add(system)
        if type(turns) is not Turns:
            self.add(turns)
            return
        self.unread, enough = turns.stretches.copy(), self._after_tools + OPENING_CHARACTERS
        while self.unread and sum(map(len, self.pieces)) < enough:
            self.add(self.unread.pop(0).items)

    def add_unread(self, found: FlatPrompt, recall: Recall) -> None:
        """Gives `found` the sizes and keys that it would have with all of its text."""
        left_over, hashed = found.data[len(found.rough) * ROUGH_BLOCK_BYTES :], bool(found.rough)
        media, items_cost = self.media, self._items_cost
        for stretch in self.unread:
            parent, left_over = (found.rough[-1], left_over) if hashed else (None, b"")
            before = xxh3_128_digest(left_over + stretch.digest, parent or 0)
            key = ("flat", self._kept_of_billing, before)
            added = _decode_addition(recall.get(key, self._addition, stretch, left_over, parent))
            left_over = added.left_over
            found.rough += added.rough
            found.length += added.length
            found.characters += added.characters
            media += added.media
            items_cost += added.items_cost
            if media > MAX_MEDIA or items_cost > _MAX_ITEMS_COST:
                raise ValueError("too many items for a prompt")
        found.size = found.length
        if media:
            found.form = "opaque"

    def _addition(self, stretch: Stretch, left_over: bytes, parent: int | None) -> bytes:
        alone = _Flattener(self._budget, self._kept_of_billing)
        alone.pieces.append("")  # so that its first piece gets a separator too
        alone.add(stretch.items)
        flat = alone.finish("opaque")
        self._budget = alone._budget
        data = left_over + flat.data
        rough = [] if parent is None else chain(data, ROUGH_BLOCK_BYTES, parent)
        left_over = data[len(data) - len(data) % ROUGH_BLOCK_BYTES :]
        sizes = flat.length, flat.characters, alone.media, alone._items_cost
        return msgspec.msgpack.encode(_Addition(rough, left_over, *sizes))

    def add(self, value: Any, depth: int = 0) -> None:
        if isinstance(value, str):
            self.pieces.append(value)
        elif depth > _MAX_DEPTH:
            self.add_media(value)
        elif isinstance(value, dict):
            self._add_item(value, depth)
        elif isinstance(value, list):
            self.visit(len(value))
            for item in value:
                if type(item) is dict and len(item) == 2:  # nearly every message
                    role, content = item.get("role"), item.get("content")
                    if type(role) is str and type(content) is str:
                        self.pieces += (role, content)
                        continue
                self.add(item, depth + 1)

    def _add_item(self, item: dict[str, Any], depth: int) -> None:
        kind = item.get("type")
        untyped_text = kind is None and ("content" in item or item.keys() == {"text"})
        if not ("role" in item or kind in _TEXT_TYPES or untyped_text):
            # Clients move `cache_control` along from turn to turn.
            self.add_media({key: item[key] for key in item if key != "cache_control"})
            return
        if isinstance(text := item.get("text"), str) and text.startswith(BILLING_LINE):
            self.pieces += filter(None, [self._kept_of_billing(text)])
            return
        for field in _TEXT_FIELDS:
            if value := item.get(field):
                self.add(value, depth + 1)
        for field in _CALL_FIELDS:
            if value := item.get(field):
                self.pieces.append(_json(value).decode())

    def add_media(self, identity: Any) -> None:
        self.spend(2**30)  # it may hold megabytes, so it is never hashed under a budget
        self.media += 1
        if self.media > MAX_MEDIA:
            raise ValueError("too many media for a prompt")
        # As long as its tokens would be, so that the text before it is not credited with them.
        digest = xxh3_128_hexdigest(_json(identity))
        self.pieces.append(digest * (_MEDIA_BYTES // len(digest)))

    def finish(self, form: Form) -> FlatPrompt:
        length = sum(map(len, self.pieces))
        self.spend(length)
        text = "\0".join(self.pieces)
        data = text.encode("utf-8", "surrogatepass")
        start = text[:_HEAD_CHARACTERS].encode("utf-8", "surrogatepass")
        head = xxh3_64_intdigest(start) if length else None
        characters = length - self.media * _MEDIA_BYTES
        form = "opaque" if self.media else form
        found = FlatPrompt(form, data, len(data), len(data), characters, head)
        if len(text) >= (end := self._after_tools + OPENING_CHARACTERS):
            found.opening = text[self._after_tools : end]
        return found


def _json(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # a lone surrogate
        return json.dumps(value).encode()
