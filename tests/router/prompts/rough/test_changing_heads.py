"""A line at the head of a prompt that is new in every request."""

import pytest
import trio
from structlog.testing import capture_logs

from router.prompts.rough import changing_heads
from tests.router.prompts.builders import CHAT, pools, reader, worker

RULES = "".join(f"Rule {number}: be brief and exact.\n" for number in range(100))
TOOLS = [{"name": "run", "description": "Runs it. " * 300, "input_schema": {}}]


def billed(number):
    line = f"x-anthropic-billing-header: cc_version=2.1.{number}; cch={number:05x};"
    return {"system": [{"type": "text", "text": text} for text in (line, RULES)], "tools": TOOLS}


def billed_in_a_string(number):
    return {"system": f"x-anthropic-billing-header: cch={number:05x};\n{RULES}"}


def stamped(number):
    return {"messages": [{"role": "system", "content": f"Hello.\nSecret time: {number}\n{RULES}"}]}


def stamped_at_the_end(number):
    return {"messages": [{"role": "system", "content": f"{RULES}Time: {number}"}]}


async def send(body_for, numbers, framework="sglang"):
    prompts, fleet = reader(), pools(worker(framework=framework))
    with capture_logs() as lines:
        for number in numbers:
            body = {"messages": [{"role": "user", "content": "Go."}]} | body_for(number)
            await prompts.read("/v1/messages" if "system" in body else CHAT, body, fleet)
    return prompts.changing_heads, lines


@pytest.mark.parametrize(
    ("body_for", "framework", "cause"),
    [
        (billed, "sglang", "billing_line"),
        (billed, "llamacpp", "billing_line"),
        (billed_in_a_string, "sglang", "billing_line"),
        (stamped, "vllm", "other"),
    ],
)
async def test_it_is_reported_once_with_its_remedy(autojump_clock, body_for, framework, cause):
    heads, [line] = await send(body_for, range(1000, 1040), framework)
    assert +heads.requests == {cause: 25}
    assert heads.remedies() == {cause: line["remedy"]}
    assert ("CLAUDE_CODE_ATTRIBUTION_HEADER=0" in line["remedy"]) is (cause == "billing_line")
    assert "Secret" not in repr((line, vars(heads)))
    await trio.sleep(601)
    assert heads.remedies() == {}


@pytest.mark.parametrize(
    ("body_for", "numbers", "framework"),
    [
        (billed, range(40), "vllm"),  # it drops the line
        (billed_in_a_string, range(40), "vllm"),
        (billed, [turn // 3 for turn in range(120)], "sglang"),  # constant in each conversation
        (stamped_at_the_end, range(40), "vllm"),
    ],
)
async def test_what_does_no_harm_is_not_reported(body_for, numbers, framework):
    heads, lines = await send(body_for, numbers, framework)
    assert not (lines or +heads.requests or heads.remedies())


async def test_its_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(changing_heads, "_REMEMBERED", 8)
    heads, _ = await send(lambda n: {"system": f"{n}\n" * 2000}, range(40))
    assert len(heads._heads) == len(heads._new_in_a_row) == 8
