"""Finds the prompt in a body of any API and flattens it to bytes, without a tokenizer.

This runs for every request. The bytes of a conversation only grow at the end as turns are added.
"""

from array import array
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from actors.blockkeys import ROUGH_BLOCK_BYTES, TOKEN_BYTES, chain, pack_tokens
from messages.media import MAX_MEDIA
from router.apis.body import DecodedBody
from router.apis.turns import Stretch
from router.engines import engine_for
from router.engines.chat_format import BILLING_LINE
from router.prompts.budget import Budget
from router.prompts.chains import chain_onward
from router.prompts.media.names import PROMPT_MEDIA
from router.prompts.rough.changing_heads import WATCHED_CHARACTERS
from router.prompts.turn_cache import Memo

# Which API a conversation is written in; "ids" and "text" are bare prompts. The tokens that an
# engine makes of an "opaque" prompt cannot be known here.
Form = Literal["ids", "text", "chat", "responses", "messages", "opaque"]

_HEAD_TOKENS = 256
_HEAD_CHARACTERS = 1024
_MEDIA_BYTES = 512 * TOKEN_BYTES  # a guess at the tokens of one image or clip
_ITEM_COST = 256  # visiting an item takes about as long as hashing this many bytes
_MAX_ITEMS = 2**18
_MAX_DEPTH = 8
_MAX_HASHED_BYTES = 16 * 2**20

