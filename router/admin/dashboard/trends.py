"""Turns running counts into the charts' points. No I/O."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping

from msgspec import Struct

from messages.processes import MetricFamily

SPAN_SECS = 300
_RATE_SECS = 10
_SHARE_SECS = 30
_NAMES_KEPT = 1024

_REQUESTS = "warmroute_requests_total"
_BROKEN = "warmroute_broken_responses_total"
_FIRST_TOKEN = "warmroute_time_to_first_token_seconds_bucket"

Counts = Mapping[str | float, float]  # by name; first tokens by their bucket's upper bound


class Point(Struct, frozen=True, kw_only=True):
    """None stands for "nothing to measure", and leaves a gap in the line."""

    at: float  # Unix time
    requests: float  # a second, like `errors`
    errors: float
    ttft_p50: float | None
    ttft_p90: float | None
    ttft_p99: float | None
    running: int | None
    queued: int | None
    held: int | None  # of `queued`
    best: float | None  # these three are shares of the same routed prompt tokens
    predicted: float | None
    reported: float | None
    agreement: float | None  # reported over predicted, in the replies that report


class Window:
    """How much some counts have grown lately."""

    def __init__(self) -> None:
        self._readings: deque[tuple[float, Counts]] = deque(maxlen=SPAN_SECS + 1)

    def add(self, now: float, counts: Counts) -> None:
        """A count that fell has started again from zero. One that is left out has not changed."""
        last = self._readings[-1][1] if self._readings else {}
        self._readings.append((now, {**last, **counts} if len(last) < _NAMES_KEPT else counts))

    def growth(self, seconds: float) -> tuple[dict[str | float, float], float]:
        """Over the shortest stretch that covers `seconds`; and that stretch's length."""
        grown: dict[str | float, float] = {}
        if not self._readings:
            return grown, 0.0
        now, later = self._readings[-1]
        then = now
        for then, earlier in reversed(self._readings):
            for name, count in later.items():
                before = earlier.get(name, 0)
                grown[name] = grown.get(name, 0) + (count - before if count >= before else count)
            later = earlier
            if now - then >= seconds:
                break
        return grown, now - then


def gateway_counts(families: Iterable[MetricFamily]) -> Counts:
    counts: dict[str | float, float] = defaultdict(float)
    for family in families:
        for name, labels, value in family.samples:
            if name == _FIRST_TOKEN:
                counts[float(labels["le"])] += value
            elif name == _BROKEN:
                counts["errors"] += value
            elif name == _REQUESTS:
                counts["requests"] += value
                status = int(labels["status"])
                counts["errors"] += value if status >= 500 or status == 429 else 0
                counts["throttled"] += value if status == 429 else 0
    return counts


def percentile(counts: Counts, share: float) -> float | None:
    """The middle of its bucket, which is at most a tenth off."""
    buckets = sorted((bound, n) for bound, n in counts.items() if not isinstance(bound, str))
    if not buckets or not buckets[-1][1]:
        return None
    low = 0.0
    for high, count in buckets[:-1]:
        if count >= share * buckets[-1][1]:
            return round(math.sqrt(low * high) or high / 2, 4)
        low = high
    return low


class Trends:
    def __init__(self) -> None:
        self.points: deque[Point] = deque(maxlen=SPAN_SECS)
        self.gateway = Window()
        self.routing = Window()  # read less often in a large fleet

    def plot(
        self, at: float, running: int | None, queued: int | None, held: int | None = None
    ) -> None:
        traffic, seconds = self.gateway.growth(_RATE_SECS)
        latency, _ = self.gateway.growth(_SHARE_SECS)
        routing, _ = self.routing.growth(_SHARE_SECS)

        def share(part: str, whole: str = "prompt_tokens", most: float = 1.0) -> float | None:
            # Engines report after the routing, so a burst's end could otherwise pass 100%.
            total = routing.get(whole)
            return round(min(routing.get(part, 0) / total, most), 3) if total else None

        reporting = routing.get("reported_cached_tokens") or routing.get("predicted_cached_tokens")
        point = Point(
            at=round(at, 1),
            requests=round(traffic.get("requests", 0) / (seconds or 1), 2),
            errors=round(traffic.get("errors", 0) / (seconds or 1), 2),
            ttft_p50=percentile(latency, 0.5),
            ttft_p90=percentile(latency, 0.9),
            ttft_p99=percentile(latency, 0.99),
            running=running,
            queued=queued,
            held=held,
            best=share("best_cached_tokens"),
            predicted=share("chosen_cached_tokens"),
            reported=share("reported_cached_tokens") if reporting else None,
            agreement=share("reported_cached_tokens", "predicted_cached_tokens", math.inf),
        )
        self.points.append(point)
