"""vLLM's way from a conversation to a template's input, as of 0.32."""

from collections.abc import Iterator
from typing import Any

from router.engines.chat_format import (
    BILLING_LINE,
    CUSTOM_PARAMETERS,
    HOSTED_TOOLS,
    ChatFormat,
    Json,
    TemplateInput,
    Traits,
    UnknownShape,
    call_of_block,
    call_of_item,
    for_template,
    function_tool,
    input_items,
    schema_of,
    text_part,
    text_parts,
    texts_of,
    tool_reference,
    tool_result,
    tools_and_choice,
    without_nulls,
)
from router.process.threads import checkpoint

_TOOL_CHANGES = ("tool_addition", "tool_removal")
_UNSHOWN_BLOCKS = ("redacted_thinking", "tool_reference", *_TOOL_CHANGES)


class VllmChat(ChatFormat):
    chat_fields: tuple[str, ...] = (
        *("messages", "tools", "tool_choice", "documents", "reasoning_effort"),
        *("chat_template_kwargs", "add_generation_prompt", "continue_final_message"),
        "add_special_tokens",
    )

    def from_messages(self, body: Json, traits: Traits) -> Json:
        system = body.get("system") or ""
        preamble = system if isinstance(system, str) else _system_text(system)
        messages: list[Json] = []
        for turn in body["messages"]:
            if turn["role"] != "system":
                messages += _from_turn(turn["role"], turn["content"])
            elif traits.later_system == "rejected":
                checkpoint()  # each one may copy all before it
                preamble += _system_text(turn["content"])
            elif text := _system_text(turn["content"]):
                messages.append({"role": "system", "content": text})
        if preamble:
            messages.insert(0, {"role": "system", "content": preamble})
        effort = (body.get("output_config") or {}).get("effort")
        if (body.get("thinking") or {}).get("type") == "disabled":
            effort = "none" if traits.can_stop_thinking else "low"
        tools = [_function(t | {"parameters": schema_of(t)}) for t in _tools_in_force(body)]
        return _chat(body, messages, tools, effort)

    def from_responses(self, body: Json, traits: Traits) -> Json:
        messages: list[Json] = []
        if body.get("instructions"):
            messages.append({"role": "system", "content": body["instructions"]})
        items = input_items(body)
        for item in items:
            _add_item(item, messages)
        tools = [_function(each) for tool in body.get("tools") or () for each in _flat(tool)]
        chat = _chat(body, messages, tools, (body.get("reasoning") or {}).get("effort"))
        unfinished = items[-1].get("status") in ("in_progress", "incomplete")
        if unfinished and items[-1].get("type", "message") in ("message", "reasoning"):
            chat |= {"continue_final_message": True, "add_generation_prompt": False}
        return chat

    def tokenize_request(self, chat: Json) -> Json:
        """/tokenize knows neither `reasoning_content`, `reasoning_effort` nor `documents`."""
        messages = list(map(_with_reasoning, chat["messages"]))
        return without_nulls(
            chat | {"messages": messages, "chat_template_kwargs": _variables(chat) or None}
        )

    def template_input(self, chat: Json, traits: Traits) -> TemplateInput:
        takes_parts = bool(traits.content_loops)
        messages = [_message(message, takes_parts) for message in chat["messages"]]
        knows_developer = "'developer'" in traits.source or '"developer"' in traits.source
        if not knows_developer and any(message["role"] == "developer" for message in messages):
            messages = _without_developer(messages)
        continues = chat.get("continue_final_message")
        variables = (
            {"documents": None}
            | _variables(chat)
            | {
                "messages": messages,
                "tools": list(map(_tool, chat.get("tools") or ())) or None,
                "add_generation_prompt": not continues and chat.get("add_generation_prompt", True),
            }
        )
        return TemplateInput(variables, bool(continues))


def _chat(body: Json, messages: list[Json], tools: list[Json], effort: Any) -> Json:
    return {
        "messages": messages,
        "reasoning_effort": effort,
        "chat_template_kwargs": body.get("chat_template_kwargs"),
    } | tools_and_choice(tools, body.get("tool_choice"))


def _function(given: Json) -> Json:
    always = {key: given.get(key) for key in ("description", "parameters")}
    if_set = without_nulls({key: given.get(key) for key in ("strict", "defer_loading")})
    return function_tool({"name": given["name"]} | always | if_set)


# The messages API.


def _system_text(content: Any) -> str:
    if isinstance(content, list):
        content = [block for block in content if block["type"] not in _TOOL_CHANGES]
    return "".join(text for text in texts_of(content) if not text.startswith(BILLING_LINE))


def _from_turn(role: str, content: Any) -> list[Json]:
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    results: list[Json] = []
    message: Json = {"role": role}
    for block in content:
        match block["type"]:
            case "text":
                if block["text"]:
                    message.setdefault("content", []).append(text_part(block["text"]))
            case "tool_result" if role == "user":
                results += _results(block["tool_use_id"], block.get("content") or "")
            case "tool_use":
                message.setdefault("tool_calls", []).append(call_of_block(block))
            case "thinking":
                checkpoint()  # each one copies all before it
                message["reasoning"] = message.get("reasoning", "") + block["thinking"]
            case kind if kind not in _UNSHOWN_BLOCKS:
                raise UnknownShape
    return results if role == "user" and "content" not in message else [*results, message]


