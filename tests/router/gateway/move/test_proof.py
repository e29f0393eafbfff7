"""A prefill must give the very characters that the model wrote, spaces too."""

from typing import NamedTuple

import pytest

from router.apis.splices.splice import CannotMove
from router.engines import engine_for
from router.gateway.move.proof import prefilled_chat, prefilled_completion

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


class Letters(NamedTuple):
    """Each character is a token. It frames a begun answer as llama.cpp does."""

    kept: object = str  # of its text

    def render(self, chat):
        question, *answers = chat["messages"]
        prompt = f"{question['content']}|<think>\n"
        for turn in answers:
            prompt += turn.get("reasoning_content", "")
            prompt += f"\n</think>\n\n{self.kept(turn['content'])}" if turn["content"] else ""
        return prompt

    async def tokens(self, request):
        return list(map(ord, self.render(request) if "messages" in request else request["prompt"]))

    async def text(self, tokens):
        return "".join(map(chr, tokens))


@pytest.mark.parametrize("reasoning", ["Hm.", "Hm.\n"])
@pytest.mark.parametrize("text", ["So ", "\n\nSo "])
async def test_the_space_around_a_marker_stands_once_whoever_kept_it(reasoning, text):
    found = await prefilled_chat(Letters(), engine_for("llamacpp"), CHAT, reasoning, text)
    assert Letters().render(found.fields) == "Hi|<think>\nHm.\n</think>\n\nSo "


@pytest.mark.parametrize(("kept", "text"), [(str.strip, "So "), (str, "\nSo")])
async def test_other_space_needs_token_ids(kept, text):
    with pytest.raises(CannotMove, match="unproven"):
        await prefilled_chat(Letters(kept), engine_for("llamacpp"), CHAT, "Hm.", text)
    found = await prefilled_chat(Letters(kept), engine_for("vllm"), CHAT, "Hm.", text)
    assert (await Letters().text(found.ids)).endswith(text) and "messages" not in found.fields


class SpacedLetters(Letters):
    async def tokens(self, request):
        return [ord(" "), *await super().tokens(request)]


async def test_a_prompt_of_ids_goes_on_only_with_the_very_text():
    body = {"prompt": [ord("a")]}
    found = await prefilled_completion(Letters(), body, "b")
    assert found.fields == {"prompt": [ord("a"), ord("b")]}
    with pytest.raises(CannotMove, match="unproven"):
        await prefilled_completion(SpacedLetters(), body, "b")
