"""The Prometheus registry, and the instruments that the gateway updates as it works."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, islice
from typing import Any

from msgspec.structs import replace
from prometheus_client import CollectorRegistry, Counter, Gauge, Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from messages.processes import MetricFamily
from router.process.json_lines import JsonLines
from router.process.token_counts import TokenCounts

MAX_SERIES = 512  # in one family
_MAX_MODELS = 256
_REQUEST_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 1800)
_ROUTING_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 5)


def family(
    kind: str,
    name: str,
    meaning: str,
    values: float | Mapping[Any, float],
    *labels: str,
    most: int = MAX_SERIES,
) -> MetricFamily:
    """`values` is a number, or numbers by a label's value, or by a tuple of them."""
    made = MetricFamily(f"warmroute_{name}", meaning, kind, [])
    sample = made.name + ("_total" if kind == "counter" else "")
    series = values if isinstance(values, Mapping) else {(): values}
    for key, value in islice(series.items(), most):
        parts = key if isinstance(key, tuple) else (key,)
        made.samples.append((sample, dict(zip(labels, parts, strict=True)), float(value)))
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
            if name.endswith("_created"):  # a time
                known.setdefault(key, value)
            else:
                known[key] = known.get(key, 0) + value
    return [
        replace(each, samples=[(n, dict(labels), v) for (n, labels), v in sums[each.name].items()])
        for each in first.values()
    ]


class Timings:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(self._bounds, seconds)] += 1
        self.total += seconds

    def buckets(self) -> list[tuple[str, int]]:
        bounds = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        return list(zip(bounds, accumulate(self.counts), strict=True))

    def family(self, name: str, meaning: str) -> MetricFamily:
        """As a histogram without labels."""
        made = HistogramMetricFamily(f"warmroute_{name}", meaning, self.buckets(), self.total)
        return plain(made)


def plain(metric: Metric) -> MetricFamily:
    samples = [(sample.name, sample.labels, sample.value) for sample in metric.samples]
    return MetricFamily(metric.name, metric.documentation, metric.type, samples)


class _Histogram(Collector):
    """The library's own takes two locks for each value, and a request has four or five."""

    def __init__(
        self,
        name: str,
        meaning: str,
        labels: tuple[str, ...],
        buckets: tuple[float, ...],
        registry: CollectorRegistry,
    ) -> None:
        self._name, self._meaning, self._labels, self._bounds = name, meaning, labels, buckets
        self._children: dict[tuple[str, ...], Timings] = {}
        registry.register(self)

    def labels(self, *values: str) -> Timings:
        if values not in self._children:
            self._children[values] = Timings(self._bounds)
        return self._children[values]

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._meaning, labels=self._labels)
        for values, timings in list(self._children.items()):
            family.add_metric(values, timings.buckets(), timings.total)
        yield family


class Metrics(Collector):
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry(auto_describe=True)
        self._duration = _Histogram(
            "warmroute_request_duration_seconds",
            "From a request's head to the end of its response.",
            ("route", "model"),
            buckets=_REQUEST_BUCKETS,
            registry=registry,
        )
        self._first_token = _Histogram(
            "warmroute_time_to_first_token_seconds",
            "From a streamed request's head to its first generated chunk.",
            ("model",),
            buckets=_REQUEST_BUCKETS,
            registry=registry,
        )
        routing = _Histogram(
            "warmroute_routing_seconds",
            "Time to parse the body, to read the prompt, and to select a worker (queueing aside).",
            ("phase",),
            buckets=_ROUTING_BUCKETS,
            registry=registry,
        )
        self.parse_seconds = routing.labels("parse")
        self.prompt_seconds = routing.labels("prompt")
        self.select_seconds = routing.labels("select")
        self.retries = Counter(
            "warmroute_retries_total",
            "Further attempts, by what ended the one before: a status, connection or timeout.",
            ("reason",),
            registry=registry,
        )
        self.attempts_by_role = Counter(
            "warmroute_disaggregation_attempts_total",
            "Attempts on models whose workers have roles: pair, prefill_skipped, or a lone role.",
            ("way",),
            registry=registry,
        )
        self.transfer_hints = Counter(
            "warmroute_transfer_hints_total",
            "Attempts whose worker was told to copy a prefix from a peer.",
            registry=registry,
        )
        self.hinted_tokens = Counter(
            "warmroute_transfer_hint_tokens_total",
            "The tokens that they were told to copy.",
            registry=registry,
        )
        self.broken_responses = Counter(
            "warmroute_broken_responses_total",
            "Responses that failed after the client had their first byte.",
            ("reason",),
            registry=registry,
        )
        self.open_connections = Gauge(
            "warmroute_open_connections", "Client connections to the gateway.", registry=registry
        )
        self.held_bytes = Gauge(
            "warmroute_request_bytes_held",
            "Bytes of request bodies that count towards max_total_payload_size.",
            registry=registry,
        )
        self.tokens = TokenCounts()
        registry.register(self.tokens)
        self.access_log, self.recording = JsonLines("access log"), JsonLines("recording")
        self._models: set[str] = set()
        # Plain numbers, for what every request changes.
        self.released_bytes = 0
        self._requests: defaultdict[tuple[str, str, int], int] = defaultdict(int)
        registry.register(self)

    def collect(self) -> Iterator[CounterMetricFamily]:
        requests = CounterMetricFamily(
            "warmroute_requests_total",
            "Requests by the status sent; 499 if the client left before one.",
            labels=("route", "model", "status"),
        )
        for (route, model, status), count in list(self._requests.items()):
            requests.add_metric((route, model, str(status)), count)
        yield requests
        yield CounterMetricFamily(
            "warmroute_request_bytes_released_early_total",
            "Bytes of request bodies freed before their responses were relayed.",
            self.released_bytes,
        )

    def families(self) -> Iterator[MetricFamily]:
        return map(plain, self.registry.collect())

    def request_ended(self, route: str, model: str, status: int, seconds: float) -> None:
        model = self._model_label(model)
        self._requests[route, model, status] += 1
        self._duration.labels(route, model).observe(seconds)

    def first_token(self, model: str, seconds: float) -> None:
        self._first_token.labels(self._model_label(model)).observe(seconds)

    def _model_label(self, model: str) -> str:
        if len(self._models) < _MAX_MODELS:
            self._models.add(model)
        return model if model in self._models else "other"
