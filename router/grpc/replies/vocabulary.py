"""A tokenizer as replies need it: from tokens to text."""

import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer

CONTEXT_TOKENS = 16  # of a prompt's end, which can change how the answer's start is decoded

# A stream decodes all since its last whole character at each step, and a model can be made to
# write nothing but broken ones.
_MOST_UNDECODED = 256

# Byte-level BPE spells a byte that prints as itself, and the others from U+0100 on.
_PRINTING = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTING} | {
    chr(256 + at): byte for at, byte in enumerate(sorted({*range(256)} - {*_PRINTING}))
}


class Vocabulary:
    def __init__(self, tokenizer: "CompiledTokenizer") -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens.items()
        self._special = {token.content: id for id, token in added if token.special}
        self.special = frozenset(self._special.values())
        self.size = max([tokenizer.get_vocab_size(), *(id + 1 for id, _ in added)])
        self._hidden: dict[tuple[str, ...], tuple[frozenset[int], tuple[str, ...]]] = {}
        self._anchor = tokenizer.encode("a", add_special_tokens=False).ids[-1:]
        self._anchor_length = len(self.text(self._anchor))

    def special_but(self, markers: tuple[str, ...]) -> tuple[frozenset[int], tuple[str, ...]]:
        """The special tokens that are in none of `markers`, and the texts of the others."""
        if markers not in self._hidden:
            joined = "\0".join(markers)
            kept = tuple(text for text in self._special if text in joined)
            self._hidden[markers] = self.special - {self._special[text] for text in kept}, kept
        return self._hidden[markers]

    def text(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    def token(self, token: int) -> str:
        """As it reads within a text: some decoders drop a first token's leading space."""
        return self.text([*self._anchor, token])[self._anchor_length :]

    def token_bytes(self, token: int, text: str) -> bytes:
        """Those of its `text`, unless it is only part of a character."""
        spelled = self.tokenizer.id_to_token(token) if "\ufffd" in text else None
        if spelled and re.fullmatch("<0x[0-9A-F]{2}>", spelled):
            return bytes.fromhex(spelled[3:5])
        if spelled and _BYTES.keys() >= set(spelled):
            return bytes(_BYTES[letter] for letter in spelled)
        return text.encode()


class Detokenizer:
    """One choice's text, in whole characters. `hidden` tokens have none."""

    __slots__ = ("_hidden", "_of_prompt", "_stream", "_undecoded", "_vocabulary")

    def __init__(self, vocabulary: Vocabulary, context: list[int], hidden: frozenset[int]) -> None:
        self._vocabulary, self._hidden = vocabulary, hidden
        shown = [token for token in context if token not in hidden]
        self._stream = vocabulary.tokenizer.decode_stream(shown)
        # If the context ends in no whole character, the stream gives all of it with its first text.
        text = vocabulary.text(shown)
        self._of_prompt = text if text.endswith("\ufffd") else ""
        self._undecoded = shown if self._of_prompt else []

    def step(self, tokens: list[int]) -> str:
        if not self._hidden.isdisjoint(tokens):
            tokens = [token for token in tokens if token not in self._hidden]
        # A lone token is decoded five times as fast as a list of one.
        if text := tokens and self._stream.step(tokens[0] if len(tokens) == 1 else tokens):
            if self._undecoded:
                self._undecoded = []
                return self._after_prompt(text)
            return text
        self._undecoded += tokens
        if len(self._undecoded) <= _MOST_UNDECODED:
            return ""
        self._stream = self._vocabulary.tokenizer.decode_stream()
        return self.rest()

    def rest(self) -> str:
        """The text of what ends within a character, which shows as U+FFFD."""
        undecoded, self._undecoded = self._undecoded, []
        return self._after_prompt(self._vocabulary.text(undecoded)) if undecoded else ""

    def _after_prompt(self, text: str) -> str:
        if not (of_prompt := self._of_prompt):
            return text
        self._of_prompt = ""
        return text[len(commonprefix([of_prompt, text])) :]  # noqa: RUF071 (these are no paths)
