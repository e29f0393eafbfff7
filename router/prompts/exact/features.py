"""Which features of an API a request uses. Predictions are trusted or doubted for each set.

No client's text enters a set's hash, and the turns of one conversation mostly have the same one.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from xxhash import xxh32_intdigest

from router.apis.body import DecodedBody
from router.apis.turns import Stretch
from router.engines.chat_format import Json
from router.engines.client import as_table, as_tables
from router.prompts.media.names import MEDIA_TYPES
from router.prompts.rough.flattener import Form
from router.prompts.turn_cache import Memo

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


def feature_set_of(form: Form, body: DecodedBody, memo: Memo) -> int:
    """0 for token ids, for a plain completion, and for a chat of plain turns."""
    if form in ("ids", "opaque"):
        return 0
    if form == "text":
        features = {"bare"} if body.parsed.get("add_special_tokens") is False else set()
    else:
        features = {*_of_settings(body.parsed), *_of_turns(form, body.turns, memo)}
    if not features and form in ("text", "chat"):
        return 0
    return xxh32_intdigest(",".join([form, *sorted(features)]).encode()) or 1


def _of_settings(body: Json) -> Iterator[str]:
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


def _of_turns(form: Form, turns: Sequence[Stretch], memo: Memo) -> Iterator[str]:
    for number, stretch in enumerate(turns):
        yield from memo.of(stretch, _of_stretch, form, number > 0)
    if turns and as_table(turns[-1].messages[-1]).get("role") == "assistant":
        yield "final answer"


def _of_stretch(stretch: Stretch, form: Form, begun: bool) -> frozenset[str]:
    features = set()
    for position, turn in enumerate(as_tables(stretch.messages), begun):
        role = turn.get("role")
        if role in _PLAIN_ROLES and len(turn) == 2 and type(turn.get("content")) is str:
            continue
        if role == "system" and position:
            features.add("later system")
        if form == "chat" and (isinstance(turn.get("content"), list) or "name" in turn):
            features.add("rich turns")
        features.update(_of_item(turn, 0))
    return frozenset(features)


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
