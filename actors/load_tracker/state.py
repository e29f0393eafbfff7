"""All that is known of one worker's condition. No I/O."""

import math

from actors.load_tracker.breaker import Breaker
from actors.load_tracker.feed_checks import FeedChecks
from actors.load_tracker.health import Probes
from actors.load_tracker.progress import EngineProgress
from actors.load_tracker.rejections import Rejections
from actors.load_tracker.speed import AnswerSpeed, PrefillSpeed
from actors.probe import NotAsked, ProbeFailed
from messages.config import Config
from messages.fleet import Worker
from messages.load import Activity, Ended, Load, RankLoad, Speed
from messages.routing import Blamed, Usage

_NO_USAGE = Usage()
_USUAL_BLOCK_SIZE = 64
_NOTABLE_SPEED, _NOTABLE_SHAPE, _NOTABLE_EVIDENCE = 0.05, 0.25, 0.25  # relative changes


class WorkerState:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.probes = Probes()
        self.breaker = Breaker()
        self.progress = EngineProgress()
        self.feed_checks = FeedChecks()
        self.report: tuple[RankLoad, ...] = ()
        self.reported_at: float | None = None
        self.last_error: str | None = None
        self.suspect = False  # a request failed since the last probe
        self.answered_at = -math.inf
        self._keeps_failing = False
        self._rejections = Rejections()
        self._prefills = PrefillSpeed()
        self._answers = AnswerSpeed()

    def resume(self, last: Load, config: Config, now: float) -> None:
        """Carry on from what was published before a crash."""
        self.probes.health, self.last_error = last.health, last.last_error
        if last.breaker == "open":
            self.breaker.open(config, now, last.responsive)
        if last.feed:
            self.feed_checks.feed_reported(last.feed)
        self.resume_speed(last.speed)

    def resume_speed(self, speed: Speed) -> None:
        self._prefills.resume(speed)
        self._answers.resume(speed)

    def observed(self, activity: Activity, config: Config) -> None:
        self.progress.observed(activity)
        for prefill in activity.prefills:
            self._prefills.learn(prefill)
            if not prefill.booked.remote:  # another replica may reach a worker that this cannot
                self.answered_at, self._keeps_failing = max(self.answered_at, prefill.at), False
                if self.breaker.state == "half_open":  # a trial may stream for minutes
                    self.breaker.succeeded(config, prefill.booked.attempt)
        for ended in activity.ended:
            self._answers.learn(ended.at - ended.booked.at, ended.reference_secs)
            if not ended.booked.remote:
                self._judge(ended, config)

    def blamed(self, blame: Blamed, config: Config) -> None:
        self._request_failed(config, blame.at, True, 1.0 if blame.proven else 0.5)

    def probe_passed(self, config: Config) -> None:
        was, self.suspect = self.probes.health, False
        self.probes.succeeded(config)
        if was != self.probes.health:
            self.breaker.let_through()
        if self.probes.health == "ready" and self.breaker.state == "closed":
            self.last_error = None

    def probe_failed(self, failure: ProbeFailed, config: Config, silent_secs: float) -> None:
        """A worker that has sent anything lately is only busy."""
        self.suspect = False
        if not isinstance(failure, NotAsked):
            busy = silent_secs < 2 * config.health_check_timeout_secs
            self.probes.failed(failure, config, excused=busy)
            if not busy:
                self._keeps_failing = False  # its engine may be restarting
                self.last_error = str(failure)[:300]

    def load(self, now: float) -> Load:
        feed_checks = self.feed_checks
        feed = feed_checks.feed if self.worker.subscriber else None
        degraded = feed_checks.finding(self.worker, now)
        # Passed over like a worker whose breaker errors have opened: it is still a last resort.
        frozen = self.progress.finding() if self.probes.health == "ready" else None
        computes_prompts = self.worker.role in ("regular", "prefill")
        return Load(
            worker_id=self.worker.id,
            health=self.probes.health,
            breaker="open" if frozen else self.breaker.state,
            responsive=self.breaker.responsive or self.breaker.state != "open",
            last_error=frozen.detail if frozen else self.last_error,
            speed=self._prefills.speed(self._answers),
            report=self.report,
            reported_at=self.reported_at,
            feed=feed,
            feed_trusted=feed is not None and feed.state == "live" and degraded is None,
            doubted_feature_sets=feed_checks.doubted_feature_sets,
            transfers_fail=feed_checks.transfers.raised and bool(self.worker.spec.kv_p2p),
            rejects_with=self._rejections.status(self.worker.spec, now),
            hits=feed_checks.hits if computes_prompts else None,
            hits_short=feed_checks.shortfall.share if computes_prompts else None,
            keeps_failing=self._keeps_failing,
            degraded=frozen or degraded,
            predicted_cached_tokens=feed_checks.predicted_tokens,
            reported_cached_tokens=feed_checks.reported_tokens,
            prediction_accuracy=feed_checks.predictions.pass_rate,
        )

    def _judge(self, ended: Ended, config: Config) -> None:
        self._rejections.ended(ended, self.worker.spec)
        if ended.outcome == "ok":
            self.answered_at, self._keeps_failing = max(self.answered_at, ended.at), False
            self.breaker.succeeded(config, ended.booked.attempt)
            block_size = self.worker.facts.block_size or _USUAL_BLOCK_SIZE
            self.feed_checks.gives_only_limit = self.worker.facts.checkpoints == "presumed"
            usage, ahead = ended.usage or _NO_USAGE, ended.tokens_ahead
            self.feed_checks.replied(ended.booked, usage, block_size, ended.at, ahead)
        elif ended.outcome == "failed":
            self._request_failed(config, ended.at, responsive=False)

    def _request_failed(
        self, config: Config, at: float, responsive: bool, weight: float = 1.0
    ) -> None:
        self.breaker.failed(config, at, responsive, weight)
        if self.breaker.state == "open":
            self.last_error = self.last_error or "Requests to it keep failing."
            self._keeps_failing = responsive
        self.suspect = True


def is_news(old: Load, new: Load) -> bool:
    """Whether the change bears on routing enough to tell the selector at once."""
    was, now = old.speed, new.speed
    return (
        (old.health, old.breaker, old.responsive) != (new.health, new.breaker, new.responsive)
        or (old.degraded, old.doubted_feature_sets) != (new.degraded, new.doubted_feature_sets)
        or old.transfers_fail != new.transfers_fail
        or (old.rejects_with, old.hits) != (new.rejects_with, new.hits)
        or (old.keeps_failing, old.hits_short) != (new.keeps_failing, new.hits_short)
        or old.feed is not new.feed
        or was.queues != now.queues
        or abs(now.slowness / was.slowness - 1) > _NOTABLE_SPEED
        or abs(now.answer_slowness / was.answer_slowness - 1) > _NOTABLE_SPEED
        or abs(now.attention / was.attention - 1) > _NOTABLE_SHAPE
        or now.evidence > (1 + _NOTABLE_EVIDENCE) * was.evidence + 0.1
        or now.answer_evidence > (1 + _NOTABLE_EVIDENCE) * was.answer_evidence + 0.1
    )
