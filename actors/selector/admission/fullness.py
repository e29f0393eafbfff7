"""Whether a further request would have to queue inside an engine, where no key has a turn."""

import math
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from actors.selector.admission.late_binding import busy_secs
from actors.selector.loads.table import Table
from actors.selector.loads.targets import USABLE_KV, Col, TargetState
from actors.selector.pending import PendingRequest
from actors.selector.placement.choice import Proposal
from actors.selector.pressure.long_prompts import size_scale
from messages.load import RankLoad
from messages.routing import Request

_MOST_AWAITED = 0.4  # of a device; to wait for more room than that would leave it idle
_YIELD_AGAIN_SECS = 2.0  # if that replica had no use for it
_YIELD_SECS = 0.1  # for another replica to hear of room, and take it
_BACKLOG_SECS = 0.05  # of prefill that keeps an engine busy until the next request is there
_MOST_STEP = 256
_RISE = 1.03  # of KV usage, between two reports, that growing answers may explain
_TOLERABLE_WAIT_SECS = 0.25  # inside an engine
_FRESH_SECS = 0.25  # a report that is older says little of the present bookings
_ANSWER_MEMORY = 0.9
_LIMITS_LAST_SECS = 60.0
_LONE_KEYS_BACKLOG_SECS = 2.0  # with nobody to make way for, a wrong guess must not cost it speed


class _Limits:
    """What one target may be given. The engine's reports of its own queue move these."""

    def __init__(self) -> None:
        self.sequences = math.inf
        self.backlog_secs = _BACKLOG_SECS
        self.answer_tokens = 0.0  # what a running sequence takes on the device, beyond its prompt
        self.held_back = 0.0  # the longest wait that they have caused since the last report
        self.room_since = -math.inf  # when room was last left to another replica
        self._reported_at = self._tight_at = -math.inf
        self._routed = 0.0  # by then
        self._last_queued: RankLoad | None = None  # the last report, if that showed a queue
        self._step = 1

    def follow(self, target: TargetState, routed: float, prompt_tokens: float, now: float) -> None:
        if now > self._tight_at + _LIMITS_LAST_SECS:
            self.sequences = math.inf
        at = target.load.reported_at
        if at is None or at <= self._reported_at:
            return
        rate = (routed - self._routed) / (at - self._reported_at)
        self._reported_at, self._routed = at, routed
        if report := next((each for each in target.load.report if each.rank == target.rank), None):
            self._adjust(report, 1 + rate * _TOLERABLE_WAIT_SECS, at)
            self.answer_tokens *= _ANSWER_MEMORY
            if report.running and now < at + _FRESH_SECS:
                used = report.kv_usage * (target.worker.facts.kv_capacity_tokens or 0)
                self.answer_tokens = max(
                    self.answer_tokens, (used - prompt_tokens) / report.running
                )
        self.held_back = 0.0

    def _adjust(self, report: RankLoad, tolerable: float, now: float) -> None:
        waiting, last = report.waiting, self._last_queued
        if waiting > tolerable:
            self.backlog_secs, self._step = max(_BACKLOG_SECS, self.backlog_secs / 4), 1
            # An engine that is only busy prefilling takes on more from one report to the next.
            if last and report.running <= last.running and report.kv_usage <= last.kv_usage * _RISE:
                self.sequences = report.running + math.floor(tolerable)
        elif waiting <= tolerable / 2 and self.held_back:
            if self.held_back == math.inf:
                self.sequences += self._step
            else:
                self.backlog_secs += self._step * _BACKLOG_SECS / 2
            self._step = min(2 * self._step, _MOST_STEP)
        self._last_queued = report if waiting > tolerable else None
        if waiting > tolerable / 2:
            self._tight_at = now


