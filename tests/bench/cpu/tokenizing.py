"""The row that compares a long chat's further turn with its first."""

import os
import time
from statistics import median

from actors.blockkeys import TOKEN_BYTES
from router.prompts.exact.local import LocalTokenizer
from router.prompts.turn_cache import TurnCache
from tests.bench.cpu import rig
from tests.bench.cpu.figures import Figure
from tests.bench.cpu.workers import MODEL

TOKENIZER = os.environ.get("BENCH_TOKENIZER", "HuggingFaceTB/SmolLM2-135M-Instruct")
_TOKENS = 32_000
_MESSAGES = 63


def _turns(seed, characters):
    """A chat, and the same with an answer and a question added."""
    messages = [
        {"role": ("user", "assistant")[n % 2], "content": rig.prose(characters, seed * 100 + n)}
        for n in range(_MESSAGES + 2)
    ]
    return [{"model": MODEL, "messages": messages[:end]} for end in (_MESSAGES, None)]


def turn(repeats):
    """A further turn of a 32,000-token chat: two messages after 63"""
    tokenizer = LocalTokenizer(TOKENIZER)
    template = tokenizer.template_for({})

    def whole(chat):
        return tokenizer.encode(tokenizer.render(chat, "vllm"), add_special_tokens=False)

    characters = 2000 * _TOKENS * TOKEN_BYTES // len(whole(_turns(0, 2000)[0]))
    chats = [_turns(seed, characters) for seed in range(1, 5 * repeats + 1)]
    alone, served, differing = ([], []), ([], []), 0
    for turns in chats:
        cache = TurnCache()
        for chat, costs in zip(turns, alone, strict=True):
            began = time.process_time()
            with cache.memo() as memo:
                tokens = b"".join(tokenizer.encode_chat(template, chat, "vllm", memo, 0))
            costs.append((time.process_time() - began) * 1e3)
            differing += tokens != whole(chat)
    with rig.router(rig.OURS, rig.FEW, feeds=True, tokenizer=TOKENIZER) as router:
        for turns in chats:
            for chat, costs in zip(turns, served, strict=True):
                began = rig.cpu_secs(router.pid)
                rig.call(f"{router.url}/v1/chat/completions", chat)
                costs.append((rig.cpu_secs(router.pid) - began) * 1e3)
    yield Figure("tokens in the first turn", [len(whole(chats[0][0])) / TOKEN_BYTES], "")
    yield Figure("tokenizing the first turn", alone[0], "ms")
    yield Figure("tokenizing a further turn", alone[1], "ms", "<=", median(alone[0]) / 5, "(1/5)")
    yield Figure("turns whose tokens differ from the whole text's", [differing], "", "<=", 0)
    yield Figure("the daemon's whole request, first turn", served[0], "ms")
    yield Figure("the daemon's whole request, further turn", served[1], "ms")
