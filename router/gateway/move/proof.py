"""Finds a prompt that the second worker's tokenizer shows to be the old one, and what was sent."""

from contextlib import suppress
from typing import NamedTuple, Protocol

from router.apis.splices.splice import CannotMove, Json
from router.engines.client import Declined
from router.engines.engine import Engine

_REASONING, _TEXT = "QQreasoningQQ", "QQtextQQ"  # no template changes these
_QUESTION = {"role": "user", "content": "Why?"}
_MOST_RETOKENIZED = 16  # tokens at the old prompt's end, which may merge with what follows


class WorkerTokenizer(Protocol):
    """Both raise `ProbeFailed`, and `Declined` if the template objects."""

    async def tokens(self, request: Json) -> list[int]:
        """Of a `prompt`, or of a chat as `ChatFormat.restate` gives it."""

    async def text(self, tokens: list[int]) -> str: ...


class Resumption(NamedTuple):
    fields: Json  # that make the request go on from there
    prompt_tokens: int  # of the old prompt
    sent_tokens: int
    ids: list[int] | None = None  # the whole prompt, if the reply must show that it was used


async def prefilled_completion(tokenizer: WorkerTokenizer, body: Json, text: str) -> Resumption:
    if not isinstance(prompt := body["prompt"], str):
        new = prompt + await _tokens_of(tokenizer, text)
        if text and await _added(tokenizer, prompt, new) != text:  # some put a space before it
            raise CannotMove("unproven")
        return Resumption({"prompt": new}, len(prompt), len(new) - len(prompt))
    special = {"add_special_tokens": body.get("add_special_tokens") is not False}
    old = await tokenizer.tokens({"prompt": prompt, **special})
    new = await tokenizer.tokens({"prompt": prompt + text, **special})
    return Resumption({"prompt": prompt + text}, len(old), len(new) - len(old))


class BegunAnswer(NamedTuple):
    """Its parts are without the space that belongs to the markers around them."""

    written: str  # both parts, with the markers that the engine's parser took out
    reasoning: str
    text: str


async def begun_answer(
    tokenizer: WorkerTokenizer, chat: Json, reasoning: str, text: str
) -> tuple[list[int], BegunAnswer, list[int]]:
    """The old prompt's tokens, what the model has written after them, and the tokens of that."""
    begun = BegunAnswer(text, "", text)
    if reasoning:
        begun = _between(*await _markers(tokenizer, chat), reasoning, text)
    return await tokenizer.tokens(chat), begun, await _tokens_of(tokenizer, begun.written)


async def prefilled_chat(
    tokenizer: WorkerTokenizer, engine: Engine, chat: Json, reasoning: str, text: str
) -> Resumption:
    """Through the template if that keeps the answer as it is, and else by token ids."""
    old, begun, sent = await begun_answer(tokenizer, chat, reasoning, text)
    if not begun.written:
        return Resumption({}, len(old), 0)
    fields = engine.chat_format.prefilled(chat, begun.reasoning, begun.text, begun.written)
    with suppress(Declined):
        new = await tokenizer.tokens(chat | fields)
        if new == old + sent or await _added(tokenizer, old, new) == begun.written:
            return Resumption(fields, len(old), len(new) - len(old))
    if by_ids := engine.chat_from_ids(old + sent):
        return Resumption(by_ids, len(old), len(sent), old + sent)
    raise CannotMove("unproven")


async def _markers(tokenizer: WorkerTokenizer, chat: Json) -> tuple[str, str]:
    """What a sample turn shows before its reasoning, and after it."""
    turn = {"role": "assistant", "content": _TEXT, "reasoning_content": _REASONING}
    chat = {name: value for name, value in chat.items() if name not in ("tools", "tool_choice")}
    old = await tokenizer.tokens(chat | {"messages": [_QUESTION]})
    sample = {"messages": [_QUESTION, turn], "add_generation_prompt": False}
    added = await _added(tokenizer, old, await tokenizer.tokens(chat | sample)) or ""
    opening, _, rest = added.partition(_REASONING)
    closing, has_text, _ = rest.partition(_TEXT)
    if not has_text:
        raise CannotMove("unproven")
    return opening, closing


def _between(opening: str, closing: str, reasoning: str, text: str) -> BegunAnswer:
    written = _joined(opening, reasoning)
    if text:
        written += _joined(closing.lstrip() if reasoning[-1].isspace() else closing, text)
        reasoning = reasoning.removesuffix(closing.removesuffix(closing.lstrip()))
        text = text.removeprefix(closing.removeprefix(closing.rstrip()))
    return BegunAnswer(
        written, reasoning.removeprefix(opening.removeprefix(opening.rstrip())), text
    )


def _joined(marker: str, part: str) -> str:
    """Some parsers leave the space around a marker in the parts, and others take it out."""
    return (marker.rstrip() if part[0].isspace() else marker) + part


async def _added(tokenizer: WorkerTokenizer, old: list[int], new: list[int]) -> str | None:
    """The text by which `new` goes on from `old`, if it does."""
    start = max(0, len(old) - _MOST_RETOKENIZED)
    if old[:start] != new[:start]:
        return None
    before, after = await tokenizer.text(old[start:]), await tokenizer.text(new[start:])
    return after[len(before) :] if after.startswith(before) else None


async def _tokens_of(tokenizer: WorkerTokenizer, text: str) -> list[int]:
    return await tokenizer.tokens({"prompt": text, "add_special_tokens": False}) if text else []
