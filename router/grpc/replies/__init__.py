"""From a model's tokens to text, reasoning and tool calls, for workers that send only tokens.

A new format is an entry in one of the tables of `formats.py`.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from messages.config import ModelSettings
from router.grpc.replies.formats import REASONING_FORMATS, TOOL_FORMATS

OFF = "none"

# A tag, a field or a switch that only the template of a reasoning model has.
_SIGN_OF_REASONING = re.compile(
    r"[<\[◁][^\s<>\[\]]{0,32}(think|thought|reason|channel)[^\s<>\[\]]{0,32}[>\]▷]"
    r"|reasoning_content|enable_thinking|\w\.(reasoning|thinking)\b|\bif (not )?thinking\b",
    re.IGNORECASE,
)
_OF_ENGINES = {  # their names for reasoning parsers
    **dict.fromkeys(("hf", "response_template"), None),  # which go by the model's own files
    **dict.fromkeys(("openai_gptoss", "gpt_oss"), "harmony"),
    **{name: name for name in ("gemma4", "mistral")},
    **dict.fromkeys(
        (
            *("deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41", "glm45", "glm47"),
            *("qwen3", "qwen3_thinking", "kimi_k2", "minimax", "minimax_m2", "nemotron_3"),
            *("nemotron_v3", "olmo3", "poolside_v1", "step3", "step3p5", "mimo", "minicpmv"),
            *("interns1", "nanbeige", "dots", "ling3", "qwen4", "gigachat35"),
        ),
        "think",
    ),
}
_WRAP_THEIR_ANSWERS = ("ernie45", "hunyuan_a13b")  # in further tags, after a plain </think>


class ModelFormats(NamedTuple):
    """By their names in the tables."""

    reasoning: str | None  # OFF if the model has none; None if it is of an unknown kind
    tools: str | None  # None if calls cannot be read


def formats_of(
    template_source: str, settings: ModelSettings, engine_parser: str | None = None
) -> ModelFormats:
    """The settings decide, then the template, and then the engine's reasoning parser."""
    shown = _shown_by(template_source)
    reasoning, tools = shown.reasoning, settings.tool_parser or shown.tools
    if engine_parser:
        if (name := engine_parser.lower().replace("-", "_")) in _WRAP_THEIR_ANSWERS:
            reasoning = None
        elif reasoning in (OFF, None):
            reasoning = (_OF_ENGINES[name] or reasoning) if name in _OF_ENGINES else None
    reasoning = settings.reasoning_parser or reasoning
    unread = tools == OFF or (tools == "harmony" and reasoning != "harmony")
    return ModelFormats(reasoning, None if unread else tools)


@lru_cache(256)
def _shown_by(source: str) -> ModelFormats:
    template = re.sub(r"(?s)\{#.*?#\}", "", source)  # without its comments
    reasoning, tools = (
        next((name for name, each in table.items() if each.fits(template)), None)
        for table in (REASONING_FORMATS, TOOL_FORMATS)
    )
    return ModelFormats(reasoning or (None if _SIGN_OF_REASONING.search(template) else OFF), tools)


def describe_format(
    template_source: str, settings: ModelSettings, engine_parser: str | None = None
) -> tuple[bool, str]:
    """Whether a model's outputs can be parsed, and a sentence that says how."""
    reasoning, tools = formats_of(template_source, settings, engine_parser)
    if reasoning is None:
        return False, "its reasoning is in an unknown format, so its chats need an HTTP worker."
    sentence = f"the tool parser is {tools or OFF}, the reasoning parser {reasoning}."
    return True, sentence if tools else f"{sentence} Unforced tool calls need an HTTP worker."
