"""Follows one model's long prompts from turn to turn, to tell what a placement would harm."""

import math
from operator import itemgetter
from typing import NamedTuple

from cachetools import FIFOCache

from actors.selector.pressure.occupancy import Cut, Occupancy, cuts_of
from actors.selector.pressure.returns import Context, Returns
from messages.routing import Agent, Booked, Finished

_CONTEXTS_KEPT = 65536
_SCALE_MEMORY = 0.98
_SCALE_RANGE = (0.5, 2.0)


class Turn(NamedTuple):
    """A long prompt that has arrived."""

    cuts: list[Cut]
    previous: Context | None  # the one that it extends
    agent: Agent | None
    scale: float = 1.0  # its likely size over the one that its client stated


SHORT = Turn([], None, None)


class Contexts:
    def __init__(self) -> None:
        self.returns = Returns()
        self.has_long_prompts = False  # until then, no cache need be followed
        self.token_scale = 1.0  # engines' counts over ours, which for text are estimates
        self.tiered_at = -math.inf  # when a prompt was last found on a slower tier
        self._by_cut = FIFOCache[int, Context](_CONTEXTS_KEPT)  # by a key near its end
        self._by_session = FIFOCache[str, Context](_CONTEXTS_KEPT)

    def arrived(
        self, rough: list[int], block_tokens: float, agent: Agent | None, now: float
    ) -> Turn:
        previous = None
        cuts = cuts_of(rough, block_tokens)
        self.has_long_prompts |= bool(cuts)
        for key, _ in reversed(cuts):
            if previous := self._by_cut.pop(key, None):
                previous.gap, previous.idle_since = now - previous.finished, now
                break
        if agent and (agent.starts_afresh or agent.is_last):
            finished = self._by_session.pop(agent.session, None)
            if finished and finished is not previous:
                finished.is_dead = True
        return Turn(cuts, previous, agent) if cuts else SHORT

    def started(self, turn: Turn, booked: Booked, occupancy: Occupancy, capacity: float) -> None:
        if turn.previous:
            turn.previous.is_dead = True  # what this prompt uses of it now counts as its own
        occupancy.start(turn.cuts, _rest(turn, booked), capacity / self.token_scale)

    def ended(self, turn: Turn, booked: Booked, occupancy: Occupancy, end: Finished) -> None:
        context, usage, agent = None, end.usage, turn.agent
        if turn.cuts and end.outcome == "ok" and not (agent and agent.is_last):
            context = Context(end.at, (booked.worker_id, booked.rank))
            self.returns.sample(context, turn.previous)
            # Not the last cut: a client may rewrite the end of its history.
            self._by_cut[turn.cuts[max(-2, -len(turn.cuts))][0]] = context
            if agent:
                self._by_session[agent.session] = context
            if usage and usage.prompt_tokens and not booked.guessed:
                ratio = usage.prompt_tokens / booked.prompt_tokens
                ratio = min(max(ratio, _SCALE_RANGE[0]), _SCALE_RANGE[1])
                self.token_scale += (1 - _SCALE_MEMORY) * (ratio - self.token_scale)
        output_tokens = (usage and usage.output_tokens) or 0
        occupancy.end(turn.cuts, _rest(turn, booked), output_tokens, context)

    def harm(
        self, turn: Turn, tokens: float, occupancy: Occupancy, capacity: float, now: float
    ) -> float:
        """The share of the room for `tokens` that would come from contexts about to return."""
        victims = occupancy.evicted_by(tokens, capacity / self.token_scale, turn.previous)
        lost = 0.0
        for context, share in victims.items():
            lost += share * self.returns.soon(context or Context(now), now)
        return lost / tokens


def _rest(turn: Turn, booked: Booked) -> float:
    if booked.guessed:
        return 0.0
    return max(0.0, booked.prompt_tokens - sum(map(itemgetter(1), turn.cuts)))
