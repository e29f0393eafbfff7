"""Each engine's changes to a request before its template sees it."""

import json

import pytest
from jinja2 import TemplateError

from router.engines import engine_for
from router.prompts.exact.template import ChatTemplate
from tests.router.prompts.agents import messages_agent, responses_agent
from tests.router.prompts.builders import chat

TURNS = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
TOOLS = [
    {"type": "function", "function": {"parameters": {"type": "object"}, "name": name}}
    for name in "fg"
]


def render(source, body, framework="vllm", api="chat"):
    template = ChatTemplate(source, {"bos_token": "<s>"})
    chat = engine_for(framework).chat_format.restate(api, body, template.traits)
    return "".join(template.render(chat, framework))


@pytest.mark.parametrize(
    ("body", "vllm", "sglang"),
    [
        (chat(PARTS), "[user:a\nb]", "[user:a b]"),
        (chat("a", "b"), "[user:a][assistant:b]", "[user:a][user:b]"),
        (chat("a", "b", continue_final_message=True), "[user:a][assistant:b", "[user:a]b"),
        (
            {"messages": [{"role": "user", "content": "a"}, {"role": "developer", "content": "b"}]},
            "[system:b][user:a]",
            "[user:a][developer:b]",
        ),
    ],
)
def test_messages(body, vllm, sglang):
    assert (render(TURNS, body), render(TURNS, body, "sglang")) == (vllm, sglang)


@pytest.mark.parametrize("begun", ["<", "end", "", "so ", PARTS])
@pytest.mark.parametrize("trim", ["", "| trim"])
def test_a_continued_message_is_cut_where_it_ends_whatever_its_text(begun, trim):
    source = "{% for m in messages %}{% for part in m.content %}{{ part.text TRIM }}{% endfor %}"
    source = source.replace("TRIM", trim) + "<|end|>{% endfor %}"
    plain = f"{{% for m in messages %}}{{{{ m.content {trim} }}}}<|end|>{{% endfor %}}"
    for each, joint in ((source, ""), (plain, "\n")):
        text = f"a{joint}b" if begun is PARTS else begun.strip() if trim else begun
        assert render(each, chat("q", begun, continue_final_message=True)) == f"q<|end|>{text}"


def test_earlier_reasoning_is_also_offered_as_thinking_by_vllm():
    source = "{% for m in messages %}{{ m.thinking }}{% endfor %}"
    turn = {"role": "assistant", "content": "a", "reasoning_content": "Hm"}
    assert render(source, {"messages": [turn]}) == "Hm"
    assert render(source, {"messages": [turn]}, "sglang") == ""
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    with_both = {"messages": [turn | {"tool_calls": [call]}]}
    assert render(f"<|channel|>{source}", with_both) == "<|channel|>"


def test_tools():
    def tools(framework, choice):
        body = chat("a", tools=TOOLS, tool_choice=choice)
        return json.loads(render("{{ tools | tojson }}", body, framework))

    named = {"type": "function", "function": {"name": "g"}}
    assert list(tools("vllm", "none")[1]["function"]) == ["name", "description", "parameters"]
    assert len(tools("vllm", named)) == 2
    assert tools("sglang", "none") is None
    [only] = tools("sglang", named)
    assert list(only["function"].items()) == [
        ("parameters", {"type": "object"}),
        ("name", "g"),
        ("description", None),
    ]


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
        "tools": [{"type": "function", "name": "f", "parameters": {"type": "object"}}],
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
    assert render(source, responses, api="responses") == expected
    assert render(source, messages, api="messages") == expected


FIRST_ONLY = (
    "{% if messages[1:] | selectattr('role', 'eq', 'system') | list %}{{ no() }}{% endif %}"
)
BILLING = {"type": "text", "text": "x-anthropic-billing-header: 1"}
THOUGHTS = [{"type": "thinking", "thinking": each} for each in "tu"]
REMINDED = {
    "system": "s",
    "messages": [*chat("q")["messages"], {"role": "system", "content": PARTS}],
}
INSTRUCTED = {
    "instructions": "s",
    "input": [*chat("q")["messages"], {"role": "developer", "content": "d"}],
}
THINKING = "{{ reasoning_effort }} {{ enable_thinking }} {{ thinking }}"
REASONING = "{{ messages[1].reasoning_content }}"
FUNCTION = "{{ tools[0].function | tojson }}"