def _results(call_id: str, output: Any) -> Iterator[Json]:
    blocks = [text_part(output)] if isinstance(output, str) else output
    texts = [block["text"] for block in blocks if block["type"] != "tool_reference"]
    yield tool_result(call_id, "\n".join(texts))
    if found := [tool_reference(block) for block in blocks if block["type"] == "tool_reference"]:
        yield tool_result(call_id, found)


def _tools_in_force(body: Json) -> list[Json]:
    """A conversation can add tools and withdraw them."""
    tools = {tool["name"]: tool for tool in body.get("tools") or ()}
    offered = dict.fromkeys(tools, True)
    for turn in body["messages"]:
        for block in turn["content"] if isinstance(turn["content"], list) else ():
            if block["type"] in _TOOL_CHANGES:
                defined = block["tool"].get("definition")
                name = (defined or block["tool"])["name"]
                offered[name] = block["type"] == "tool_addition"
                if offered[name]:
                    tools[name] = defined or tools[name] | {"defer_loading": None}
    return [tool for name, tool in tools.items() if offered[name]]


# The responses API.


def _add_item(item: Json, messages: list[Json]) -> None:
    match item.get("type", "message"):
        case "function_call" | "custom_tool_call" as kind:
            namespace = item.get("namespace") if kind == "function_call" else None
            name = f"{namespace}__{item['name']}" if namespace else item["name"]
            _answer(messages).setdefault("tool_calls", []).append(call_of_item(item, name))
        case "function_call_output" | "custom_tool_call_output":
            messages.append(tool_result(item["call_id"], text_parts(item["output"])))
        case "reasoning":
            texts = texts_of(item.get("content") or item.get("summary") or "")
            _answer(messages, without="reasoning")["reasoning"] = texts[0]
        case "message" if item["role"] == "assistant":
            _answer(messages, without="content")["content"] = texts_of(item["content"])[0]
        case "message":
            messages.append({"role": item["role"], "content": text_parts(item["content"])})
        case _:
            raise UnknownShape


def _answer(messages: list[Json], without: str = "") -> Json:
    """The assistant's turn that the next item belongs to: several items make one turn."""
    if not messages or messages[-1]["role"] != "assistant" or without in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _flat(tool: Json) -> list[Json]:
    match tool["type"]:
        case "function":
            return [tool]
        case "namespace":
            members = (each for each in tool["tools"] if each["type"] == "function")
            return [each | {"name": f"{tool['name']}__{each['name']}"} for each in members]
        case "custom":
            named = {"name": tool["name"], "description": tool.get("description")}
            return [named | {"parameters": CUSTOM_PARAMETERS}]
        case kind if kind.startswith(HOSTED_TOOLS):
            return []
    raise UnknownShape


# From a chat to the template.


def _variables(chat: Json) -> Json:
    variables = dict(chat.get("chat_template_kwargs") or {})
    if (effort := chat.get("reasoning_effort")) is not None:
        variables["reasoning_effort"] = effort
        variables.setdefault("enable_thinking", effort != "none")
    return variables | without_nulls({"documents": chat.get("documents")})


def _with_reasoning(message: Json) -> Json:
    if message.get("reasoning") is None and message.get("reasoning_content") is not None:
        return message | {"reasoning": message["reasoning_content"]}
    return message


def _message(given: Json, takes_parts: bool) -> Json:
    role, content = given["role"], given.get("content")
    if type(content) is str and (role == "tool" or not (takes_parts or role == "system")):
        if len(given) == 2:
            return given
        if "reasoning" not in given and "reasoning_content" not in given:
            return for_template(given, content)
    if isinstance(content, list) and content and _is_reference(content[0]):
        texts = [part["name"] for part in content]
        return for_template(given, content if takes_parts else "\n".join(texts))
    texts = texts_of(content)
    if role == "system":
        texts = list(_without_billing(texts))
    as_parts = takes_parts and role != "tool"
    message = for_template(
        _with_reasoning(given), text_parts(texts) if as_parts else "\n".join(filter(None, texts))
    )
    if "reasoning" in message:
        message["reasoning_content"] = message["reasoning"]
    return message


def _is_reference(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "tool_reference"


def _without_billing(texts: list[str]) -> Iterator[str]:
    for text in texts:
        if not text.startswith(BILLING_LINE):
            yield text
        elif rest := text.partition("\n")[2]:
            yield rest


def _without_developer(messages: list[Json]) -> list[Json]:
    """Developer messages become system ones, which are then gathered at the front."""
    messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    if all(message["role"] != "system" for message in messages[1:]):
        return messages
    texts = (_text(message) for message in messages if message["role"] == "system")
    system = {"role": "system", "content": "\n\n".join(filter(None, texts))}
    return [system, *(message for message in messages if message["role"] != "system")]


def _text(message: Json) -> str:
    return "\n".join(texts_of(message["content"]))


def _tool(given: Json) -> Json:
    deferred = without_nulls({"defer_loading": given.get("defer_loading")})
    return _function(deferred | without_nulls(given["function"])) | deferred
