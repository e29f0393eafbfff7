"""Each engine's changes to a request before its template sees it."""

import json

import pytest
from jinja2 import TemplateError

from router.prompts.dialects import as_chat
from router.prompts.template import ChatTemplate
from tests.router.prompts.builders import chat

TURNS = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
TOOLS = [{"type": "function", "function": {"parameters": {}, "name": name}} for name in "fg"]


def render(source, body, framework="vllm"):
    return ChatTemplate(source, {"bos_token": "<s>"}).render(body, framework)


@pytest.mark.parametrize(
    ("body", "vllm", "sglang"),
    [
        (chat(PARTS), "[user:a\nb]", "[user:a b]"),
        (chat("a", "b"), "[user:a][assistant:b]", "[user:a][user:b]"),
        (chat("a", "b", continue_final_message=True), "[user:a][assistant:b", "[user:a]b"),
        (
            {"messages": [{"role": "user", "content": "a"}, {"role": "developer", "content": "b"}]},
            "[system:b][user:a]",
            "[user:a][system:b]",
        ),
    ],
)
def test_messages(body, vllm, sglang):
    assert (render(TURNS, body), render(TURNS, body, "sglang")) == (vllm, sglang)


def test_tools():
    def tools(framework, choice):
        body = chat("a", tools=TOOLS, tool_choice=choice)
        return json.loads(render("{{ tools | tojson }}", body, framework))

    named = {"type": "function", "function": {"name": "g"}}
    assert list(tools("vllm", "none")[1]["function"]) == ["name", "description", "parameters"]
    assert len(tools("vllm", named)) == 2
    assert (tools("sglang", "none"), tools("sglang", named)) == (None, TOOLS[1:])


def test_a_template_that_loops_over_content_gets_parts():
    source = (
        "{% for m in messages %}{% for p in m['content'] %}({{ p.text }}){% endfor %}{% endfor %}"
    )
    assert render(source, chat(PARTS, "c")) == "(a)(b)(c)"


def test_the_templates_environment():
    source = "{{ bos_token }}{% generation %}{{ x | tojson }}{% endgeneration %}"
    source += "{% for n in [1, 2] %}{{ n }}{% break %}{% endfor %}{{ enable_thinking }}"
    body = chat("a", chat_template_kwargs={"x": {"b": "<é>", "a": 1}}, reasoning_effort="low")
    assert render(source, body) == '<s>{"b": "<é>", "a": 1}1True'
    assert render("{{ strftime_now('%Y') }}", body).isdecimal()
    for refused in ("{{ raise_exception('no') }}", "{{ messages[0].clear() }}"):
        with pytest.raises(TemplateError):
            render(refused, body)


def test_a_tool_exchange_renders_alike_in_every_api():
    source = TURNS + "{{ messages[2].tool_calls[0].function | tojson }}{{ tools | tojson }}"
    call = {"name": "f", "arguments": '{"n": 1}'}
    question = {"role": "user", "content": "q"}
    plain = {
        "tools": TOOLS[:1],
        "messages": [
            {"role": "system", "content": "s"},
            question,
            {"role": "assistant", "content": "a", "tool_calls": [{"id": "1", "function": call}]},
            {"role": "tool", "tool_call_id": "1", "content": "r"},
        ],
    }
    responses = {
        "instructions": "s",
        "tools": [{"type": "function", "name": "f", "parameters": {}}],
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "q"}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "a"}]},
            {"type": "function_call", "call_id": "1", **call},
            {"type": "function_call_output", "call_id": "1", "output": "r"},
        ],
    }
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {"n": 1}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "r"}
    messages = chat("q", [PARTS[0], use], [result], system="s")
    messages["tools"] = [{"name": "f", "input_schema": {}}]
    expected = render(source, plain)
    assert '{"name": "f", "arguments": {"n": 1}}' in expected
    assert render(source, as_chat("responses", responses)) == expected
    assert render(source, as_chat("messages", messages)) == expected