@pytest.mark.parametrize(
    ("source", "api", "body", "vllm", "sglang"),
    [
        (
            TURNS,
            "messages",
            chat("q", system=PARTS),
            "[system:ab][user:q]",
            "[system:a\nb][user:q]",
        ),
        (
            "{{ messages[0].content }}",
            "messages",
            chat("q", system=[BILLING]),
            "q",
            BILLING["text"],
        ),
        (
            TURNS,
            "messages",
            REMINDED,
            "[system:s][user:q][system:ab]",
            "[system:s][user:q][system:a b]",
        ),
        (
            FIRST_ONLY + TURNS,
            "messages",
            REMINDED,
            "[system:sab][user:q]",
            "[system:s][user:q\n\n<system>a\nb</system>]",
        ),
        (
            FIRST_ONLY + TURNS,
            "responses",
            INSTRUCTED,
            "[system:s\n\nd][user:q]",
            "[system:s\n\nDeveloper instructions:\nd][user:q]",
        ),
        (REASONING, "messages", chat("q", THOUGHTS, "r"), "tu", "t\nu"),
        (
            REASONING,
            "responses",
            {
                "input": [
                    *chat("q")["messages"],
                    {"type": "reasoning", "summary": PARTS, "content": [{"text": "c"}]},
                ]
            },
            "c",
            "a\nb",
        ),
        (
            TURNS,
            "responses",
            {"input": [{"type": "function_call_output", "call_id": "1", "output": PARTS}]},
            "[tool:a\nb]",
            "[tool:ab]",
        ),
        (
            FUNCTION,
            "messages",
            chat("q", tools=[{"name": "f", "input_schema": {}}]),
            '{"name": "f", "description": null, "parameters": {"type": "object"}}',
            '{"name": "f", "parameters": {"type": "object"}, "strict": false, "description": null}',
        ),
        (
            "{{ tools | map(attribute='function.name') | join }}",
            "responses",
            responses_agent()[0],
            "readstock__countpatch",
            "readpatch",
        ),
        (
            TURNS,
            "messages",
            chat("q", [*THOUGHTS, PARTS[0]], "r"),
            "[user:q][assistant:a][user:r]",
            "[user:q][assistant:<think>t\nu\n</think> a][user:r]",
        ),
        (THINKING, "chat", chat("q", reasoning_effort="none"), "none False ", "none False False"),
        (
            THINKING,
            "messages",
            chat("q", output_config={"effort": "xhigh"}),
            "xhigh True ",
            "max  ",
        ),
        (
            THINKING,
            "messages",
            chat("q", thinking={"type": "disabled"}),
            "none False ",
            " False False",
        ),
        (
            "{{ add_generation_prompt }}",
            "chat",
            chat("q", add_generation_prompt=False),
            "False",
            "True",
        ),
        ("{# image #}{{ messages[0].content | length }}", "chat", chat(PARTS), "3", "2"),
        (
            "{% macro f(x) %}{% for p in x %}.{% endfor %}{% endmacro %}"
            "{% for m in messages %}{{ f(m.content) }}{% endfor %}",
            "chat",
            chat(PARTS),
            "..",
            "...",
        ),
    ],
)
def test_each_engine_restates_in_its_own_way(source, api, body, vllm, sglang):
    assert [render(source, body, each, api) for each in ("vllm", "sglang")] == [vllm, sglang]


@pytest.mark.parametrize("api", ["messages", "responses"])
def test_sglang_takes_an_agents_history_and_leaves_it_as_it_was(api):
    body = messages_agent()[1] if api == "messages" else responses_agent(tools=None)[3]
    untouched = json.dumps(body)
    assert "Looking.][tool:none]" in render(FIRST_ONLY + TURNS, body, "sglang", api)
    assert json.dumps(body) == untouched


def test_sglang_shows_no_tool_that_anthropic_would_run():
    tools = [{"type": "web_search_20250305", "name": "s"}, {"name": "f", "input_schema": {}}]
    source = "{{ tools | map(attribute='function.name') | join }}"
    assert render(source, chat("q", tools=tools), "sglang", "messages") == "f"
