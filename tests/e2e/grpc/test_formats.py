"""Each family's way of writing an answer, from a gRPC worker to the official client."""

from tests.support.grpc import route, start_grpc_worker
from tests.support.sim.grpc_tokenizer import tokenizer


async def test_an_answer_has_no_end_token_whether_or_not_the_engine_names_it(nursery):
    worker = await start_grpc_worker(nursery, framework="sglang")
    client = (await route(nursery, worker)).client
    worker.engine.says.append("a<|start|>b")
    reply = await client.chat("Hello", max_tokens=None, skip_special_tokens=False)
    assert reply.text == "a<|start|>b"


async def test_a_token_that_the_tokenizer_lacks_is_refused_whatever_the_engine_reports(nursery):
    client = (await route(nursery, await start_grpc_worker(nursery))).client
    highest = max(tokenizer().added_tokens)
    for token, status in ((highest, 200), (highest + 1, 400)):
        assert (await client.post("/v1/completions", {"prompt": [token]})).status == status
