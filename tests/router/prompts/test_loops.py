"""A template that is rendered in passages gives the text that it gives whole."""

import random

import pytest

from router.prompts.exact.template import ChatTemplate


def each(body, before="", over="messages"):
    return f"{before}{{% for m in {over} %}}<{body}>{{% endfor %}}end"


LAST_QUESTION = """{% set ns = namespace(at=0) %}{% for m in messages %}
{% if m.role == 'user' %}{% set ns.at = loop.index0 %}{% endif %}{% endfor %}"""
IN_PASSAGES = [
    each("{{ m.role }}{{ m.content }}{{ m.n }}{{ style }}"),
    each("{{ m.content if loop.index0 > ns.at }}", LAST_QUESTION),
    each("{{ loop.first }}{{ loop.last }}{{ loop.index }}"),
    each(
        "{{ loop.previtem.n if loop.previtem }}{{ loop.nextitem is defined and loop.nextitem.n }}"
    ),
    each("{{ messages[loop.index0 - 1].n }}{{ loop.last or messages[loop.index0 + 1].n }}"),
    each("{{ messages[0].n }}"),
    each("{{ show(m) }}", "{% macro show(x) %}{{ x.n }}{{ style }}{% endmacro %}"),
    each("{{ n }}{% set n = m.n %}{{ n }}", "{% set n = messages[-1].n %}"),
    each("{% for c in m.content %}{{ loop.index }}{{ c }}{% endfor %}{{ loop.index }}"),
    each("{{ m.n }}", over="messages[1:]") + each("{{ m.role }}", over="messages[1:]"),
    each("{{ m.n }}{{ style }}") + "{% set style = 1 %}{% set messages = 2 %}",
    "{% if style %}" + each("{{ m.n }}") + "{% else %}" + each("{{ m.role }}") + "{% endif %}",
]
WHOLE = [
    each("{{ loop.length }}"),
    each("{{ loop['revindex'] }}"),
    each("{{ loop.changed(m.role) }}"),
    each("{{ messages[-1].n }}"),
    each("{{ messages[loop.index0 + 2] }}"),
    each("{% for c in 'ab' %}{{ messages[loop.index0 + 1] }}{% endfor %}"),
    each("{% set ns.n = ns.n + 1 %}{{ ns.n }}", "{% set ns = namespace(n=0) %}") + "{{ ns.n }}",
    each("{{ last() }}", "{% macro last() %}{{ messages[-1].n }}{% endmacro %}"),
    each("{{ turn.next() }}", "{% set turn = cycler(1, 2, 3) %}"),
    each("{{ range() }}", "{% set range = joiner() %}"),
    each("{% if m.n == 2 %}{% break %}{% endif %}"),
    each("{{ loop.index }}", over="messages if m.n"),
    each("{{ strftime_now('%Y') }}"),
    "{% set all %}" + each("{{ m.n }}") + "{% endset %}{{ all | length }}",
]


def message(chance):
    role = chance.choice(["user", "assistant", "tool", "tool"])
    return {"role": role, "content": str(chance.random()), "n": chance.choice([1, 1.0, True, 2])}


@pytest.mark.parametrize("source", IN_PASSAGES + WHOLE)
def test_passages_with_one_digest_have_one_text(source):
    template, chance = ChatTemplate(source, {}), random.Random(source)
    messages, known, reused = [message(chance) for _ in range(30)], {}, 0
    for _ in range(60):
        messages.append(message(chance))
        if chance.random() < 0.4:
            at = chance.choice([0, 15, 16, 17, -1, chance.randrange(len(messages))])
            messages[at] = messages[at] | {"n": message(chance)["n"]}
        chat = {"messages": messages, "chat_template_kwargs": {"style": chance.random() < 0.2}}
        text = ""
        for part in template.render_parts(chat, "vllm")[0]:
            if isinstance(part, str):
                text += part
            elif part.digest in known:
                text, reused = text + known[part.digest], reused + 1
            else:
                text += known.setdefault(part.digest, part.render())
        assert text == template.render(chat, "vllm")[0]
    assert bool(reused) == (source in IN_PASSAGES)
