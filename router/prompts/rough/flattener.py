"""Gathers the text of messages and their parts, in any API, and tallies what it leaves out."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import Any, Literal

import msgspec
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from actors.blockkeys import TOKEN_BYTES, pack_tokens
from messages.media import MAX_MEDIA
from router.engines import engine_for
from router.engines.chat_format import BILLING_LINE
from router.prompts.budget import Budget
from router.prompts.media.blobs import hidden_bytes
from router.prompts.rough import fields
from router.prompts.rough.changing_heads import WATCHED_CHARACTERS

# Which API a conversation is written in; "ids" and "text" are bare prompts. The tokens that an
# engine makes of an "opaque" prompt cannot be known here.
Form = Literal["ids", "text", "chat", "responses", "messages", "opaque"]

_HEAD_CHARACTERS = 1024
_WIDEST_CHARACTER = 4  # bytes
_LABEL_CHARACTERS = 64  # an unknown field with no more is an id or a mark, and may come and go
_MEDIA_BYTES = 512 * TOKEN_BYTES  # a guess at the tokens of one image or clip
_ITEM_COST = 256  # visiting an item takes about as long as hashing this many bytes
_USUAL_FIELDS = 16  # of an item; any more count as items themselves
_MAX_ITEMS = 2**18
_MAX_DEPTH = 8


class FlatPrompt(msgspec.Struct):
    form: Form
    data: bytes  # packed ids or flattened text; of a batch, the first prompt's
    length: int  # of `data`, which holds only the start of a long chat
    characters: int
    head: int | None
    beyond: int = 0  # further bytes that the engine reads, as the rest of a batch
    aside: int = 0  # and those in the body's other fields, which a template may show it
    longest: int = 0  # of a batch, the bytes of one sequence
    text: str = ""  # the prompt, if the form is "text"
    after_tools: str = ""  # the start of its text, if it is long enough to be worth caching
    rough: list[int] = []  # the keys of its rough blocks


class Flattener:
    def __init__(self, framework: str, budget: Budget) -> None:
        self.framework, self.budget = framework, budget
        self.pieces: list[str] = []
        self.media = self.items = self.tools_end = 0
        self.left_out = 0  # bytes of billing lines and abridged strings

    def visit(self, items: int) -> None:
        self.budget.spend(items * _ITEM_COST)
        self.count(items=items)

    def count(self, items: int = 0, media: int = 0) -> None:
        self.items += items
        self.media += media
        if self.items > _MAX_ITEMS or self.media > MAX_MEDIA:
            raise ValueError("too many items for a prompt")

    def add_preamble(self, tables: Iterable[Any], system: Any) -> None:
        """`tables` are tools and the like, which templates show as JSON."""
        for table in filter(None, tables):
            self.pieces.append(msgspec.json.encode(table).decode())
            self.tools_end = sum(map(len, self.pieces)) + len(self.pieces)
        if system:
            self.pieces.append("system")
            self.add(system)

    def add_each(self, prompts: list[Any]) -> list[int]:
        """Gives the bytes of each."""
        self.visit(len(prompts))
        start, ends = len(self.pieces), [0]
        for prompt in prompts:
            self.add(prompt, 1)
            ends.append(len(self.pieces) - start)
        self.budget.spend(sum(map(len, added := self.pieces[start:])))
        offsets = list(accumulate(map(len, map(str.encode, added)), initial=0))
        return [offsets[end] - offsets[begin] for begin, end in pairwise(ends)]

    def add(self, value: Any, depth: int = 0) -> None:
        if isinstance(value, str):
            self.pieces.append(value)
        elif isinstance(value, int):
            self.pieces.append(f"{value:{TOKEN_BYTES}x}")  # a token's id
        elif depth > _MAX_DEPTH:
            self.add_media(value)
            self.pieces += self._strings(value)
        elif isinstance(value, dict):
            self._add_item(value, depth)
        elif isinstance(value, list) and depth and value and type(value[0]) is int:
            self.budget.spend(len(value) * 2 * TOKEN_BYTES)
            self._add_stand_in(ids := pack_tokens(value), len(ids))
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
        if not ("role" in item or kind in fields.TEXT_TYPES or untyped_text):
            # Clients move `cache_control` along from turn to turn.
            self.add_media({key: item[key] for key in item if key != "cache_control"})
            self._add_unknown(item, fields.NOT_TEXT)
            return
        if isinstance(text := item.get("text"), str) and text.startswith(BILLING_LINE):
            item = item | {"text": (kept := engine_for(self.framework).kept_of_billing(text))}
            self.left_out += len(text.encode()) - len(kept.encode())
        for value in filter(None, map(item.get, fields.TEXT_FIELDS)):
            self.add(value, depth + 1)
        for value in filter(None, map(item.get, fields.CALL_FIELDS)):
            self.pieces.append(msgspec.json.encode(value).decode())
        if not fields.KNOWN_FIELDS.issuperset(item):
            self._add_unknown(item, fields.KNOWN_FIELDS)

    def _add_unknown(self, item: dict[str, Any], known: frozenset[str]) -> None:
        if len(item) > _USUAL_FIELDS:
            self.visit(len(item))
        for name in item:
            if name not in known and not _is_media(name, item):
                text = item[name]
                text = text if type(text) is str else "\0".join(self._strings(text))
                if len(name) + len(text) > _LABEL_CHARACTERS:
                    self.pieces += (name, text)

    def _strings(self, value: Any) -> Iterator[str]:
        """All that it holds, but for media."""
        if isinstance(value, dict):
            self.visit(len(value))
            for name in value:
                if name not in fields.NOT_TEXT and not _is_media(name, value):
                    yield name
                    yield from self._strings(value[name])
        elif isinstance(value, list):
            self.visit(len(value))
            for member in value:
                yield from self._strings(member)
        else:
            yield str(value)

    def add_media(self, identity: Any) -> None:
        self.budget.spend(2**30)  # it may hold megabytes, so it is never hashed under a budget
        self.count(media=1)
        # As long as its tokens would be, so that the text before it is not credited with them.
        self._add_stand_in(msgspec.json.encode(identity), _MEDIA_BYTES)

    def _add_stand_in(self, identity: bytes, length: int) -> None:
        digest = xxh3_128_hexdigest(identity)
        self.pieces.append((digest * (length // len(digest) + 1))[:length])

    def joined(self) -> tuple[bytes, int]:
        """All that it has gathered, and how many characters of that are text."""
        self.budget.spend(length := sum(map(len, self.pieces)))
        # Encoded apart, since one wide character would make Python widen all of the joined text.
        data = b"\0".join(map(str.encode, self.pieces))
        self.left_out += hidden_bytes(data)
        return data, length - self.media * _MEDIA_BYTES

    def finish(self, form: Form) -> FlatPrompt:
        (data, characters), end = self.joined(), self.tools_end + WATCHED_CHARACTERS
        text = data[: end * _WIDEST_CHARACTER].decode(errors="ignore")  # the last may be cut
        head = xxh3_64_intdigest(text[:_HEAD_CHARACTERS].encode()) if any(self.pieces) else None
        found = FlatPrompt("opaque" if self.media else form, data, len(data), characters, head)
        if len(text) >= end:
            found.after_tools = text[self.tools_end : end]
        return found


def _is_media(name: str, table: dict[str, Any]) -> bool:
    """Whether that field is no text, although fields of its name can be."""
    kind = table.get("type")
    if name == "data":
        return kind in fields.BINARY_TYPES or table.get("media_type") == "application/pdf"
    if name == "url":
        return str(table[name]).startswith("data:")
    return name == "result" and kind == "image_generation_call"
