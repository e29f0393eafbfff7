"""The official client works through the gateway. It blocks, so it runs in a thread."""

import openai
import pytest
import trio

from router.sim.tokenizer import OUTPUT_TEXT
from tests.support.client import document
from tests.support.cluster import start_cluster
from tests.support.official import Conversation, official_client


async def test_multi_turn_streamed_chats_keep_their_engines(nursery):
    cluster = await start_cluster(nursery, "bridge", "bridge")
    with official_client(cluster.daemon.url) as client:
        chats = [Conversation(client, "sim", document(name)) for name in "abc"]
        for question in ("Why?", "How?", "When?"):
            for chat in chats:
                await chat.say(question, max_tokens=40)
                await cluster.settled()
    assert len({chat.turns[0].worker for chat in chats}) == 2
    for chat in chats:
        assert {(turn.worker, turn.text) for turn in chat.turns} == {
            (chat.turns[0].worker, OUTPUT_TEXT * 40)
        }
        cached = [turn.cached_tokens for turn in chat.turns]
        assert cached == [turn.predicted_tokens for turn in chat.turns]
        assert 0 == cached[0] < cached[1] < cached[2]


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of /v1/completions
async def test_the_other_calls(nursery):
    cluster = await start_cluster(nursery, "bridge", "none", engine={"adapters": ("tuned",)})

    def call(client):
        assert {model.id for model in client.models.list()} >= {"sim", "tuned"}
        completion = client.completions.create(model="tuned", prompt="Once", max_tokens=2)
        assert (completion.model, completion.choices[0].text) == ("tuned", OUTPUT_TEXT * 2)
        assert len(client.embeddings.create(model="sim", input=["a", "b"]).data) == 2

        *_, last = client.responses.create(model="sim", input="Hello", stream=True)
        response = last.response
        for _ in range(3):
            assert client.responses.retrieve(response.id).output_text == response.output_text
            response = client.responses.create(
                model="sim", input="More", previous_response_id=response.id
            )
        assert client.responses.cancel(response.id).status == "cancelled"

        with pytest.raises(openai.NotFoundError, match="other"):
            client.completions.create(model="other", prompt="Once")
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            client.completions.create(model="sim", prompt="Once", max_tokens=10**7)

    with official_client(cluster.daemon.url) as client:
        await trio.to_thread.run_sync(call, client)
    await cluster.settled()
