"""What each replayed request saw, and the figures that sum up a run."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec import Struct


class Result(Struct, frozen=True):
    """Times run from when the request was due, so a late sender hides nothing."""

    at: float
    prompt_tokens: int
    first_token_secs: float = 0.0  # an answer that is not streamed comes all at once
    total_secs: float = 0.0
    cached_tokens: int | None = None
    worker: str = ""
    error: str | None = None


Record = Callable[[Result], object]


class Summary(NamedTuple):
    """Of the requests that succeeded; NaN where there is nothing to measure."""

    mean_ttft: float
    median_ttft: float
    p99_ttft: float
    mean_total: float
    p99_total: float
    cache_hits: float
    failed: int

    def cells(self) -> list[str]:
        *times, hits, failed = self
        shown = ["-" if np.isnan(secs) else f"{secs:.{3 if secs < 1 else 2}f}" for secs in times]
        return [*shown, "-" if np.isnan(hits) else f"{hits:.1%}", str(failed)]


HEADINGS = ("Mean TTFT", "p50 TTFT", "p99 TTFT", "Mean E2E", "p99 E2E", "Cache hits", "Failed")


def summarise(results: list[Result]) -> Summary:
    good = [result for result in results if result.error is None]
    first = np.array([result.first_token_secs for result in good] or [np.nan])
    total = np.array([result.total_secs for result in good] or [np.nan])
    counted = sum(result.prompt_tokens for result in good if result.cached_tokens is not None)
    return Summary(
        mean_ttft=float(first.mean()),
        median_ttft=float(np.median(first)),
        p99_ttft=float(np.percentile(first, 99)),
        mean_total=float(total.mean()),
        p99_total=float(np.percentile(total, 99)),
        cache_hits=sum(r.cached_tokens or 0 for r in good) / counted if counted else np.nan,
        failed=len(results) - len(good),
    )


def failures(results: list[Result]) -> list[str]:
    """The commonest errors, each with its count."""
    errors = Counter(result.error for result in results if result.error)
    return [f"{times} failed: {error}" for error, times in errors.most_common(3)]
