"""A long chat whose messages are not all decoded is passed on like any other."""

from messages.fleet import WorkerFacts
from tests.router.gateway.rig import Worker, running
from tests.router.gateway.scripts import bodies, pair


async def test_media_in_a_known_turn_still_goes_to_an_encoder():
    encoder = Worker(facts=WorkerFacts(models=("m",), framework="vllm"), role="encode")
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}
    messages = [image] + [{"role": "user", "content": "word " * 4000}] * 5
    prefill, decode = pair("vllm")
    async with running(prefill, decode, encoder) as rig:
        for _ in range(2):
            assert (await rig.post(messages=messages)).status == 200
    assert [body["messages"] for body in bodies(encoder)] == [[image]] * 2
    assert [body["messages"] for body in bodies(decode)] == [messages] * 2
