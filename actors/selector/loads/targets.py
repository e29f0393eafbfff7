"""What the selector knows of one target: its state, and the measures in its row of the table."""

import math
from itertools import count

import numpy as np

from actors.selector.loads.reference_time import ReferenceClock
from actors.selector.pressure.cache_model import CacheModel
from actors.selector.pressure.presumed_checkpoints import PresumedCheckpoints
from messages.fleet import Worker
from messages.load import Ended, Load, Prefill, RankLoad
from messages.routing import BookedWork

USABLE_KV = 0.95  # of a KV cache; running answers, and the next turns, grow into the rest

_next_column = count().__next__


class Col:  # not an enum, whose members are slow to look up
    WORKER_ID = _next_column()
    RANK = _next_column()
    BLOCK_SIZE = _next_column()
    TRUSTED = _next_column()
    ROUTED = _next_column()
    PREFILL_TOKENS = _next_column()
    CAPACITY = _next_column()
    LAST_CHOSEN = _next_column()
    SLOWNESS = _next_column()
    REQUESTS = _next_column()
    RUNNING = _next_column()  # their sequences
    ACTIVE_TOKENS = _next_column()
    WORK_BEHIND = _next_column()  # prefill work behind the one now running
    HEAD_DONE_AT = _next_column()  # when the one now running should end; NaN if there is none
    OWN_SLOWNESS = _next_column()
    EVIDENCE = _next_column()
    ANSWER_SLOWNESS = _next_column()  # slowness as whole answers show it
    ANSWER_EVIDENCE = _next_column()
    OWN_ATTENTION = _next_column()  # these five are as in `Speed`
    ATTENTION_EVIDENCE = _next_column()
    OWN_DECODING = _next_column()
    DECODING_EVIDENCE = _next_column()
    ATTENTION_SHARE = _next_column()
    TOKEN_COST = _next_column()  # its `CostShape`
    ATTENTION_COST = _next_column()
    DECODING_COST = _next_column()
    KV_USAGE = _next_column()  # the engine's report: NaN without one
    WAITING = _next_column()
    WAITING_TOKENS = _next_column()
    TOKENS_PER_SECOND = _next_column()
    SENT_REQUESTS = _next_column()  # since that report
    SENT_TOKENS = _next_column()


REPORTED = (Col.KV_USAGE, Col.WAITING, Col.WAITING_TOKENS, Col.TOKENS_PER_SECOND)
BLANK_ROW = np.zeros(_next_column())
BLANK_ROW[[*REPORTED, Col.HEAD_DONE_AT]] = math.nan
BLANK_ROW[[Col.OWN_SLOWNESS, Col.ANSWER_SLOWNESS, Col.SLOWNESS]] = 1.0
BLANK_ROW[[Col.OWN_ATTENTION, Col.OWN_DECODING]] = 1.0
BLANK_ROW[[Col.TOKEN_COST, Col.ATTENTION_COST, Col.DECODING_COST]] = 1.0


class TargetState:
    """One target's state, and its row in the table. A removed one has a spare row."""

    def __init__(self, worker: Worker, rank: int) -> None:
        self.worker = worker
        self.rank = rank
        self.row = -1
        self.load = Load(worker_id=worker.id)
        self.reference = ReferenceClock()
        self.cache = CacheModel()
        self.checkpoints = PresumedCheckpoints()  # used only for a hybrid model
        self.booked_at: dict[int, float] = {}  # by open attempt, oldest first
        self.unreported: list[Prefill] = []  # first tokens that its tracker has yet to hear of
        self.unreported_ends: list[Ended] = []  # and ends
        self.told_at = -math.inf  # when it last heard of an end
        self.unseen_until = -math.inf  # when the prefills that report no first token should end
        self.prefilling: dict[int, BookedWork] = {}  # oldest first
        self.work = 0.0
        self.streamed_work = 0.0
        self.served, self.served_work = 0, 0.0  # whole answers in all, and their prefills' work
        self.served_at = -math.inf  # its latest first token or whole answer
        self.served_up_to = -math.inf  # the latest booking that has had its first token

    @property
    def unavailable(self) -> str | None:
        if self.worker.draining:
            return "draining"
        if self.load.health != "ready":
            return self.load.health
        return "breaker_open" if self.load.breaker == "open" else None

    @property
    def usable(self) -> bool:
        """Also as a last resort: error responses alone never leave a request without a worker."""
        reason = self.unavailable
        return reason is None or (reason == "breaker_open" and self.load.responsive)

    @property
    def report(self) -> RankLoad | None:
        """Its engine's own, of this rank."""
        return next((each for each in self.load.report if each.rank == self.rank), None)

    @property
    def is_queueing(self) -> bool:
        """Its engine is at work, and says that other requests wait."""
        report = self.report
        return bool(report and report.running and report.waiting and not self.unavailable)

    def reports_idle(self, since: float) -> bool:
        report, at = self.report, self.load.reported_at
        return bool(report and at and at >= since and not (report.running or report.waiting))

    def waiting(self) -> int:
        """Requests that its engine has yet to start on. Not those that it has passed over."""
        in_line = sum(each.at >= self.served_up_to for each in self.prefilling.values()) - 1
        return max(in_line, report.waiting if (report := self.report) else 0)
