"""Conversations in the shapes that Claude Code and Codex send, each as its successive requests."""

from tests.router.engines.canned import MODEL

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
RULES = "You look after a bicycle workshop's files. Answer briefly, and name the file. " * 4


def text(words, kind="text"):
    return {"type": kind, "text": words}


def messages_agent(**fields):
    def use(id, name):
        return {"type": "tool_use", "id": id, "name": name, "input": {"path": "prés.txt"}}

    def result(id, content):
        return {"type": "tool_result", "tool_use_id": id, "content": content}

    def turn(role, *blocks):
        return {"role": role, "content": list(blocks)}

    marked = {"cache_control": {"type": "ephemeral"}}
    thought = {"type": "thinking", "thinking": "The list may say.", "signature": "s"}
    found = {"type": "tool_reference", "tool_name": "Order"}
    extra = {"type": "tool_definition", "definition": {"name": "Bill", "input_schema": SCHEMA}}
    rounds = [
        [turn("user", text("Hello."), text("Are spokes in stock?")), turn("system", text("Rain."))],
        [
            turn("assistant", thought, text("Looking."), use("1", "Read"), use("2", "Read")),
            turn("user", result("1", "none"), result("2", [text("a"), text("b")]), text("Go on.")),
        ],
        [
            turn("assistant", {"type": "redacted_thinking", "data": "x"}, use("3", "Read")),
            turn("user", result("3", [found]) | marked),
            {"role": "system", "content": "The shop closes at six."},
        ],
        [
            turn("assistant", text("None are left.")),
            turn("system", {"type": "tool_addition", "tool": extra}),
            turn("user", text("Order some.")),
        ],
    ]
    body = {
        "model": MODEL,
        "max_tokens": 1,
        "system": [
            text("x-anthropic-billing-header: cch=1a2b3;"),
            text("Hi."),
            text(RULES) | marked,
        ],
        "tools": [
            {"name": "Read", "description": "Reads a file.", "input_schema": SCHEMA},
            {"name": "Order", "input_schema": {"properties": {}}, "defer_loading": True},
        ],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
    }
    return _requests(body | fields, "messages", rounds)


def responses_agent(**fields):
    def message(role, *words):
        kind = "output_text" if role == "assistant" else "input_text"
        return {"type": "message", "role": role, "content": [text(each, kind) for each in words]}

    def function(name):
        described = {"name": name, "description": "Does so.", "strict": False}
        return {"type": "function", **described, "parameters": SCHEMA}

    call = {"type": "function_call", "arguments": '{"path":"prés.txt"}'}
    thought = {"type": "reasoning", "summary": [], "content": [text("Hm.", "reasoning_text")]}
    rounds = [
        [message("developer", "Ask first.", "Stay inside."), message("user", "Spokes in stock?")],
        [
            thought,
            message("assistant", "Looking."),
            call | {"call_id": "1", "name": "read"},
            call | {"call_id": "2", "name": "count", "namespace": "stock"},
            {"type": "function_call_output", "call_id": "1", "output": "none"},
            {"type": "function_call_output", "call_id": "2", "output": [text("0", "input_text")]},
        ],
        [
            {"type": "custom_tool_call", "call_id": "3", "name": "patch", "input": "+ 36 rayons é"},
            {"type": "custom_tool_call_output", "call_id": "3", "output": "Done."},
        ],
        [
            message("assistant", "Ordered."),
            message("developer", "Be quick."),
            message("user", "Ta"),
        ],
    ]
    body = {
        "model": MODEL,
        "max_output_tokens": 1,
        "instructions": RULES,
        "tools": [
            function("read"),
            {
                "type": "namespace",
                "name": "stock",
                "description": "S",
                "tools": [function("count")],
            },
            {
                "type": "custom",
                "name": "patch",
                "description": "Edits.",
                "format": {"type": "text"},
            },
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "reasoning": {"effort": "low", "summary": "auto"},
        "store": False,
    }
    return _requests(body | fields, "input", rounds)


def chat_agent():
    call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": '{"n": 1}'}}
    opening = "x-anthropic-billing-header: cch=1a2b3;\n" + RULES
    rounds = [
        [
            {"role": "system", "content": opening},
            {"role": "user", "content": [text("a"), text("")]},
        ],
        [
            {"role": "assistant", "content": None, "reasoning_content": "r", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": [text("b"), text("c")]},
        ],
    ]
    tool = {"function": {"name": "read", "strict": True}, "type": "function", "defer_loading": True}
    body = {"model": MODEL, "max_tokens": 1, "tools": [tool], "reasoning_effort": "none"}
    return _requests(body, "messages", rounds)


def _requests(body, field, rounds):
    ends = range(1, len(rounds) + 1)
    return [body | {field: [item for added in rounds[:end] for item in added]} for end in ends]


REQUESTS = [
    *(("/v1/messages", body) for body in messages_agent()),
    ("/v1/messages", messages_agent(thinking={"type": "disabled"})[1]),
    *(("/v1/responses", body) for body in responses_agent()),
    *(("/v1/chat/completions", body) for body in chat_agent()),
]
