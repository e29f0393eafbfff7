"""How attempts have fared on each side of a model with `shares`, and on each worker."""

from typing import get_args

from msgspec import Struct, field

from messages.routing import Outcome

REST = "rest"  # the side of the workers that have none of the labels
MOST_WORKERS_TALLIED = 256
LATENCY_BOUNDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 1800)
# Those, and more between them, so that none is over 1.2 times the last.
_DECADE = (10, 12, 14, 16, 18, 21, 25, 30, 36, 42, 50, 60, 72, 85)
FINE_BOUNDS = tuple(
    bound for power in range(6) for n in _DECADE if (bound := n * 10**power / 1000) <= 1800
)
# A client that leaves sooner than this, without a first token, says nothing of when it would come.
LEAST_TELLING_WAIT_SECS = 1.0


class Latencies(Struct):
    counts: list[int] = field(default_factory=lambda: [0] * (len(FINE_BOUNDS) + 1))
    total_secs: float = 0.0


class Tally(Struct):
    attempts: dict[Outcome, int] = field(
        default_factory=lambda: dict.fromkeys(get_args(Outcome), 0)
    )
    first_token: Latencies = field(default_factory=Latencies)  # or the wait that ended without one
    duration: Latencies = field(default_factory=Latencies)  # of those that succeeded


class Side(Struct, frozen=True, kw_only=True):
    model: str
    name: str  # a label, or `REST`
    share: float
    available_workers: int
    tally: Tally
    unanswered_secs: list[float] = []  # how long its open streams have gone without a first token
