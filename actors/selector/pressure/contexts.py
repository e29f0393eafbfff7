"""Follows one model's long prompts from turn to turn."""

import math

from cachetools import FIFOCache

from actors.blockkeys import landmarks
from actors.selector.pressure.budget import ForcingBudget
from actors.selector.pressure.long_prompts import LONG_PROMPT_TOKENS, LongPrompt, size_scale
from actors.selector.pressure.newcomers import Newcomers
from actors.selector.pressure.returns import Context, Returns
from messages.routing import Agent, BookedWork, Finished, Prompt

_CONTEXTS_KEPT = 65536
_SCALE_MEMORY = 0.98
_SCALE_RANGE = (0.5, 2.0)


class Contexts:
    def __init__(self) -> None:
        self.returns = Returns()
        self.newcomers = Newcomers()
        self.budget = ForcingBudget()
        self.token_scale = 1.0  # engines' counts over ours, which for text are estimates
        self.by_key = FIFOCache[int, Context](_CONTEXTS_KEPT)
        self.rooms: dict[int, float] = {}  # by tenant, as `rooms.py` last measured them
        self.rooms_at = -math.inf
        self._by_session = FIFOCache[str, Context](_CONTEXTS_KEPT)

    def arrived(self, prompt: Prompt, agent: Agent | None, now: float) -> LongPrompt | None:
        """Note a request, and find the context that it extends. None if its prompt is short."""
        long = previous = None
        if prompt.tokens * (scale := size_scale(prompt)) >= LONG_PROMPT_TOKENS:
            long = LongPrompt(prompt, agent, scale)
            for depth in reversed(landmarks(len(prompt.rough))):
                if previous := self.by_key.get(prompt.rough[depth - 1]):
                    previous.gap = min(previous.gap, now - previous.finished)
                    previous.idle_since = now
                    long.previous, long.shared_tokens = previous, depth * long.block_tokens
                    break
        if agent and (agent.starts_afresh or agent.is_last):
            finished = self._by_session.pop(agent.session, None)
            if finished and finished is not previous:
                finished.is_dead = True
        return long

    def started(self, long: LongPrompt, booked: BookedWork, now: float) -> None:
        cached = (booked.prompt_tokens - booked.uncached_tokens) * long.scale
        self.newcomers.sent(long, cached, now)
        if booked.sequences > 1:  # engines count their usage in different ways
            long.depth = None
        if self.rooms:
            self.rooms[booked.tenant] = self.rooms.get(booked.tenant, 0.0) + long.tokens - cached
        if previous := long.previous:
            previous.is_dead = True  # what this prompt uses of it now counts as its own
            if self.by_key.get(previous.key) is previous:
                del self.by_key[previous.key]

    def ended(self, long: LongPrompt, booked: BookedWork, end: Finished) -> Context | None:
        """The context that it leaves for a further turn."""
        usage, agent = end.usage, long.agent
        self.newcomers.served(long)
        if end.outcome != "ok" or (agent and agent.is_last):
            return None
        if usage and usage.prompt_tokens and not booked.guessed and booked.sequences == 1:
            ratio = usage.prompt_tokens / booked.prompt_tokens
            ratio = min(max(ratio, _SCALE_RANGE[0]), _SCALE_RANGE[1])
            self.token_scale += (1 - _SCALE_MEMORY) * (ratio - self.token_scale)
        if len(long.rough) * long.block_tokens < LONG_PROMPT_TOKENS / 2:  # a batch of short ones
            return None
        context = Context(end.at, long.rough[long.key_depth - 1], booked.tenant, long.tokens)
        self.by_key[context.key] = context
        self.returns.sample(context, long.previous)
        if agent:
            self._by_session[agent.session] = context
        return context
