"""Restates any conversation as a chat request, as engines do before they apply the template.

A body that these do not understand raises, and is then routed by its text.
"""

import json
from typing import Any

from router.prompts.outline import BILLING_LINE, Form

Json = dict[str, Any]

_CHAT_FIELDS = (
    *("messages", "tools", "tool_choice", "documents", "reasoning_effort", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
)


def as_chat(form: Form, body: Json) -> Json:
    """Only the fields that bear on the prompt's tokens. `body` is left as it was."""
    chat = {field: body.get(field) for field in _CHAT_FIELDS}
    if form == "responses":
        chat |= _from_responses(body)
    elif form == "messages":
        chat |= _from_messages(body)
    return {field: value for field, value in chat.items() if value is not None}


def template_variables(chat: Json, framework: str) -> Json:
    variables = dict(chat.get("chat_template_kwargs") or {})
    if (effort := chat.get("reasoning_effort")) is not None:
        variables["reasoning_effort"] = effort
        if framework != "sglang":
            variables.setdefault("enable_thinking", effort != "none")
    return variables


def _from_responses(body: Json) -> Json:
    messages: list[Json] = []
    if body.get("instructions"):
        messages.append({"role": "system", "content": body["instructions"]})
    items: Any = body["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    for item in items:
        kind = item.get("type")
        if kind == "function_call":
            call = _call(item["call_id"], item["name"], item["arguments"])
            _assistant(messages).setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            messages.append(_result(item["call_id"], _parts(item["output"])))
        elif kind == "reasoning":
            parts = item.get("content") or item.get("summary") or [{"text": ""}]
            _assistant(messages, without="reasoning")["reasoning"] = parts[0]["text"]
        elif item["role"] == "assistant":
            content = item["content"]
            text = content if isinstance(content, str) else content[0]["text"]
            _assistant(messages, without="content")["content"] = text
        else:
            messages.append({"role": item["role"], "content": _parts(item["content"])})
    tools = [
        {"type": "function", "function": {key: tool[key] for key in tool if key != "type"}}
        for tool in body.get("tools") or ()
        if tool["type"] == "function"
    ]
    effort = (body.get("reasoning") or {}).get("effort")
    return {"messages": messages, "reasoning_effort": effort} | _tools(
        tools, body.get("tool_choice")
    )


def _assistant(messages: list[Json], without: str = "") -> Json:
    """The assistant's turn that the next item belongs to: several items make one turn."""
    if not messages or messages[-1]["role"] != "assistant" or without in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _from_messages(body: Json) -> Json:
    messages: list[Json] = []
    if system := body.get("system"):
        texts = [system] if isinstance(system, str) else [block["text"] for block in system]
        kept = "".join(text for text in texts if not text.startswith(BILLING_LINE))
        messages.append({"role": "system", "content": kept})
    for turn in body["messages"]:
        messages += _from_turn(turn["role"], turn["content"])
    tools = [
        {
            "type": "function",
            "function": {
                "name": tool["name"],
                "description": tool.get("description"),
                "parameters": tool["input_schema"],
                **({"strict": tool["strict"]} if "strict" in tool else {}),
            },
        }
        for tool in body.get("tools") or ()
    ]
    return {"messages": messages} | _tools(tools, body.get("tool_choice"))


def _from_turn(role: str, content: Any) -> list[Json]:
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    results = []
    message: Json = {"role": role}
    for block in content:
        if block["type"] == "tool_result":
            output = block.get("content") or ""
            text = output if isinstance(output, str) else "\n".join(p["text"] for p in output)
            results.append(_result(block["tool_use_id"], text))
        elif block["type"] == "tool_use":
            call = _call(block["id"], block["name"], json.dumps(block.get("input") or {}))
            message.setdefault("tool_calls", []).append(call)
        elif block["type"] == "thinking":
            message["reasoning"] = message.get("reasoning", "") + block["thinking"]
        elif block["text"]:
            message.setdefault("content", []).append({"type": "text", "text": block["text"]})
    return [*results, message] if len(message) > 1 else results


def _tools(tools: list[Json], choice: Any) -> Json:
    if isinstance(choice, dict):
        named = {"type": "function", "function": {"name": choice.get("name")}}
        choice = named if "name" in choice else choice.get("type")
    wanted = tools and (choice == "none" or isinstance(choice, dict))  # the rest render alike
    return {"tools": tools or None, "tool_choice": choice if wanted else None}


def _parts(content: Any) -> Any:
    if isinstance(content, str):
        return content
    return [{"type": "text", "text": part["text"]} for part in content]


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "function": {"name": name, "arguments": arguments}, "type": "function"}


def _result(call_id: str, content: Any) -> Json:
    return {"role": "tool", "content": content, "tool_call_id": call_id}
