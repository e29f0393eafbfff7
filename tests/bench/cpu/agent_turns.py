"""The row for coding agents: long chats that grow by a tool call and its result each turn."""

import json
import random
import shutil
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean, median

import msgspec
from huggingface_hub import snapshot_download

from router.prompts.exact.reading import CAUSES
from tests.bench.cpu import rig
from tests.bench.cpu.figures import Figure, interleaved
from tests.bench.cpu.rig import FEW, OURS, Invalid, Window
from tests.bench.cpu.tokenizing import TOKENIZER
from tests.bench.cpu.workers import MODEL
from tests.support.paths import FIXTURES

_ROUTE = "/v1/chat/completions"
_CHATS = 8  # at once
_TOOLS = 20
_LENGTHS = range(160, 241, 2)  # a chat's messages, turn by turn
_MANUAL = "\n".join(topics.values())  # prose and code, with line breaks, quotes and some Unicode
_TEMPLATE = FIXTURES / "captures/vllm/tools-template.jinja"
_TOKENIZING = f"{OURS} with a tokenizer"


def _tool(number):
    fields = {f"field_{n}": {"type": "string", "description": rig.prose(80, n)} for n in range(4)}
    parameters = {"type": "object", "properties": fields, "required": ["field_0"]}
    function = {"name": f"tool_{number}", "description": rig.prose(500, number)}
    return {"type": "function", "function": function | {"parameters": parameters}}


def _step(chance):
    """An answer that calls a tool, and the tool's result."""
    call_id, start = f"call_{chance.getrandbits(64):x}", chance.randrange(len(_MANUAL) - 6000)
    arguments = json.dumps({"field_0": rig.prose(100, chance.random())})
    function = {"name": f"tool_{chance.randrange(_TOOLS)}", "arguments": arguments}
    calls = [{"id": call_id, "type": "function", "function": function}]
    result = f"{call_id}\n{_MANUAL[start : start + chance.randrange(500, 5500)]}"
    return [
        {"role": "assistant", "content": rig.prose(300, chance.random()), "tool_calls": calls},
        {"role": "tool", "tool_call_id": call_id, "content": result},
    ]


def turns(seed, lengths=_LENGTHS):
    """The bodies of one chat's turns. Its tools follow its messages, so they move."""
    chance, tools = random.Random(seed), list(map(_tool, range(_TOOLS)))
    messages = [
        {"role": "system", "content": rig.prose(8000)},
        {"role": "user", "content": rig.prose(500, chance.random())},
    ]
    while len(messages) < lengths[-1]:
        messages += _step(chance)
    chats = ({"model": MODEL, "messages": messages[:n], "tools": tools} for n in lengths)
    return list(map(msgspec.json.encode, chats))


def _cpu_a_turn(router, chats):
    window = Window(router)
    rig.converse(router.url, [[("POST", _ROUTE, body) for body in bodies] for bodies in chats])
    used = window.close()
    if used["requests"] != sum(map(len, chats)):
        raise Invalid(f"{router.name} answered without its workers")
    return used["cpu"] / used["requests"] * 1e3


def new_chats(router, seeds, lengths=_LENGTHS):
    """New chats each time, and the same ones for each router."""
    chats = [turns(next(seeds), lengths) for _ in range(_CHATS)]
    return {
        "first": _cpu_a_turn(router, [bodies[:1] for bodies in chats]),
        "further": _cpu_a_turn(router, [bodies[1:] for bodies in chats]),
    }


def tokenizer_with_tools():
    """The model's own template would leave out the tools and the calls."""
    folder, source = rig.OUTPUT / "tokenizer", TOKENIZER
    if not Path(source).is_dir():
        source = snapshot_download(source, allow_patterns=["token*.json", "special*.json"])
    weights = shutil.ignore_patterns("*.safetensors")
    shutil.copytree(source, folder, ignore=weights, dirs_exist_ok=True)
    shutil.copy(_TEMPLATE, folder / "chat_template.jinja")
    return str(folder)


@contextmanager
def tokenizing_router():
    with rig.router(OURS, FEW, feeds=True, tokenizer=tokenizer_with_tools()) as router:
        yield router
        if any(router.metric(f'approximated_requests_total{{cause="{c}"}}') for c in CAUSES):
            raise Invalid("some turns were not tokenized")


def agent(repeats):
    """CPU a turn: 8 chats at once with 20 tools, each growing from 160 to 240 messages"""
    with ExitStack() as stack:
        routers = {name: stack.enter_context(rig.router(name, FEW)) for name in (OURS, "smg")}
        routers[_TOKENIZING] = stack.enter_context(tokenizing_router())
        runs = {name: partial(new_chats, router, count()) for name, router in routers.items()}
        interleaved(runs, 1)  # to warm up
        samples = interleaved(runs, repeats)
    ours, smg = (median(samples[name, "further"]) for name in (OURS, "smg"))
    targets = {
        OURS: ("<=", 0.7 * smg, "(0.7 x smg)"),
        _TOKENIZING: ("<=", 1.5 * ours, "(1.5 x without)"),
    }
    yield Figure("a turn's body", [mean(map(len, turns(0))) / 1e3], "kB")
    for name in routers:
        yield Figure(f"CPU a turn: {name}", samples[name, "further"], "ms", *targets.get(name, ()))
    for name in routers:
        yield Figure(f"CPU for a chat not seen before: {name}", samples[name, "first"], "ms")
