"""Checks a worker's feed against what the worker does, and names what is wrong with it."""

import math
from collections import Counter, deque
from typing import Literal

from cachetools import FIFOCache

from actors.findings import Cause, block_size_mismatch, bridge_silent, missed_events
from actors.load_tracker.shortfall import Shortfall
from messages.findings import Finding
from messages.fleet import Worker
from messages.load import FeedStatus
from messages.routing import BookedWork, Usage

_SILENT_REQUESTS = 3
_SILENT_SECS = 3.0
_LATE_TOKENS = 256
_FEATURE_SETS_KEPT = 64
_HITLESS_REPLIES = 8  # in a row


class Doubt:
    """Raised when most recent checks fail, and dropped once most pass."""

    def __init__(self) -> None:
        self.raised = False
        self._failed: deque[bool] = deque(maxlen=8)

    def check(self, failed: bool) -> None:
        self._failed.append(failed)
        self.raised = sum(self._failed) >= (3 if self.raised else 6)

    @property
    def pass_rate(self) -> float | None:
        return 1 - sum(self._failed) / len(self._failed) if self._failed else None

    @property
    def dispelled(self) -> bool:
        return len(self._failed) == self._failed.maxlen and not any(self._failed)


class FeedChecks:
    def __init__(self) -> None:
        self.feed: FeedStatus | None = None
        self.predictions = Doubt()
        self.transfers = Doubt()
        # The first hint from one rank to another only introduces them, so its loss is no fault.
        self.introductions = self.lost_hints = 0
        self.gives_only_limit = False  # as a hybrid model's feed without its checkpoints
        self.hits: Literal["missing", "unreported"] | None = None
        self._hitless = 0
        self.shortfall = Shortfall()
        self.predicted_tokens = 0
        self.reported_tokens = 0
        self.silent_from: float | None = None  # when the feed's silence stops being lag
        self.pinged_at = -math.inf  # when its bridge was asked whether it has stalled
        self.doubted_feature_sets = frozenset[int]()
        self._doubts = FIFOCache[int, Doubt](_FEATURE_SETS_KEPT)  # each use puts it last again
        self._template = Doubt()
        # Ours and theirs, when they last differed.
        self._token_counts = self._cached_counts = (0, 0)
        self._outage: FeedStatus | None = None
        self._unannounced = 0  # requests that stored blocks since the last event
        self._served: Counter[int] = Counter()  # such requests, on ranks not heard from
        self._heard_by: float | None = -math.inf  # the first reply since the last event
        self._was_silent = False  # which explains the predictions that failed meanwhile

    def feed_reported(self, status: FeedStatus) -> None:
        if self.feed and status.stored_blocks != self.feed.stored_blocks:
            if self._was_silent:
                self.predictions = Doubt()
            self._unannounced, self.silent_from = 0, None
            self._heard_by, self._was_silent = None, False
        for rank in list(self._served):
            if rank in status.heard_ranks or status.state != "live":
                del self._served[rank]
        if status.state in ("down", "live"):
            self._outage = status if status.state == "down" else None
        self.feed = status

    def replied(
        self, booking: BookedWork, usage: Usage, block_size: int, now: float, tokens_ahead: int = 0
    ) -> None:
        """The prefills ahead of it may have evicted `tokens_ahead`, which no feed could foresee."""
        # Only a batch's first prompt is predicted, and engines differ in how they count copies.
        if booking.guessed or booking.sequences > 1:
            return
        if booking.hinted_tokens:  # the reply then tells of the copy, and not of the feed
            if usage.cached_tokens is not None:
                held = max(booking.feed_cached_tokens or 0, booking.in_flight_tokens)
                lost = usage.cached_tokens < held + booking.hinted_tokens / 2
                self.lost_hints += lost
                self.transfers.check(lost and self.lost_hints > self.introductions)
            return
        expected = booking.prompt_tokens - booking.uncached_tokens
        self._count_hits(booking, usage, expected, block_size, tokens_ahead)
        if (feed := self.feed) is None or feed.state != "live":
            return
        cached = expected if usage.cached_tokens is None else usage.cached_tokens
        if self._heard_by is None:
            self._heard_by = now
        if (usage.prompt_tokens or booking.prompt_tokens) - cached >= 2 * block_size:
            self._expect_events(booking, feed, now)
        self._was_silent |= self.silent_from is not None and now >= self.silent_from
        if (predicted := booking.feed_cached_tokens) is None:
            return
        may_be_evicted = 0 < predicted - cached <= tokens_ahead
        if feed.block_size in (None, block_size) and not may_be_evicted:
            self._check_prediction(booking, usage, predicted, block_size)

    def _count_hits(
        self, booking: BookedWork, usage: Usage, expected: int, block_size: int, tokens_ahead: int
    ) -> None:
        if usage.cached_tokens:
            self._hitless, self.hits = 0, None
        elif usage.prompt_tokens and expected >= max(_LATE_TOKENS, 2 * block_size):
            self._hitless += 1
            if self._hitless >= _HITLESS_REPLIES:
                self.hits = "unreported" if usage.cached_tokens is None else "missing"
        if usage.cached_tokens is not None:
            predicted = booking.feed_cached_tokens
            by_feed = not (
                self.gives_only_limit or booking.feature_set in self.doubted_feature_sets
            )
            promised = predicted if by_feed and predicted is not None else expected
            self.predicted_tokens += promised
            self.reported_tokens += usage.cached_tokens
            if usage.prompt_tokens and promised >= max(_LATE_TOKENS, 2 * block_size):
                promised = promised * usage.prompt_tokens // booking.prompt_tokens  # as it counts
                self.shortfall.note(promised, usage.cached_tokens, 2 * block_size + tokens_ahead)

    def _expect_events(self, booking: BookedWork, feed: FeedStatus, now: float) -> None:
        """The request has stored new blocks."""
        if booking.rank not in feed.heard_ranks:
            self._served[booking.rank] += 1
        # An earlier request's blocks were announced at its prefill, long before its reply.
        if self._heard_by is not None and booking.at >= self._heard_by:
            self._unannounced += 1
            if self._unannounced == _SILENT_REQUESTS:
                self.silent_from = now + _SILENT_SECS

    def _check_prediction(
        self, booking: BookedWork, usage: Usage, predicted: int, block_size: int
    ) -> None:
        miscounted = None
        if booking.counted and usage.prompt_tokens:
            miscounted = usage.prompt_tokens != booking.prompt_tokens
        if self.gives_only_limit:
            predicted = min(predicted, usage.cached_tokens or 0)
        mispredicted = _mispredicted(booking, predicted, usage.cached_tokens, block_size)
        if booking.feature_set:
            if miscounted or mispredicted is not None:
                self._check_feature_set(booking.feature_set, bool(miscounted or mispredicted))
            if miscounted or mispredicted:  # we may restate it wrongly, which is no worker's fault
                return
        if miscounted is not None:
            if miscounted:
                self._token_counts = (booking.prompt_tokens, usage.prompt_tokens or 0)
            self._template.check(miscounted)
            if self._template.raised:  # which explains the predictions that failed
                self.predictions = Doubt()
        if mispredicted is not None:
            if mispredicted:
                self._cached_counts = (predicted, usage.cached_tokens or 0)
            self.predictions.check(mispredicted)

    def needs_ping(self, worker: Worker) -> bool:
        """Once for each silence, which may be the bridge's and not the engine's."""
        if self.silent_from is None or self.pinged_at >= self.silent_from - _SILENT_SECS:
            return False
        return (worker.spec.kv_events or "").startswith("ws") and not worker.remote_feed

    def _check_feature_set(self, feature_set: int, failed: bool) -> None:
        doubt = self._doubts[feature_set] = self._doubts.pop(feature_set, Doubt())
        doubt.check(failed)
        if doubt.raised or self.doubted_feature_sets:
            self.doubted_feature_sets = frozenset(s for s, d in self._doubts.items() if d.raised)

    def finding(self, worker: Worker, now: float) -> Finding | None:
        feed = self.feed
        if feed is None or worker.subscriber is None:
            return None
        if self._outage:
            return Cause.feed_down(f"The KV-event feed is down: {self._outage.detail}")
        if mismatch := block_size_mismatch(worker.spec.block_size, feed.block_size):
            return mismatch
        if kind := feed.unusable_cache:
            detail = f"The engine announces only {kind} blocks, which do not show whole prefixes."
            return Cause.cache_not_indexable(detail)
        if silence := self._silence(feed, now):
            return bridge_silent() if feed.pinging else Cause.feed_silent(silence)
        if self._template.raised:
            detail = "A prompt of {} tokens here had {} in the engine, and most differ."
            is_http = worker.transport == "http"
            cause = Cause.template_mismatch if is_http else Cause.uncommon_tokenizer
            return cause(detail.format(*self._token_counts))
        if self.predictions.raised:
            detail = (
                "The feed predicted {} cached_tokens where the engine reported {}, and most differ."
            )
            return Cause.predictions_contradicted(detail.format(*self._cached_counts))
        if feed.incomplete_ranks and not self.predictions.dispelled:
            return missed_events(feed.incomplete_ranks[0], worker.spec)
        return None

    def _silence(self, feed: FeedStatus, now: float) -> str | None:
        if feed.state == "connecting":  # as while a remote index is away
            return None
        if self.silent_from is not None and now >= self.silent_from:
            return "The engine serves new prompts but publishes no KV events."
        if feed.state == "live" and feed.heard_ranks:
            for rank, served in self._served.items():
                if served > 2 * _SILENT_REQUESTS and rank not in feed.heard_ranks:
                    return f"Rank {rank} serves new prompts but publishes no KV events."
        return None


def _mispredicted(
    booking: BookedWork, predicted: int, cached: int | None, block_size: int
) -> bool | None:
    """None if the reply proves nothing either way."""
    if cached is None or not (predicted or cached):
        return None
    slack = max(block_size, booking.prompt_tokens // 10)
    most = max(predicted, booking.in_flight_tokens)
    if most + slack < cached <= 2 * most + slack + _LATE_TOKENS:
        return None  # the last turn's events may have been late
    return not predicted - slack <= cached <= most + slack
