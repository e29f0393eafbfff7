"""Recordings of real vLLM on hybrid models."""

import base64
import json
import lzma

from tests.support.paths import FIXTURES

FOLDER = FIXTURES / "vllm-events/hybrid"
BLOCK_SIZES = {"window": 32, "window-evict": 32, "linear": 640}


def recorded(name):
    """Each request's tokens, its `cached_tokens`, and the batches of events that followed it."""
    with lzma.open(FOLDER / f"{name}.jsonl.xz") as lines:
        rows = list(map(json.loads, lines))
    return [
        (row["prompt"], row["cached_tokens"], [base64.b64decode(f[-1]) for f in row["frames"]])
        for row in rows
    ]
