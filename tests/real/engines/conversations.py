"""Conversations in the shapes that coding agents send. Each yields one request for each turn.

The first tool names a fresh project, so no conversation finds another's blocks in a cache.
"""

import json
import secrets

RULES = "You help to maintain a small library. Read a file before you change it, and be brief."
PLACE = "The working folder holds parser.py, test_parser.py and a README. The branch is clean."
TASK = "One test of the parser fails on an empty line. Find out why, and tell me what to change."
THOUGHT = (
    "The failure is about empty input, so the function that splits lines is the first suspect."
)
SOURCE = "def first_word(line):\n    words = line.split()\n    return words[0]  # naïve\n"
FINDING = "first_word takes the first item of a list that is empty when the line is blank."
NEXT = "Good. Change it so that a blank line gives None, and then run the whole test suite."
OUTCOME = "Collected 12 tests in test_parser.py. All 12 passed, and none was skipped."
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}


def _reader():
    return {"name": "read_file", "description": f"Read a file of project {secrets.token_hex(8)}."}


def _texts(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


def _growing(*turns):
    return ([item for turn in turns[: end + 1] for item in turn] for end in range(len(turns)))


def chat():
    tools = [{"type": "function", "function": _reader() | {"parameters": PATH}}]
    function = {"name": "read_file", "arguments": '{"path": "parser.py"}'}
    call = {"id": "call_1", "type": "function", "function": function}
    for messages in _growing(
        [{"role": "system", "content": RULES}, {"role": "user", "content": TASK}],
        [
            {"role": "assistant", "reasoning_content": THOUGHT, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "call_1", "content": SOURCE},
        ],
        [{"role": "assistant", "content": FINDING}, {"role": "user", "content": NEXT}],
    ):
        yield {"messages": messages, "tools": tools}


def claude_code(steady_billing=False):
    """For /v1/messages. Older releases change their billing line with each request."""
    cached = {"cache_control": {"type": "ephemeral"}}
    tools = [
        _reader() | {"input_schema": PATH},
        {"name": "run_tests", "description": "Run.", "input_schema": PATH, "defer_loading": True},
    ]

    def use(number, name, result):
        call = {"type": "tool_use", "id": f"toolu_{number}", "name": name}
        thinking = {"type": "thinking", "thinking": THOUGHT, "signature": "c2lnbmVk"}
        blocks = [
            thinking,
            *_texts("text", "I will look."),
            call | {"input": {"path": "parser.py"}},
        ]
        answer = {"type": "tool_result", "tool_use_id": call["id"], "content": result}
        return [
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": [answer, *_texts("text", "Two steps remain.")]},
        ]

    for messages in _growing(
        [{"role": "user", "content": _texts("text", "Today is a Tuesday.", TASK)}],
        use(1, "read_file", SOURCE),
        [
            {"role": "assistant", "content": _texts("text", FINDING)},
            {"role": "user", "content": NEXT},
        ],
        use(2, "run_tests", _texts("text", OUTCOME, "It took a second.")),
    ):
        digest = "1a2b3" if steady_billing else secrets.token_hex(3)[:5]
        billing = f"x-anthropic-billing-header: cc_version=2.1.0; cch={digest};"
        system = [*_texts("text", billing, RULES), {"type": "text", "text": PLACE} | cached]
        yield {
            "system": system,
            "messages": messages,
            "tools": tools,
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "metadata": {"user_id": json.dumps({"session_id": "one"})},
        }


def codex(special_tools=True):
    """For /v1/responses. llama.cpp knows neither `custom` nor `namespace` tools."""
    function = {"type": "function", "strict": False, "parameters": PATH}
    tools = [function | _reader()]

    def message(role, *texts):
        kind = "output_text" if role == "assistant" else "input_text"
        return {"type": "message", "role": role, "content": _texts(kind, *texts)}

    def use(number, kind, output, **call):
        reasoning = {
            "type": "reasoning",
            "id": f"rs_{number}",
            "summary": _texts("summary_text", "Looking at the parser."),
            "content": _texts("reasoning_text", THOUGHT),
        }
        link = {"call_id": f"call_{number}"}
        return [reasoning, {"type": kind} | link | call, {"type": f"{kind}_output"} | link | output]

    arguments = '{"path":"parser.py"}'
    turns = [
        [message("developer", "You may write here.", PLACE), message("user", TASK)],
        use(1, "function_call", {"output": SOURCE}, name="read_file", arguments=arguments),
        [message("assistant", FINDING), message("user", NEXT)],
    ]
    if special_tools:
        free = {"type": "text"}  # vLLM refuses a grammar
        runner = function | {"name": "run", "description": "Run the tests of a file."}
        tools += [
            {"type": "custom", "name": "edit", "description": "Change a file.", "format": free},
            {"type": "namespace", "name": "tests", "description": "Testing.", "tools": [runner]},
        ]
        run = {"name": "run", "namespace": "tests", "arguments": arguments}
        turns += [
            use(2, "custom_tool_call", {"output": "Done."}, name="edit", input="+ return None\n"),
            use(3, "function_call", {"output": _texts("input_text", OUTCOME)}, **run),
        ]
    for items in _growing(*turns):
        yield {
            "instructions": RULES,
            "input": items,
            "tools": tools,
            "tool_choice": "auto",
            "parallel_tool_calls": False,
            "reasoning": {"effort": "medium", "summary": "auto"},
            "include": ["reasoning.encrypted_content"],
            "store": False,
            "prompt_cache_key": "one",
        }


def long_tool_loop():
    """Over 64 kB, in few tokens: a rule of 64 dashes is one."""
    tools = [{"type": "function", "function": _reader() | {"parameters": PATH}}]
    function = {"name": "read_file", "arguments": '{"path": "parser.py"}'}
    step = [
        {
            "role": "assistant",
            "tool_calls": [{"id": "c", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "c", "content": SOURCE},
    ]
    for messages in _growing([{"role": "user", "content": TASK + "-" * 66_000}], *[step] * 5):
        yield {"messages": messages, "tools": tools}