_FORMS: dict[str, Form] = {
    "/v1/chat/completions": "chat",
    "/v1/messages": "messages",
    "/v1/responses": "responses",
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


class FlatPrompt(msgspec.Struct):
    form: Form
    data: bytes  # packed ids or flattened text; of a batch, the first prompt's
    length: int  # of `data`, which holds only the start of a long chat
    size: int  # as `length`, but of the whole batch
    characters: int
    head: int | None
    text: str = ""  # the prompt, if the form is "text"
    after_tools: str = ""  # the start of its text, if it is long enough to be worth caching
    rough: list[int] = []  # the keys of its rough blocks


class _Addition(NamedTuple):
    """What a stretch of messages adds to all that comes before it."""

    rough: bytes  # its keys, packed
    left_over: bytes  # short of a whole block
    length: int
    characters: int
    media: int
    items: int


def flatten(
    body: DecodedBody, framework: str, root: int | None, memo: Memo, budget: Budget
) -> FlatPrompt:
    """`budget` is in bytes of text. Without a `root` there are no rough blocks."""
    flat = _Flattener(framework, budget)
    found = _find(body, flat)
    if root is not None:
        found.rough = chain(found.data[:_MAX_HASHED_BYTES], ROUGH_BLOCK_BYTES, root)
    if flat.unread:
        flat.add_unread(found, memo)
    return found


def conversation_form(body: DecodedBody) -> Form | None:
    """The form that a conversation would have without its media, unless that is opaque too."""
    return None if any(map(body.parsed.get, _UNUSUAL_FIELDS)) else _FORMS.get(body.endpoint.name)


def _find(body: DecodedBody, flat: "_Flattener") -> FlatPrompt:
    parsed, opaque = body.parsed, False
    if not _UNUSUAL_FIELDS.isdisjoint(parsed):
        opaque = any(map(parsed.get, _OPAQUE_FIELDS))
        for item in filter(None, map(parsed.get, PROMPT_MEDIA)):
            flat.add_media(item)  # first, since its place in the text is unknown

    form = _FORMS.get(body.endpoint.name, "opaque")
    if form == "responses":
        flat.add_preamble(parsed.get("tools"), parsed.get("instructions"))
        question = parsed.get("input")
        flat.add(["user", question] if isinstance(question, str) else question)
    elif "messages" in parsed:
        flat.add_preamble(parsed.get("tools"), parsed.get("system"))
        flat.add(parsed["messages"])  # those of a route that has no turns
    elif pair := [parsed[field] for field in _PAIR_FIELDS if parsed.get(field)]:
        flat.add(pair)
        form = "opaque"
    else:
        return _bare_prompt(next(filter(None, map(parsed.get, _PROMPT_FIELDS)), ""), flat, opaque)
    flat.add_first_turns(body.turns)
    return flat.finish("opaque" if opaque else form)


def _addition(
    stretch: Stretch, framework: str, left_over: bytes, parent: int | None, budget: Budget
) -> _Addition:
    alone = _Flattener(framework, budget)
    alone.pieces.append("")  # so that its first piece gets a separator too
    alone.add(stretch.messages)
    flat = alone.finish("opaque")
    rough = b""
    if parent is not None:
        rough, left_over = chain_onward(left_over + flat.data, ROUGH_BLOCK_BYTES, parent)
    return _Addition(rough, left_over, flat.length, flat.characters, alone.media, alone.items)


def _bare_prompt(prompt: Any, flat: "_Flattener", opaque: bool) -> FlatPrompt:
    is_batch = isinstance(prompt, list) and not isinstance(prompt[0], int)
    first, others = prompt, []
    if is_batch:
        flat.visit(len(prompt))
        first, others = prompt[0], prompt[1:]
    characters = sum(len(other) for other in others if isinstance(other, str))
    ids = sum(len(other) for other in others if isinstance(other, list))

    if isinstance(first, list) and first and isinstance(first[0], int):
        flat.budget.spend(len(first) * 2 * TOKEN_BYTES)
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
    def __init__(self, framework: str, budget: Budget) -> None:
        self._framework, self.budget = framework, budget
        self.pieces: list[str] = []
        self.unread: list[Stretch] = []
        self.media = self.items = 0
        self._tools_end = 0

    def visit(self, items: int) -> None:
        self.budget.spend(items * _ITEM_COST)
        self._count(items=items)

    def _count(self, items: int = 0, media: int = 0) -> None:
        self.items += items
        self.media += media
        if self.items > _MAX_ITEMS or self.media > MAX_MEDIA:
            raise ValueError("too many items for a prompt")

    def add_preamble(self, tools: Any, system: Any) -> None:
        if tools:
            self.pieces.append(msgspec.json.encode(tools).decode())
            self._tools_end = sum(map(len, self.pieces)) + len(self.pieces)
        if system:
            self.pieces.append("system")
            self.add(system)

    def add_first_turns(self, turns: Sequence[Stretch]) -> None:
        """As many as give the prompt its head. A chat of one stretch is read whole."""
        self.unread, enough = list(turns), self._tools_end + WATCHED_CHARACTERS
        while self.unread and (len(turns) == 1 or sum(map(len, self.pieces)) < enough):
            self.add(self.unread.pop(0).messages)

    def add_unread(self, found: FlatPrompt, memo: Memo) -> None:
        """Gives `found` the sizes and keys that it would have with all of its text."""
        left_over, hashed = found.data[len(found.rough) * ROUGH_BLOCK_BYTES :], bool(found.rough)
        for stretch in self.unread:
            before = (left_over, found.rough[-1]) if hashed else (b"", None)
            added = memo.of(stretch, _addition, self._framework, *before, budget=self.budget)
            left_over = added.left_over
            found.rough += array("Q", added.rough)
            found.length += added.length
            found.characters += added.characters
            self._count(added.items, added.media)
        found.size = found.length
        if self.media:
            found.form = "opaque"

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
            self.pieces += filter(None, [engine_for(self._framework).kept_of_billing(text)])
            return
        for field in _TEXT_FIELDS:
            if value := item.get(field):
                self.add(value, depth + 1)
        for field in _CALL_FIELDS:
            if value := item.get(field):
                self.pieces.append(msgspec.json.encode(value).decode())

    def add_media(self, identity: Any) -> None:
        self.budget.spend(2**30)  # it may hold megabytes, so it is never hashed under a budget
        self._count(media=1)
        # As long as its tokens would be, so that the text before it is not credited with them.
        digest = xxh3_128_hexdigest(msgspec.json.encode(identity))
        self.pieces.append(digest * (_MEDIA_BYTES // len(digest)))

    def finish(self, form: Form) -> FlatPrompt:
        length = sum(map(len, self.pieces))
        self.budget.spend(length)
        text = "\0".join(self.pieces)
        data = text.encode()
        head = xxh3_64_intdigest(text[:_HEAD_CHARACTERS].encode()) if length else None
        characters = length - self.media * _MEDIA_BYTES
        form = "opaque" if self.media else form
        found = FlatPrompt(form, data, len(data), len(data), characters, head)
        if len(text) >= (end := self._tools_end + WATCHED_CHARACTERS):
            found.after_tools = text[self._tools_end : end]
        return found
