"""Requests whose greedy answers are worth cutting. Each is an API's name, and a body."""

from tests.real.engines import conversations

# The small model cannot reason, but it repeats an answer that it has given before.
_ASKED = {"role": "user", "content": "Greet me."}
_THOUGHT, _GREETING = "Zoë likes 茶.\nBe brief.", "Grüße, 世界 🌍!\n\nSee you at 9 now."
_ANSWERS = {
    "chat": [{"role": "assistant", "reasoning_content": _THOUGHT, "content": _GREETING}],
    "messages": [
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": _THOUGHT, "signature": "c2lnbmVk"},
                {"type": "text", "text": _GREETING},
            ],
        }
    ],
    "responses": [
        {
            "type": "reasoning",
            "id": "rs_1",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": _THOUGHT}],
        },
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": _GREETING}],
        },
    ],
}
_WISH = "Tell me a long story about a fox."
STORY_PROMPT = f"<|im_start|>user\n{_WISH}<|im_end|>\n<|im_start|>assistant\n"
_NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def greeting(api, limit=60, **fields):
    turns = [*[_ASKED, *_ANSWERS[api]] * 3, _ASKED]
    if api == "responses":
        return api, {"input": turns, "max_output_tokens": limit} | fields
    return api, {"messages": turns, "max_tokens": limit} | fields


def story(limit):
    asked = [{"role": "user", "content": _WISH}]
    return "chat", {"messages": asked, "max_tokens": limit} | _NO_THINKING


def refrain(limit):
    return "completion", {"prompt": "🌍 世界, naïve\n" * 4, "max_tokens": limit}


*_, _CLAUDE_CODE = conversations.claude_code()
*_, _CODEX = conversations.codex(special_tools=False)
for _tool in _CLAUDE_CODE["tools"][0], _CODEX["tools"][0]:
    _tool["description"] = "Read a file."  # the same answer in every run

QUESTIONS = {
    "chat": greeting("chat"),
    "messages": greeting("messages"),
    "responses": greeting("responses"),
    "completion": refrain(14),
    "limit": greeting("chat", 24),
    "stop": greeting("chat", stop=["!\n\nSee", "茶?"]),
    "messages-stop": greeting("messages", stop_sequences=["you at"]),
    "completion-stop": ("completion", {"prompt": "1, 2, 3, 4,", "stop": ["6, 7"]}),
    "claude-code": ("messages", _CLAUDE_CODE | {"max_tokens": 8}),
    "codex": ("responses", _CODEX | {"max_output_tokens": 16}),
}
