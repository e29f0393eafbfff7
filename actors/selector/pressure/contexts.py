"""Follows one model's long prompts from turn to turn, to tell what a placement would harm."""

import math
from typing import NamedTuple

from cachetools import FIFOCache

from actors.blockkeys import checkpoints
from actors.selector.pressure.cache_model import CacheModel
from actors.selector.pressure.returns import Context, Returns
from messages.routing import Agent, BookedWork, Finished, Prompt

LONG_PROMPT_TOKENS = 4096

_CONTEXTS_KEPT = 65536
_USABLE = 0.97  # of a cache; running answers, and the next warm turns, grow into the rest
_SCALE_MEMORY = 0.98
_SCALE_RANGE = (0.5, 2.0)


class LongPrompt(NamedTuple):
    """A prompt whose context is worth following."""

    key: int  # near its end; a further turn will have it too
    previous: Context | None  # the one that it extends
    shared_blocks: int  # with that one, at least
    agent: Agent | None


class Contexts:
    def __init__(self) -> None:
        self.returns = Returns()
        self.token_scale = 1.0  # engines' counts over ours, which for text are estimates
        self.tiered_at = -math.inf  # when a prompt was last found on a slower tier
        self._by_key = FIFOCache[int, Context](_CONTEXTS_KEPT)
        self._by_session = FIFOCache[str, Context](_CONTEXTS_KEPT)

    def arrived(self, prompt: Prompt, agent: Agent | None, now: float) -> LongPrompt | None:
        """Note a request, and find the context that it extends. None if its prompt is short."""
        rough, long, previous = prompt.rough, None, None
        if len(rough) * prompt.tokens_per_rough_block * size_scale(prompt) >= LONG_PROMPT_TOKENS:
            depths = checkpoints(len(rough))
            for depth in reversed(depths):
                if previous := self._by_key.pop(rough[depth - 1], None):
                    previous.gap, previous.idle_since = now - previous.finished, now
                    break
            # Not the deepest key: a client may rewrite the end of its history.
            long = LongPrompt(rough[depths[-2:][0] - 1], previous, depth, agent)
        if agent and (agent.starts_afresh or agent.is_last):
            finished = self._by_session.pop(agent.session, None)
            if finished and finished is not previous:
                finished.is_dead = True
        return long

    def ended(self, long: LongPrompt, booked: BookedWork, end: Finished) -> Context | None:
        """The context that it leaves for a further turn."""
        usage, agent = end.usage, long.agent
        if end.outcome != "ok" or (agent and agent.is_last):
            return None
        context = self._by_key[long.key] = Context(end.at)
        self.returns.sample(context, long.previous)
        if agent:
            self._by_session[agent.session] = context
        if usage and usage.prompt_tokens and not booked.guessed:
            ratio = usage.prompt_tokens / booked.prompt_tokens
            ratio = min(max(ratio, _SCALE_RANGE[0]), _SCALE_RANGE[1])
            self.token_scale += (1 - _SCALE_MEMORY) * (ratio - self.token_scale)
        return context

    def harm(
        self, long: LongPrompt, tokens: float, cache: CacheModel, capacity: float, now: float
    ) -> float:
        """The share of the room for `tokens` that would come from contexts about to return."""
        room = capacity * _USABLE / self.token_scale
        victims, running = cache.evicted_by(tokens, room, long.previous)
        lost = running * self.returns.soon(Context(now), now) if running else 0.0
        for context, share in victims.items():
            lost += share * self.returns.soon(context, now)
        return lost / tokens


def is_misstated(prompt: Prompt) -> bool:
    """Whether its size rests on an x-prompt-tokens that its text could hardly have."""
    if prompt.counted or not prompt.stated_tokens:
        return False
    return not prompt.characters / 8 <= prompt.tokens <= prompt.characters


def size_scale(prompt: Prompt) -> float:
    """Its likely size over the one that its client stated, or that would be a way round a hold."""
    return max(prompt.characters / 4, 1) / prompt.tokens if is_misstated(prompt) else 1.0
