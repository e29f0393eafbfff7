"""The prompts that are long enough to be followed from turn to turn, and to be held."""

from typing import NamedTuple

from actors.blockkeys import landmarks
from actors.selector.pressure.returns import Context
from messages.routing import Agent, Prompt

LONG_PROMPT_TOKENS = 4096


class Depth(NamedTuple):
    """Where a context lies in its cache's order of eviction, in tokens."""

    above: float  # those that will outlast it
    start: float  # its first ones, which other prompts keep alive
    size: float  # the rest


class LongPrompt:
    previous: Context | None = None  # the context that it extends
    shared_tokens = 0.0  # with that one, at least
    depth: Depth | None = None  # of that one, if it was booked where that was left
    is_lost = False  # that one is, in part at least, says its target's feed
    feed_said: tuple[float, float] | None = None  # of that one, when last asked

    def __init__(self, prompt: Prompt, agent: Agent | None, scale: float) -> None:
        self.agent = agent
        self.rough = prompt.rough  # of a batch, these cover only the first prompt
        self.scale = scale  # as `size_scale` gives it; all sizes here include it
        self.tokens = prompt.tokens * scale
        self.block_tokens = prompt.tokens_per_rough_block * scale or 1.0
        self.key_depth = key_depth(len(self.rough))

    @property
    def place(self) -> int:
        """The same if the prompt is sent again. 0 if it has no key."""
        return self.rough[-1] if self.rough else 0


def key_depth(blocks: int) -> int:
    """Where a further turn will find a prompt. Not at its end: a client may rewrite that."""
    return landmarks(blocks)[-2:][0] if blocks else 0


def is_misstated(prompt: Prompt) -> bool:
    """Whether its size rests on an x-prompt-tokens that its text could hardly have."""
    if prompt.counted or not prompt.stated_tokens:
        return False
    return not prompt.characters / 8 <= prompt.tokens <= prompt.characters


def size_scale(prompt: Prompt) -> float:
    """Its likely size over the one that its client stated, or that would be a way round a hold."""
    return max(prompt.characters / 4, 1) / prompt.tokens if is_misstated(prompt) else 1.0
