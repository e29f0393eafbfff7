"""A request between its arrival at the selector and its answer."""

import math
from collections.abc import Hashable

from actors.selector.loads.table import TargetState
from actors.selector.pressure.contexts import SHORT
from messages.config import Config
from messages.fleet import Target
from messages.routing import Exclusion, HoldReason, Route

DEFAULT_CLASS = "default"
_STREAMED_CACHE_WAIT_SECS = 120.0
_CACHE_WAIT_SECS = 30.0  # nothing keeps an unstreamed request's connection alive


class Waiting:
    ruled_out: tuple[tuple[Target, ...], tuple[Exclusion, ...]] = ((), ())  # by its last refusal
    considered_at = look_at = -math.inf
    seen_changes = -1  # `Bookings.changes`, when it was last considered
    turn = SHORT
    held_for: HoldReason | None = None  # at present
    was_held = False  # for the caches' sake
    line: Hashable = None
    harm = 0.0  # the least that it would do, when last asked
    claim: tuple[TargetState, float] | None = (
        None  # where it last meant to go, and its prefill time there
    )

    def __init__(self, route: Route, now: float, config: Config) -> None:
        self.route = route
        self.arrived = self.asked_at = now  # `asked_at`: when its overlaps were last refreshed
        patience = route.request.max_wait_secs
        self.gives_up_at = math.inf if patience is None else now + patience
        self.deadline = min(now + config.queue_timeout_secs, self.gives_up_at)
        cache_wait = config.cache_wait_secs
        if cache_wait is None:
            cache_wait = _STREAMED_CACHE_WAIT_SECS if route.request.streamed else _CACHE_WAIT_SECS
        self.cache_deadline = now + cache_wait
        self.urgent = patience is not None and config.allow_priority_headers  # by its deadline
        self.unclassified = False  # the classifier failed on it
        self.work = 1  # uncached tokens on its best worker
        self.order: tuple[float, ...] = ()

    @property
    def counts_as_arrived(self) -> float:
        """Its arrival, less the seconds of waiting that its priority credits it with."""
        return self.arrived - max(self.route.request.priority_jump, 0.0)

    @property
    def class_name(self) -> str:
        return self.route.request.queue_class or DEFAULT_CLASS

    @property
    def lane(self) -> tuple[str, str]:
        return self.route.request.model, self.route.leg.role
