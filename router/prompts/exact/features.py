"""Which features of an API a request uses. Predictions are trusted or doubted shape by shape.

No client's text enters a shape, and the turns of one conversation mostly have the same one.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
from xxhash import xxh32_intdigest

from router.engines.chat_format import Json
from router.engines.client import as_tables
from router.prompts.media.names import MEDIA_TYPES
from router.prompts.rough.flatten import Form
from router.prompts.turn_cache import Recall
from router.prompts.turns import Stretch, Turns

_MAX_TOOLS = 1024
_MAX_DEPTH = 3
_PLAIN_ROLES = ("user", "assistant")
# A field, key, type or role, and its feature. One that an option foretells shares the option's.
_FEATURES = {
    **dict.fromkeys(("tools", "tool", "tool_calls", "tool_use", "tool_result"), "tools"),
    **dict.fromkeys(("function_call", "function_call_output"), "tools"),
    **dict.fromkeys(("custom", "custom_tool_call", "custom_tool_call_output"), "custom"),
    **dict.fromkeys(("defer_loading", "tool_reference"), "deferred"),
    **dict.fromkeys(("tool_addition", "tool_removal"), "tool changes"),
    **dict.fromkeys(("reasoning", "reasoning_content", "reasoning_effort"), "reasoning"),
    **dict.fromkeys(("thinking", "redacted_thinking", "output_config"), "reasoning"),
    **dict.fromkeys(MEDIA_TYPES, "media"),
    **{
        word: word
        for word in (
            *("chat_template_kwargs", "documents", "continue_final_message", "response_format"),
            *("namespace", "strict", "format", "developer", "refusal"),
        )
    },
}
_decode = msgspec.msgpack.Decoder(tuple[list[str], str | None]).decode


def shape_of(form: Form, body: Json, recall: Recall) -> int:
    """0 for a plain completion, and for a chat of plain turns."""
    if form == "text":
        features = {"bare"} if body.get("add_special_tokens") is False else set()
    else:
        features = set(_features(form, body, recall))
    if not features and form in ("text", "chat"):
        return 0
    return xxh32_intdigest(",".join([form, *sorted(features)]).encode()) or 1


def _features(form: Form, body: Json, recall: Recall) -> Iterator[str]:
    yield from _set_in(body)
    if body.get("add_generation_prompt") is False or body.get("add_special_tokens"):
        yield "prompt options"
    if body.get("tools") and body.get("tool_choice") not in (None, "auto"):
        yield "tool choice"
    for tool in as_tables(body.get("tools"), _MAX_TOOLS):
        yield from _set_in(tool)
        yield from _set_in(tool.get("function"))
        if (kind := tool.get("type")) not in (None, "function"):
            yield _FEATURES.get(str(kind), "other tools")
    turns = body.get("input" if form == "responses" else "messages")
    if type(turns) is Turns:
        last_role = None
        for stretch in turns.stretches:
            key = ("shape", form, last_role is None, stretch.digest)
            features, role = _decode(recall.get(key, _of_stretch, form, stretch, last_role))
            last_role = role or last_role
            yield from features
    else:
        last_role = _last_role(turns := as_tables(turns))
        yield from _of_turns(form, turns, begun=False)
    if last_role == "assistant":
        yield "final answer"


def _of_stretch(form: Form, stretch: Stretch, role_before: str | None) -> bytes:
    turns = as_tables(stretch.items)
    features = set(_of_turns(form, turns, begun=role_before is not None))
    return msgspec.msgpack.encode((features, _last_role(turns)))


def _last_role(turns: list[Json]) -> str | None:
    if not turns:
        return None
    return "assistant" if turns[-1].get("role") == "assistant" else "other"


def _of_turns(form: Form, turns: list[Json], begun: bool) -> Iterator[str]:
    for position, turn in enumerate(turns, begun):
        role = turn.get("role")
        if role in _PLAIN_ROLES and len(turn) == 2 and type(turn.get("content")) is str:
            continue
        if role == "system" and position:
            yield "later system"
        if form == "chat" and (isinstance(turn.get("content"), list) or "name" in turn):
            yield "rich turns"
        yield from _of_item(turn, 0)


def _of_item(item: Json, depth: int) -> Iterator[str]:
    yield from _set_in(item)
    for word in (item.get("type"), item.get("role")):
        if isinstance(word, str) and word in _FEATURES:
            yield _FEATURES[word]
    for part in as_tables(item.get("content")) if depth < _MAX_DEPTH else ():
        yield from _of_item(part, depth + 1)


def _set_in(table: Any) -> list[str]:
    keys = table.keys() & _FEATURES.keys() if isinstance(table, dict) else ()
    return [_FEATURES[key] for key in keys if table[key]]
