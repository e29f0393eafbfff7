"""Where one target of a hybrid model probably keeps checkpoints, for the approximate index.

Engines keep one at the end of each prompt, and one where a prompt leaves the blocks that they hold.
"""

import math
from typing import NamedTuple

from messages.routing import BookedWork, PresumedState, Prompt, Usage

_NOISE = 0.05  # of a prompt, for how far an estimate of a place in it may be off
_CONVINCED, _MOST_SURPRISES = 2, 6


class _Sent(NamedTuple):
    packed: bytes
    rough_blocks: int
    rough_tokens: float  # in each
    held_tokens: float  # whose blocks were there already
    end: int  # the depth of the checkpoint at its end


class PresumedCheckpoints:
    def __init__(self) -> None:
        self._sent: dict[int, _Sent] = {}  # by open attempt
        self._surprises = 0  # hits where no checkpoint was presumed, less the misses

    def started(
        self, attempt: int, prompt: Prompt, packed: bytes, held_blocks: int, block_size: int
    ) -> PresumedState:
        """`held_blocks` are the rough ones that the target had of the prompt."""
        rough_tokens, blocks = prompt.tokens_per_rough_block or 1.0, len(prompt.rough)
        held_tokens = min(held_blocks * rough_tokens, prompt.tokens - 1)
        fork, end = (
            min(most, math.ceil(tokens // block_size * block_size / rough_tokens))
            for tokens, most in ((held_tokens, held_blocks), (prompt.tokens - 1, blocks))
        )
        self._sent[attempt] = _Sent(packed, blocks, rough_tokens, held_tokens, end)
        return self._state(fork, end)

    def ended(
        self, booked: BookedWork, usage: Usage | None, block_size: int
    ) -> tuple[bytes, PresumedState] | None:
        """The prompt's keys and a correction, if its reply shows that one is needed."""
        sent = self._sent.pop(booked.attempt, None)
        if not (sent and usage and usage.prompt_tokens and usage.cached_tokens is not None):
            return None
        if booked.guessed or booked.sequences > 1 or booked.hinted_tokens or not booked.work:
            return None
        reported = booked.prompt_tokens * usage.cached_tokens / usage.prompt_tokens
        expected = booked.prompt_tokens - booked.uncached_tokens
        slack = block_size + _NOISE * booked.prompt_tokens
        if reported < sent.held_tokens - slack:
            self._surprises = max(0, self._surprises - 1)
        elif expected < sent.held_tokens - slack:
            self._surprises = min(_MOST_SURPRISES, self._surprises + 1)
        if abs(reported - expected) <= slack:
            return None
        hit = min(int(reported / sent.rough_tokens), sent.rough_blocks)
        lost = hit, math.ceil(expected / sent.rough_tokens)
        return sent.packed, self._state(hit, sent.end, lost=lost if reported < expected else None)

    def _state(self, *depths: int, lost: tuple[int, int] | None = None) -> PresumedState:
        kept = tuple(sorted({depth for depth in depths if depth > 0}))
        return PresumedState(kept, lost, resumes_anywhere=self._surprises >= _CONVINCED)
