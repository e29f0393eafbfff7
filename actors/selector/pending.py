"""A request between its arrival at the selector and its answer."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from actors.runtime.replies import answer
from actors.selector.columns import highest
from actors.selector.loads.targets import TargetState
from actors.selector.pressure.budget import LONGEST_WAIT_SECS
from actors.selector.pressure.long_prompts import LongPrompt
from messages.cluster import Waiter
from messages.config import Config
from messages.fleet import Target
from messages.routing import Exclusion, HoldReason, Queued, Route

DEFAULT_CLASS = "default"


class ColdQueueName(NamedTuple):
    model: str
    tenant: int
    positions: bytes  # of the candidates, as an array


class PendingRequest:
    ruled_out: tuple[tuple[Target, ...], tuple[Exclusion, ...]] = ((), ())  # by its last refusal
    considered_at = look_at = -math.inf
    seen_changes = -1  # `Bookings.changes`, when it was last considered
    long_prompt: LongPrompt | None = None
    held_for: HoldReason | None = None  # at present
    was_held = False  # for the caches' sake
    found_workers_full = False  # at any time
    _promised = -math.inf, False  # what its caller last heard: until when, and if it is a hold
    cold_queue: ColdQueueName | None = None  # which one, if it is held for the caches' sake
    cold_tokens = 0.0  # how much of it was new when last asked, if that made it cold
    cache_deadline = math.inf  # when a `cache_wait_secs` that is set has it sent regardless
    tenant = 0  # as in `BookedWork`
    is_forced = False
    harm = 0.0  # the least that it would do, when last asked
    awaits: Sequence[TargetState] = ()  # while they are full: the targets that would do for it
    # While it binds late: where it last meant to go, and its prefill time there.
    intended: tuple[TargetState, float] | None = None

    def __init__(self, route: Route, now: float, config: Config) -> None:
        self.route = route
        self.arrived = self.asked_at = now  # `asked_at`: when its overlaps were last refreshed
        self.waiting_since = now  # earlier, if its client sent the same prompt before
        self.last_chance_at = now + LONGEST_WAIT_SECS  # to go, if it is held without a set wait
        patience = route.request.max_wait_secs
        self.gives_up_at = math.inf if patience is None else now + patience
        self.deadline = min(now + config.queue_timeout_secs, self.gives_up_at)
        self.urgent = patience is not None and config.allow_priority_headers  # by its deadline
        self.unclassified = False  # the classifier failed on it
        self.work = 1  # uncached tokens on its best worker
        self.prefill_secs = 0.0  # of those, on the reference engine
        self.order: tuple[float, ...] = ()

    def wait_until(self, deadline: float, now: float) -> bool:
        """Set its deadline, and tell its caller if that is news. False if the caller has left."""
        self.deadline = min(deadline, self.gives_up_at)
        is_held, (promised, was_told) = self.was_held or self.found_workers_full, self._promised
        if self.deadline <= promised and is_held == was_told:
            return True
        if is_heard := answer(self.route.reply, Queued(self.deadline - now, is_held)):
            self._promised = self.deadline, is_held
        return is_heard

    @property
    def counts_as_arrived(self) -> float:
        """Its arrival, less the seconds of waiting that its priority credits it with."""
        return self.waiting_since - max(self.route.request.priority_jump, 0.0)

    @property
    def is_new(self) -> bool:
        """Else it is being moved, and goes before the new ones of its key and its priority."""
        return not self.route.request.moved

    @property
    def class_name(self) -> str:
        return self.route.request.queue_class or DEFAULT_CLASS

    @property
    def pool(self) -> tuple[str, str]:
        """The model and the role whose workers it waits for."""
        return self.route.request.model, self.route.leg.role

    @property
    def waiter(self) -> Waiter:
        return self.route.request.model, self.tenant

    @property
    def best_overlap(self) -> float:
        """The most of the prompt that the index found anywhere."""
        overlaps = self.route.overlaps
        columns = (overlaps.approximate, overlaps.device) if overlaps else ()
        best = max(
            (highest(each) for each in columns if each is not None and len(each)), default=0.0
        )
        return min(best, self.route.request.prompt.tokens)
