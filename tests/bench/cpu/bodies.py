"""What clients send to each API, in any size. Each text starts with @, for wrk to make it new."""

import json
import random
from pathlib import Path

from tests.bench.cpu import rig
from tests.bench.cpu.workers import MODEL

# As OpenAI's Python client sends them.
HEADERS = {
    "Accept": "application/json",
    "Accept-Encoding": "gzip, deflate",
    "Authorization": f"Bearer {rig.KEYS['first']}",
    "Connection": "keep-alive",
    "User-Agent": "OpenAI/Python 3.76.1",
    "X-Stainless-Arch": "x64",
    "X-Stainless-Async": "false",
    "X-Stainless-Lang": "python",
    "X-Stainless-OS": "Linux",
    "X-Stainless-Package-Version": "3.76.1",
    "X-Stainless-Retry-Count": "0",
    "X-Stainless-Runtime": "CPython",
    "X-Stainless-Runtime-Version": "3.12.8",
}

_CODE = Path(random.__file__).read_text().replace("@", "")
_FOREIGN = "Größere Änderungen prüfen wir später. 请先运行测试。Спасибо за помощь! 🙂 "
_MEAN_TEXT = 1500


def _texts(size):
    """An odd number of them, at least three: prose, code, and prose in other scripts."""
    chance, number = random.Random(size), max(3, size // _MEAN_TEXT | 1)
    weights = [chance.uniform(1, 9) for _ in range(number)]
    for index, weight in enumerate(weights):
        length = int(size * weight / sum(weights))
        prose, code = rig.prose(length, index), _CODE[chance.randrange(len(_CODE) - length) :]
        yield "@ " + (prose, code, _FOREIGN + prose)[index % 3][:length]


def bodies(size):
    """By route."""
    system, *turns = texts = list(_texts(size))
    said = list(zip(("user", "user", *("assistant", "user") * len(turns)), turns, strict=False))
    blocks = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in said]
    chat = [{"role": role, "content": text} for role, text in [("system", system), *said]]
    sampling = {"temperature": 0.7, "top_p": 0.9}
    found = {
        "/v1/chat/completions": {"messages": chat, "max_completion_tokens": 512, **sampling},
        "/v1/completions": {"prompt": "\n\n".join(texts), "max_tokens": 512, **sampling},
        "/v1/responses": {
            "instructions": system,
            "input": chat[1:],
            "max_output_tokens": 512,
            "store": False,
        },
        "/v1/messages": {"system": system, "messages": blocks, "max_tokens": 512},
        "/generate": {"text": "\n\n".join(texts), "sampling_params": {"max_new_tokens": 512}},
        "/v1/embeddings": {"input": texts},
    }
    return {
        route: json.dumps({"model": MODEL} | body, ensure_ascii=False, separators=(",", ":"))
        for route, body in found.items()
    }
