"""The Prometheus registry, and the instruments that the gateway updates as it works."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_MAX_MODELS = 256
_REQUEST_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 1800)
_ROUTING_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 5)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self._requests = Counter(
            "warmroute_requests_total",
            "Requests by the status sent; 499 if the client left before one.",
            ("route", "model", "status"),
            registry=registry,
        )
        self._duration = Histogram(
            "warmroute_request_duration_seconds",
            "From a request's head to the end of its response.",
            ("route", "model"),
            buckets=_REQUEST_BUCKETS,
            registry=registry,
        )
        self._first_token = Histogram(
            "warmroute_time_to_first_token_seconds",
            "From a streamed request's head to its first generated chunk.",
            ("model",),
            buckets=_REQUEST_BUCKETS,
            registry=registry,
        )
        routing = Histogram(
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
        self.staged_attempts = Counter(
            "warmroute_disaggregation_attempts_total",
            "Attempts on models whose workers have roles: pair, prefill_skipped, or a lone role.",
            ("way",),
            registry=registry,
        )
        self.broken_responses = Counter(
            "warmroute_broken_responses_total",
            "Responses that failed after the client had their first byte.",
            ("reason",),
            registry=registry,
        )
        self.released_bytes = Counter(
            "warmroute_request_bytes_released_early_total",
            "Bytes of request bodies freed before their responses were relayed.",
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
        self._models: set[str] = set()
        # Finding a labelled child costs more than updating it.
        self._children: dict[tuple[str, str, int], tuple[Counter, Histogram]] = {}

    def request_ended(self, route: str, model: str, status: int, seconds: float) -> None:
        key = route, self._model_label(model), status
        if (children := self._children.get(key)) is None:
            children = self._requests.labels(*key), self._duration.labels(*key[:2])
            self._children[key] = children
        children[0].inc()
        children[1].observe(seconds)

    def first_token(self, model: str, seconds: float) -> None:
        self._first_token.labels(self._model_label(model)).observe(seconds)

    def _model_label(self, model: str) -> str:
        if len(self._models) < _MAX_MODELS:
            self._models.add(model)
        return model if model in self._models else "other"
