"""Families of metrics as plain data, and the instruments that the gateway updates as it works."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import accumulate, islice
from typing import Any, get_args

from msgspec.structs import replace

from messages.processes import MetricFamily
from messages.requests import Move, MoveCause
from messages.tallies import FINE_BOUNDS, LATENCY_BOUNDS, Latencies
from router.process.json_lines import JsonLines
from router.process.token_counts import TokenCounts

MAX_SERIES = 512  # in one family
_MAX_MODELS = 256
_MAX_KEYED = 64  # pairs of a model and a key, each with about a hundred series
_ROUTING_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 5)


def family(
    kind: str,
    name: str,
    meaning: str,
    values: float | Mapping[Any, float],
    *labels: str,
    most: int | None = MAX_SERIES,
) -> MetricFamily:
    """`values` is a number, or numbers by a label's value, or by a tuple of them."""
    made = MetricFamily(f"warmroute_{name}", meaning, kind, [])
    sample = made.name + ("_total" if kind == "counter" else "")
    series = values if isinstance(values, Mapping) else {(): values}
    for key, value in islice(series.items(), most):
        parts = key if isinstance(key, tuple) else (key,)
        made.samples.append((sample, dict(zip(labels, map(str, parts), strict=True)), float(value)))
    return made


def summed(families: Iterable[MetricFamily]) -> list[MetricFamily]:
    """One family for each name, in which samples with the same labels are added up."""
    first: dict[str, MetricFamily] = {}
    sums = defaultdict[str, dict[tuple[str, tuple[tuple[str, str], ...]], float]](dict)
    for each in families:
        first.setdefault(each.name, each)
        known = sums[each.name]
        for name, labels, value in each.samples:
            key = name, tuple(labels.items())
            known[key] = known.get(key, 0) + value
    return [
        replace(each, samples=[(n, dict(labels), v) for (n, labels), v in sums[each.name].items()])
        for each in first.values()
    ]


class Timings:
    """A histogram's counts. prometheus-client's takes two locks for each value."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(self._bounds, seconds)] += 1
        self.total += seconds

    def add(self, latencies: Latencies) -> None:
        for bound, count in zip((*FINE_BOUNDS, math.inf), latencies.counts, strict=True):
            if count:
                self.counts[bisect_left(self._bounds, bound)] += count
        self.total += latencies.total_secs

    def buckets(self) -> list[tuple[str, int]]:
        bounds = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        return list(zip(bounds, accumulate(self.counts), strict=True))

    def family(self, name: str, meaning: str) -> MetricFamily:
        """As a histogram without labels."""
        return histogram(name, meaning, {(): self})


def histogram(name: str, meaning: str, series: Mapping[Any, Timings], *labels: str) -> MetricFamily:
    """`series` is by a tuple of the labels' values."""
    made = MetricFamily(full := f"warmroute_{name}", meaning, "histogram", [])
    for values, timings in series.items():
        named = dict(zip(labels, values, strict=True))
        made.samples.extend(
            (f"{full}_bucket", named | {"le": le}, n) for le, n in timings.buckets()
        )
        made.samples.append((f"{full}_count", named, sum(timings.counts)))
        made.samples.append((f"{full}_sum", named, timings.total))
    return made


