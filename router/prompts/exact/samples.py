"""Prompts on which a local tokenizer is compared with an engine's."""

from typing import TYPE_CHECKING

from actors.blockkeys import TOKEN_BYTES
from router.engines.chat_format import Json, function_tool

if TYPE_CHECKING:
    from router.prompts.exact.local import LocalTokenizer

_TEXT = "A naïve router sends 12,345 prompts\n\tto  東京, and doesn't look back."
_USER = {"role": "user", "content": _TEXT}
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Today's weather.", "parameters": _PARAMETERS}
SAMPLES: dict[str, Json] = {
    "plain text": {"prompt": _TEXT, "add_special_tokens": True},
    "a chat": {"messages": [_USER, {"role": "assistant", "content": "Go on."}, _USER]},
    "a system prompt": {"messages": [{"role": "system", "content": "Be brief."}, _USER]},
    "tools": {"messages": [_USER], "tools": [function_tool(FUNCTION)]},
}


def difference(local: "LocalTokenizer", framework: str, sample: Json, theirs: bytes) -> str | None:
    try:
        text = sample.get("prompt") or local.render(sample, framework)
        ours = local.encode(text, add_special_tokens="prompt" in sample)
    except Exception as error:  # a template can raise anything
        return f"it fails here ({reason(error)})"
    if ours == theirs:
        return None
    unequal = (i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
    alike = next(unequal, min(len(ours), len(theirs)))
    here, there, alike = (size // TOKEN_BYTES for size in (len(ours), len(theirs), alike))
    return f"{here} tokens here and {there} there, the first {alike} alike"


def reason(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
