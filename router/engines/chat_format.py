"""How an engine turns a conversation, in any API, into the input of a chat template."""

import json
from abc import ABC, abstractmethod
from typing import Any, Literal, NamedTuple

from msgspec import Struct

Json = dict[str, Any]

# Claude Code opens its system prompt with this, and the rest of the line varies.
BILLING_LINE = "x-anthropic-billing-header"

# The responses API's tools that a provider runs itself. Engines show templates none of them.
HOSTED_TOOLS = (
    *("web_search", "file_search", "tool_search", "code_interpreter", "image_generation"),
    *("computer", "local_shell", "shell", "apply_patch", "mcp"),
)
# What both engines show a template in place of a custom tool's grammar.
CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {
        "input": {"type": "string", "description": "The freeform text payload for this tool."}
    },
    "required": ["input"],
    "additionalProperties": False,
}


class UnknownShape(Exception):
    """What the engine would make of this request is not known."""


class Traits(Struct, frozen=True, kw_only=True):
    """What engines find out about a template, and adapt requests to."""

    later_system: Literal["kept", "omitted", "rejected"] = "kept"  # a system message mid-way
    can_stop_thinking: bool = True  # it renders the effort "none" unlike any other
    shows_reasoning: bool = True  # it renders an earlier answer's `reasoning_content`
    # Known only of a local template:
    source: str = ""
    content_loops: frozenset[str] = (
        frozenset()
    )  # each `x` of a loop over `x.content`; "" if unnamed


class TemplateInput(NamedTuple):
    variables: Json
    continued: bool = False  # the prompt ends where the last message's text does
    appended: str = ""  # follows the prompt, and is tokenized apart from it


class ChatFormat(ABC):
    chat_fields: tuple[str, ...]  # those of a chat request that bear on its tokens

    def restate(self, api: str, body: Json, traits: Traits) -> Json:
        """A body of "chat", "messages" or "responses" as a chat. It is left as it was."""
        try:
            if api == "chat":
                chat = {field: body.get(field) for field in self.chat_fields}
            elif api == "messages":
                chat = self.from_messages(body, traits)
            else:
                chat = self.from_responses(body, traits)
        except (LookupError, TypeError, AttributeError, ValueError):
            raise UnknownShape from None
        return without_nulls(chat)

    @abstractmethod
    def from_messages(self, body: Json, traits: Traits) -> Json: ...

    @abstractmethod
    def from_responses(self, body: Json, traits: Traits) -> Json: ...

    @abstractmethod
    def template_input(self, chat: Json, traits: Traits) -> TemplateInput: ...

    def prefilled(self, chat: Json, reasoning: str, text: str, written: str) -> Json:
        """The fields that go on with a begun answer. `written` is both parts, with any markers."""
        thought = {"reasoning_content": reasoning} if reasoning else {}
        turn = {"role": "assistant", "content": text, **thought}
        flags = {"continue_final_message": True, "add_generation_prompt": False}
        return {"messages": [*chat["messages"], turn], **flags}

    def tokenize_request(self, chat: Json) -> Json:
        """What makes /tokenize give the tokens that the chat route would."""
        return chat


def without_nulls(table: Json) -> Json:
    return {key: value for key, value in table.items() if value is not None}


def function_tool(function: Json) -> Json:
    return {"type": "function", "function": function}


def schema_of(tool: Json) -> Json:
    """Of a tool of the messages API."""
    schema: Json = tool["input_schema"]
    return schema if "type" in schema else schema | {"type": "object"}


def tools_and_choice(tools: list[Json], choice: Any) -> Json:
    if isinstance(choice, dict):
        choice = function_tool({"name": choice["name"]}) if "name" in choice else choice["type"]
    wanted = tools and (choice == "none" or isinstance(choice, dict))  # the rest render alike
    return {"tools": tools or None, "tool_choice": choice if wanted else None}


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "function": {"name": name, "arguments": arguments}, "type": "function"}


def call_of_block(block: Json) -> Json:
    return tool_call(block["id"], block["name"], json.dumps(block.get("input") or {}))


def call_of_item(item: Json, name: str) -> Json:
    if item["type"] == "function_call":
        return tool_call(item["call_id"], name, item["arguments"])
    arguments = json.dumps({"input": item.get("input") or ""}, ensure_ascii=False)
    return tool_call(item["call_id"], name, arguments)


def tool_result(call_id: str, content: Any) -> Json:
    return {"role": "tool", "content": content, "tool_call_id": call_id}


def tool_reference(block: Json) -> Json:
    return {"type": "tool_reference", "name": block.get("tool_name") or block["name"]}


def input_items(body: Json) -> list[Json]:
    """Of a responses request."""
    items = body["input"]
    return [{"role": "user", "content": items}] if isinstance(items, str) else list(items)


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def texts_of(content: Any) -> list[str]:
    if not isinstance(content, list):
        return [] if content is None else [content]
    return [
        part if isinstance(part, str) else part.get("refusal") or part["text"] for part in content
    ]


def text_parts(content: Any) -> Any:
    return content if isinstance(content, str) else list(map(text_part, texts_of(content)))


def for_template(message: Json, content: Any) -> Json:
    """Templates are given tool calls whose arguments are parsed."""
    message = without_nulls(message) if None in message.values() else message.copy()
    message["content"] = content
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = list(map(_with_parsed_arguments, calls))
    return message


def _with_parsed_arguments(call: Json) -> Json:
    arguments = call["function"].get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            arguments = {}
    parsed = arguments if isinstance(arguments, dict) else {}
    return call | {"function": call["function"] | {"arguments": parsed}}