class Metrics:
    def __init__(self) -> None:
        self.retries = Counter[str]()
        self.attempts_by_role = Counter[str]()
        self.broken_responses = Counter[str]()
        self.transfer_hints = self.hinted_tokens = self.released_bytes = 0
        self.open_connections: Callable[[], int] = lambda: 0  # until a server is there to ask
        self.held_bytes: Callable[[], int] = lambda: 0
        self.kept_bytes: Callable[[], int] = lambda: 0
        self._moves = Counter[str](dict.fromkeys(get_args(MoveCause), 0))
        self._declined_moves = Counter[tuple[str, str]]()
        self._move_gaps = defaultdict[tuple[str], Timings](partial(Timings, LATENCY_BOUNDS))
        self.access_log, self.recording = JsonLines("access log"), JsonLines("recording")
        self.tokens = TokenCounts()
        self._routing = {
            (each,): Timings(_ROUTING_BUCKETS) for each in ("parse", "prompt", "select")
        }
        self.parse_seconds, self.prompt_seconds, self.select_seconds = self._routing.values()
        self._requests = defaultdict[tuple[str, str, int, str], int](int)
        self._duration = defaultdict[tuple[str, ...], Timings](partial(Timings, LATENCY_BOUNDS))
        self._first_token = defaultdict[tuple[str, str], Timings](partial(Timings, FINE_BOUNDS))
        self._models: set[str] = set()
        self._keyed: set[tuple[str, str]] = set()

    def families(self) -> Iterator[MetricFamily]:
        meaning = "Further attempts, by what ended the one before: a status, connection or timeout."
        yield family("counter", "retries", meaning, self.retries, "reason")
        meaning = "Attempts on workers with roles: pair, prefill_skipped, or a lone role."
        yield family("counter", "disaggregation_attempts", meaning, self.attempts_by_role, "way")
        meaning = "Attempts whose worker was told to copy a prefix from a peer."
        yield family("counter", "transfer_hints", meaning, self.transfer_hints)
        meaning = "The tokens that they were told to copy."
        yield family("counter", "transfer_hint_tokens", meaning, self.hinted_tokens)
        meaning = "Responses that failed after the client had their first byte."
        yield family("counter", "broken_responses", meaning, self.broken_responses, "reason")
        yield from self._move_families()
        meaning = "Client connections to the gateway."
        yield family("gauge", "open_connections", meaning, self.open_connections())
        meaning = "Bytes of request bodies that count towards max_total_payload_size."
        yield family("gauge", "request_bytes_held", meaning, self.held_bytes())
        meaning = "Requests by the status sent; 499 if the client left before one."
        requests, labels = self._requests, ("route", "model", "status", "key")
        yield family("counter", "requests", meaning, requests, *labels, most=None)
        meaning = "Bytes of request bodies freed before their responses were relayed."
        yield family("counter", "request_bytes_released_early", meaning, self.released_bytes)
        meaning = "From a request's head to the end of its response."
        yield histogram(
            "request_duration_seconds", meaning, self._duration, "route", "model", "key"
        )
        meaning = "From a stream's head to its first generated chunk, or until its client gave up."
        yield histogram("time_to_first_token_seconds", meaning, self._first_token, "model", "key")
        meaning = "Time to parse the body, read the prompt and select a worker, queueing aside."
        yield histogram("routing_seconds", meaning, self._routing, "phase")
        for name, meaning, counts in self.tokens.series():
            yield family("counter", name, meaning, counts, "key", "model", "kind", most=None)

    def _move_families(self) -> Iterator[MetricFamily]:
        meaning = "Streams that went on on another worker, counted when they end."
        yield family("counter", "moves", meaning, self._moves, "cause")
        meaning = "Moves that were not made, by what stood in the way."
        yield family(
            "counter", "moves_declined", meaning, self._declined_moves, "cause", "obstacle"
        )
        meaning = "For how long a move left the client without output."
        yield histogram("move_gap_seconds", meaning, self._move_gaps, "cause")
        meaning = "Bytes that streams keep so that they can move; move_memory_mb limits them."
        yield family("gauge", "move_bytes_kept", meaning, self.kept_bytes())

    def count_moves(self, moves: Iterable[Move]) -> None:
        for move in moves:
            if move.obstacle:
                self._declined_moves[move.cause, move.obstacle] += 1
            else:
                self._moves[move.cause] += 1
                self._move_gaps[(move.cause,)].observe(move.gap_secs or 0.0)

    def request_ended(
        self, route: str, model: str, key: str | None, status: int, seconds: float
    ) -> None:
        model, key = self._labels(model, key or "")
        self._requests[route, model, status, key] += 1
        self._duration[route, model, key].observe(seconds)

    def first_token(self, model: str, key: str | None, seconds: float) -> None:
        self._first_token[self._labels(model, key or "")].observe(seconds)

    def _labels(self, model: str, key: str) -> tuple[str, str]:
        if (labels := (model, key)) in self._keyed:
            return labels
        if len(self._models) < _MAX_MODELS:
            self._models.add(model)
        if model not in self._models:
            return "other", key and "other"
        if len(self._keyed) < _MAX_KEYED:
            self._keyed.add(labels)
            return labels
        return model, key and "other"
