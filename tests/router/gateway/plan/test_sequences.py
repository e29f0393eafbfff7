"""How many sequences a request is booked as."""

import pytest

from messages.routing import MOST_SEQUENCES as MOST
from messages.routing import Route
from tests.router.gateway.rig import CHAT, Worker, replies, running
from tests.router.gateway.scripts import pair

COMPLETIONS = "/v1/completions"
CASES = [
    (CHAT, {}, 1, 1),
    (CHAT, {"n": 64, "documents": ["a", "b"]}, 64, 64),
    (CHAT, {"n": "8"}, 8, 8),
    (CHAT, {"n": 4, "use_beam_search": True}, 4, 4),
    (COMPLETIONS, {"prompt": ["a", "b", "c"], "n": 2, "best_of": 5}, 15, 5),
    (COMPLETIONS, {"prompt": [1, 2, 3]}, 1, 1),
    ("/generate", {"input_ids": [[1], [2]], "sampling_params": [{"n": 3}, {"n": 3}]}, 6, 3),
    ("/inference/v1/generate", {"token_ids": [1, 2], "sampling_params": {"n": 3}}, 3, 3),
    ("/completion", {"prompt": "a", "n_cmpl": 4}, 4, 4),
    ("/v1/chat/completions/batch", {"messages": [[{}], [{}]]}, 2, 1),
    ("/v1/responses", {"input": [{}, {}, {}]}, 1, 1),
    ("/v1/embeddings", {"input": ["a", "b", "c"]}, 3, 1),
    ("/v1/embeddings", {"input": [1, 2, 3]}, 1, 1),
    ("/v1/rerank", {"query": "a", "documents": ["b", {"text": "c"}]}, 2, 1),
    ("/tokenize", {"prompt": ["a", "b"], "n": 9}, 1, 1),
    (COMPLETIONS, {"prompt": ["a"] * 1000, "n": 10**18}, MOST, MOST),
    *((CHAT, {"n": odd}, 1, 1) for odd in (-5, 0, "many", "inf", [3], None, float("nan"))),
]


def booked(rig):
    return [(route.request.sequences, route.request.copies) for route in rig.told(Route)]


async def test_every_route_counts_its_sequences_within_bounds():
    async with running(Worker()) as rig:
        for path, fields, *expected in CASES:
            assert (await rig.post(path, **fields)).status == 200
            assert list(booked(rig)[-1]) == expected, (path, fields)


@pytest.mark.parametrize(("prompts", "decoded"), [(1, 4), (3, 12), (100, MOST)])
async def test_a_prefill_worker_runs_each_prompt_once(prompts, decoded):
    async with running(*pair("sglang", replies(), replies())) as rig:
        assert (await rig.post(COMPLETIONS, prompt=["a"] * prompts, n=4)).status == 200
        assert booked(rig) == [(decoded, 4), (prompts, 1)]
