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
    queued_secs: float | None = None  # in the router; known in virtual time only
    agent: int = 0
    unfinished: bool = False  # the run ended first, so times not yet reached run to its end


Record = Callable[[Result], object]


class RunSummary(NamedTuple):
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
        return [*map(seconds, times), _share(hits), str(failed)]


HEADINGS = ("Mean TTFT", "p50 TTFT", "p99 TTFT", "Mean E2E", "p99 E2E", "Cache hits", "Failed")


def summarise(results: list[Result]) -> RunSummary:
    good = [result for result in results if result.error is None]
    shown = (r.first_token_secs for r in good if not np.isnan(r.first_token_secs))
    first = np.array([*shown] or [np.nan])
    total = np.array([result.total_secs for result in good] or [np.nan])
    counted = sum(result.prompt_tokens for result in good if result.cached_tokens is not None)
    return RunSummary(
        mean_ttft=float(first.mean()),
        median_ttft=float(np.median(first)),
        p99_ttft=float(np.percentile(first, 99)),
        mean_total=float(total.mean()),
        p99_total=float(np.percentile(total, 99)),
        cache_hits=sum(r.cached_tokens or 0 for r in good) / counted if counted else np.nan,
        failed=len(results) - len(good),
    )


class AgentSummary(NamedTuple):
    """Of the turns that ended after the warm-up. The longest times include unfinished turns."""

    turns_per_sec: float
    cache_hits: float
    mean_ttft: float
    median_ttft: float
    longest_ttft: float
    longest_wait: float  # in the router
    p5_turns: int  # finished by the agent at the 5th percentile
    still_waiting: int  # for a first token, when the run ended
    failed: int  # in the warm-up too

    def cells(self) -> list[str]:
        counts = map(str, self[6:])
        return [f"{self[0]:.2f}", _share(self.cache_hits), *map(seconds, self[2:6]), *counts]


AGENT_HEADINGS = (
    "Turns /s",
    "Cache hits",
    "Mean TTFT",
    "p50 TTFT",
    "Max TTFT",
    "Max wait",
    "p5 turns",
    "Left waiting",
    "Failed",
)
AGENT_LEGEND = (
    "Times are in seconds. Max wait is the longest that a turn spent in the router. One agent in "
    "twenty finished no more than p5 turns. Turns left waiting for a first token at the end count "
    "in both maxima."
)


def summarise_agents(
    results: list[Result], agents: int, counted: tuple[float, float]
) -> AgentSummary:
    start, end = counted
    late = [r for r in results if r.at + r.total_secs >= start]
    done = [r for r in late if not r.error and not r.unfinished]
    turns = np.bincount(np.array([r.agent for r in done], int), minlength=agents)
    usual = summarise(done)
    return AgentSummary(
        turns_per_sec=len(done) / (end - start),
        cache_hits=usual.cache_hits,
        mean_ttft=usual.mean_ttft,
        median_ttft=usual.median_ttft,
        longest_ttft=max((r.first_token_secs for r in late if not r.error), default=np.nan),
        longest_wait=max(
            (r.queued_secs for r in late if r.queued_secs is not None), default=np.nan
        ),
        p5_turns=int(np.percentile(turns, 5, method="lower")),
        still_waiting=sum(r.unfinished and r.first_token_secs == r.total_secs for r in late),
        failed=sum(r.error is not None for r in results),
    )


def seconds(secs: float) -> str:
    if secs == np.inf:
        return "never"
    return "-" if np.isnan(secs) else f"{secs:.{3 if secs < 1 else 2}f}"


def _share(share: float) -> str:
    return "-" if np.isnan(share) else f"{share:.1%}"


def failures(results: list[Result]) -> list[str]:
    """The commonest errors, each with its count."""
    errors = Counter(result.error for result in results if result.error)
    return [f"{times} failed: {error}" for error, times in errors.most_common(3)]
