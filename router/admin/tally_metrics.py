"""The metrics that a setting turns on: by canary side, and by worker."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import TypeVar

from messages.fleet import Fleet
from messages.load import SelectorStatus, WorkerLoad
from messages.processes import MetricFamily
from messages.tallies import FINE_BOUNDS, LATENCY_BOUNDS, Side, Tally
from router.process.metrics import MAX_SERIES, Timings, family, histogram

Key = TypeVar("Key", bound=tuple[str, ...])  # the values of the labels

_WORKER_GAUGES: dict[str, tuple[str, Callable[[WorkerLoad], float]]] = {
    "worker_available": ("Whether it can take a request.", lambda each: each.available),
    "worker_in_flight_requests": ("Requests that run there.", lambda each: each.in_flight),
    "worker_active_tokens": ("Their tokens.", lambda each: each.active_tokens),
    "worker_backlog_seconds": ("The prefill that waits there.", lambda each: each.backlog_secs),
    "worker_slowness": ("Its learned prefill time.", lambda each: each.load.speed.slowness),
}


def side_families(sides: list[Side]) -> Iterator[MetricFamily]:
    by_side, labels = {(side.model, side.name): side for side in sides}, ("model", "side")
    shares = {key: side.share for key, side in by_side.items()}
    yield family("gauge", "side_share", "A side's share of conversations.", shares, *labels)
    up = {key: side.available_workers for key, side in by_side.items()}
    yield family("gauge", "side_workers_available", "A side's available workers.", up, *labels)
    yield from _tallied("side", {key: side.tally for key, side in by_side.items()}, labels)


def worker_families(status: SelectorStatus, fleet: Fleet) -> Iterator[MetricFamily]:
    known = status.tallies.keys() & status.workers.keys() & fleet.workers.keys()
    urls = {worker_id: fleet.workers[worker_id].url for worker_id in sorted(known)}
    for name, (meaning, read) in _WORKER_GAUGES.items():
        values = {url: read(status.workers[worker_id]) for worker_id, url in urls.items()}
        yield family("gauge", name, meaning, values, "worker")
    capacities = {url: fleet.workers[n].facts.kv_capacity_tokens for n, url in urls.items()}
    kept = {url: status.workers[n].kept_tokens for n, url in urls.items()}
    for name, meaning, sizes in (
        ("worker_kv_capacity_tokens", "The nominal size of a rank's KV cache.", capacities),
        ("worker_kept_tokens", "What a rank really keeps, over all its tiers.", kept),
    ):
        yield family("gauge", name, meaning, {u: n for u, n in sizes.items() if n}, "worker")
    left_out = {(): len(status.workers) - len(urls)} if status.tallies else {}
    yield family("gauge", "workers_without_metrics", "Workers beyond the bound.", left_out)
    tallies = {(url,): status.tallies[worker_id] for worker_id, url in urls.items()}
    yield from _tallied("worker", tallies, ("worker",))


def _tallied(
    prefix: str, tallies: Mapping[Key, Tally], labels: tuple[str, ...]
) -> Iterator[MetricFamily]:
    shown = list(islice(tallies.items(), MAX_SERIES))
    attempts = {(*key, end): n for key, tally in shown for end, n in tally.attempts.items()}
    name, meaning = f"{prefix}_attempts", "Attempts, by how they ended."
    yield family("counter", name, meaning, attempts, *labels, "outcome", most=None)
    # There may be many workers, so theirs are coarse.
    fine = FINE_BOUNDS if prefix == "side" else LATENCY_BOUNDS
    for name, field, bounds, meaning in (
        ("time_to_first_token", "first_token", fine, "A stream's wait for its first token."),
        ("duration", "duration", LATENCY_BOUNDS, "From booking to the end of a whole answer."),
    ):
        series = {key: Timings(bounds) for key, _ in shown}
        for key, tally in shown:
            series[key].add(getattr(tally, field))
        yield histogram(f"{prefix}_{name}_seconds", meaning, series, *labels)