class Fullness:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._limits = WeakKeyDictionary[TargetState, _Limits]()
        # While the queue is looked through: whose next room is spoken for, and at what priority.
        self.claimed: dict[TargetState, int] = {}

    def lets_pass(self, entry: PendingRequest, proposal: Proposal, now: float) -> bool:
        """Whether it may go to that target however full it is."""
        table, target, request = self._table, proposal.target, entry.route.request
        if not table.shares.is_on:
            return now >= entry.cache_deadline
        if self.claimed.get(target, request.strict_priority) > request.strict_priority:
            return False
        prefill_secs = proposal.work * table.slowness(target)
        return table.shares.is_under_share(request.model, entry.tenant, prefill_secs)

    def claim(self, entry: PendingRequest, now: float) -> float:
        """How long until one that it `awaits` has room. If none has, claim the next of one."""
        secs = min(self.secs_full(entry, target, now) for target in entry.awaits)
        if secs and (target := next((t for t in entry.awaits if t not in self.claimed), None)):
            self.claimed[target] = entry.route.request.strict_priority
        return secs

    def are_claimed(self, targets: Iterable[TargetState]) -> bool:
        return all(target in self.claimed for target in targets)

    def secs_full(self, entry: PendingRequest, target: TargetState, now: float) -> float:
        """How long until it could start there. Infinite if another request must end first."""
        table, request = self._table, entry.route.request
        if self.claimed.get(target, -math.inf) >= request.strict_priority:
            return math.inf
        if target.row < 0 or request.model not in table.contexts:  # the fleet has changed
            return 0.0
        limits = self._limits.get(target) or self._limits.setdefault(target, _Limits())
        if secs := self._secs_without_room(entry, target, limits, now):
            if now < limits.room_since + _YIELD_SECS:  # it was taken, so yield the next too
                limits.room_since = -math.inf
        elif table.shares.is_outranked_elsewhere(request.model, entry.tenant, now):
            # The replica whose request ends hears of it first, and would always keep the room.
            if now > limits.room_since + _YIELD_AGAIN_SECS:
                limits.room_since = now
            secs = max(0.0, limits.room_since + _YIELD_SECS - now)
        return secs

    def _secs_without_room(
        self, entry: PendingRequest, target: TargetState, limits: _Limits, now: float
    ) -> float:
        table, request = self._table, entry.route.request
        if not (running := table.cells[Col.RUNNING][target.row]):
            return 0.0
        scale = table.contexts[request.model].token_scale
        prompt_tokens = target.cache.running_tokens * scale
        limits.follow(target, table.cells[Col.ROUTED][target.row], prompt_tokens, now)
        taken = min(prompt_tokens + limits.answer_tokens * running, self._most_taken(target, scale))
        if not (table.shares.is_on or target.cache.capacity.is_tiered(target.worker)):
            # Nobody gains by keeping this engine's queue empty, so let it have one to be busy with.
            return math.inf if taken > table.cells[Col.CAPACITY][target.row] else 0.0
        if not _fits(request, target, taken, limits.answer_tokens, scale):
            return math.inf
        if not table.shares.is_on:
            return 0.0
        # The end of an unstreamed prefill is a guess, which only reports can correct.
        backlog = (
            table.backlog(target, now) if target.load.report else busy_secs(table, target, now)
        )
        secs = math.inf if running >= limits.sequences else max(0.0, backlog - limits.backlog_secs)
        if secs and not table.shares.has_company(request.model, entry.tenant, now):
            secs = max(0.0, secs - _LONE_KEYS_BACKLOG_SECS)
        limits.held_back = max(limits.held_back, secs)
        return secs

    def _most_taken(self, target: TargetState, token_scale: float) -> float:
        """Of its device, by its last report. A client may make a prompt seem larger than it is."""
        cells, row = self._table.cells, target.row
        if cells[Col.WAITING][row] != 0:  # also without a report
            return math.inf
        coming = max(cells[Col.SENT_TOKENS][row], cells[Col.PREFILL_TOKENS][row]) * token_scale
        return cells[Col.KV_USAGE][row] * (target.worker.facts.kv_capacity_tokens or 0) + coming


def _fits(
    request: Request, target: TargetState, taken: float, answer_tokens: float, token_scale: float
) -> bool:
    """On its device, of which so many tokens are `taken`, with such an answer to each sequence."""
    capacity, prompt = target.worker.facts.kv_capacity_tokens, request.prompt
    if not capacity or (room := capacity * USABLE_KV - taken) >= capacity * _MOST_AWAITED:
        return True
    needed = prompt.tokens * size_scale(prompt) * token_scale + answer_tokens * request.sequences
    return needed <= room or needed - target.cache.running_among(prompt.rough) * token_scale <= room
