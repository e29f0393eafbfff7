"""The ways to read an answer that the parser's tests share."""

from hypothesis import settings

from router.grpc.replies import ModelFormats
from router.grpc.replies.formats import TOOL_FORMATS
from router.grpc.requests.chat_reading import chat_reading
from tests.router.grpc.replies.reading import tool

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)

FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<", "</", "<tool", "<th"),
    *('{"name": "f", "arguments": ', '{"arguments": {}, "name": "g"}', '{"a": 1}', '"name"'),
    *'{}[]":,\\ \naéf',
]

NAMED = {"type": "function", "function": {"name": "f"}}

HEADER = "<|start|>assistant"

QWEN_VALUE = "<tool_call>\n<function=f>\n<parameter=a>\n"


def reading(tools=None, reasoning="none", prompt_end="", schema=None, **fields):
    body = {"messages": [], "tools": [tool("f", a=schema or {"type": "string"})]} | fields
    body.setdefault("tool_choice", "auto" if tools else "none")
    return chat_reading(body, ModelFormats(reasoning, tools), prompt_end, None).reading


READINGS = {
    **{name: reading(name, "think") for name in TOOL_FORMATS},
    "harmony": reading("harmony", "harmony", HEADER),
    "gemma4": reading("gemma4", "gemma4"),
    "mistral": reading("mistral", "mistral"),
    "opened": reading("hermes", "think", "<think>\n"),
    "required": reading(tool_choice="required"),
    "named": reading(None, "think", tool_choice=NAMED),
}


def dsml(text):
    return text.replace("|", "\uff5cDSML\uff5c")


CALL = [("call", "f"), ("arguments", '{"a": "1"}')]

THOUGHT = [("reasoning", "Hm")]

ANALYSIS = f"<|channel|>analysis<|message|>Hm<|end|>{HEADER}"

DSML = '<|invoke name="f">\n<|parameter name="a" string="true">1</|parameter>\n</|invoke>'
