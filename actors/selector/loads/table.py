"""The selector's table of loads: one row for each target, one numpy column for each measure."""

import math
from collections import deque
from functools import cached_property
from itertools import count

import numpy as np

from actors.selector.loads.reference_time import ReferenceClock, stepped_secs
from actors.selector.pressure.contexts import Contexts
from actors.selector.pressure.occupancy import Occupancy
from messages.fleet import Fleet, ModelPools, Target, Worker
from messages.load import Ended, Load, Prefill
from messages.routing import Booked, Column, Exclusion, Finished, Mask, Rows

_POOL_EVIDENCE = 3.0  # observations before a worker's own speed counts as much as its pool's
_DOUBT_PER_TURN = 0.5
_SPEED_REFRESH_SECS = 0.05
_MASKS_KEPT = 256
_EARLIER_FLEETS_KEPT = 4
_VERDICT_SECS = 2.0  # a trial that ended in an error keeps its place while the blame is settled


_next_column = count().__next__


class Col:  # not an enum, whose members are slow to look up
    WORKER_ID = _next_column()
    RANK = _next_column()
    BLOCK_SIZE = _next_column()
    TRUSTED = _next_column()
    ROUTED = _next_column()
    PREFILL_TOKENS = _next_column()
    CAPACITY = _next_column()  # `Table.listed` reads from here...
    LAST_CHOSEN = _next_column()
    SLOWNESS = _next_column()
    RUNNING = _next_column()
    ACTIVE_TOKENS = _next_column()
    WORK_BEHIND = _next_column()  # prefill work behind the one now running
    HEAD_DONE_AT = _next_column()  # when the one now running should end; NaN if there is none
    OWN_SLOWNESS = _next_column()  # ...to before here
    EVIDENCE = _next_column()
    ANSWER_SLOWNESS = _next_column()  # slowness as whole answers show it
    ANSWER_EVIDENCE = _next_column()
    KV_USAGE = _next_column()  # the engine's report: NaN without one
    WAITING = _next_column()
    WAITING_TOKENS = _next_column()
    TOKENS_PER_SECOND = _next_column()
    SENT_REQUESTS = _next_column()  # since that report
    SENT_TOKENS = _next_column()


_REPORTED = (Col.KV_USAGE, Col.WAITING, Col.WAITING_TOKENS, Col.TOKENS_PER_SECOND)
_BLANK_ROW = np.zeros(_next_column())
_BLANK_ROW[[*_REPORTED, Col.HEAD_DONE_AT]] = math.nan
_BLANK_ROW[[Col.OWN_SLOWNESS, Col.ANSWER_SLOWNESS, Col.SLOWNESS]] = 1.0


class TargetState:
    """One target's state, and its row in the table. A removed one has a spare row."""

    def __init__(self, worker: Worker, rank: int) -> None:
        self.worker = worker
        self.rank = rank
        self.row = -1
        self.load = Load(worker_id=worker.id)
        self.reference = ReferenceClock()
        self.occupancy = Occupancy()
        self.booked_at: dict[int, float] = {}  # by open attempt, oldest first
        self.unreported: list[Prefill] = []  # first tokens that its tracker has yet to hear of
        self.unreported_ends: list[Ended] = []  # and ends
        self.told_at = -math.inf  # when it last heard of an end
        self.unseen_until = -math.inf  # when the prefills that report no first token should end
        self.prefilling: dict[int, Booked] = {}  # oldest first
        self.work = 0.0
        self.streamed_work = 0.0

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


class ModelRows:
    """One model's part of the table. A position is an index into its `pools.targets`."""

    def __init__(self, pools: ModelPools, targets: list[TargetState], table_size: int) -> None:
        self.pools = pools
        self.targets = targets
        self.rows: Rows = np.array([target.row for target in targets], dtype=np.intp)
        self.is_whole_table = bool(np.array_equal(self.rows, np.arange(table_size)))
        self.positions = dict(zip(targets, count()))
        self.available: dict[object, tuple[Rows, tuple[Exclusion, ...]]] = {}  # by kind of leg
        self.speeds_at = self.speeds_kept_until = -math.inf
        self.zeros = self._routed = self._routed_when_chosen = np.zeros(len(targets))
        self.zeros.flags.writeable = False
        self._labelled: dict[str, Mask] = {}
        self._earlier: deque[tuple[tuple[Target, ...], Rows]] = deque(maxlen=_EARLIER_FLEETS_KEPT)

    @cached_property
    def reads_shared_store(self) -> Mask:
        return np.array([t.worker.facts.reads_shared_store for t in self.pools.targets])

    @cached_property
    def transfers_kv(self) -> Mask:
        """Which targets take transfer hints, and may be named in them."""
        workers = (target.worker for target in self.pools.targets)
        return np.array([bool(w.spec.kv_p2p) and w.facts.takes_transfer_hints for w in workers])

    @cached_property
    def context_tokens(self) -> Column | None:
        """The longest sequence that each target takes; None if they are all alike."""
        windows = [t.worker.facts.context_tokens or math.inf for t in self.pools.targets]
        return np.array(windows) if len(set(windows)) > 1 else None

    @property
    def serving(self) -> bool:
        """Whether the available workers of some framework can answer between them."""
        for pool in self.pools.pools.values():
            up = {r for r in pool if any(self.targets[p].usable for p in pool[r])}
            decoders = (self.pools.targets[p].worker for p in pool.get("decode", ()))
            alone = any(worker.facts.decodes_alone for worker in decoders)
            if "regular" in up or ("decode" in up and ("prefill" in up or alone)):
                return True
        return False

    def turns_missed(self, routed: Column) -> Column:
        """How often each would have been chosen since it last was, had all taken turns."""
        total = routed.sum()
        self._routed_when_chosen = np.where(routed > self._routed, total, self._routed_when_chosen)
        self._routed = routed
        missed: Column = (total - self._routed_when_chosen) / len(routed)
        return missed

    def positions_among(self, earlier: tuple[Target, ...]) -> Rows:
        """Where each target stood in an earlier fleet, or -1. All requests under way will ask."""
        for targets, positions in self._earlier:
            if targets is earlier:
                return positions
        old = {(t.worker.id, t.worker.incarnation, t.rank): i for i, t in enumerate(earlier)}
        names = ((t.worker.id, t.worker.incarnation, t.rank) for t in self.pools.targets)
        positions = np.array([old.get(name, -1) for name in names], dtype=np.intp)
        self._earlier.append((earlier, positions))
        return positions

    def labelled(self, label: str) -> Mask:
        """Which targets carry "name" or "name=value"."""
        if (mask := self._labelled.get(label)) is None:
            mask = np.array([target.worker.has_label(label) for target in self.pools.targets])
            if len(self._labelled) >= _MASKS_KEPT:
                self._labelled.clear()
            self._labelled[label] = mask
        return mask


class Table:
    def __init__(self) -> None:
        self.fleet = Fleet()
        self.targets: dict[int, list[TargetState]] = {}  # by worker, then rank
        self.models: dict[str, ModelRows] = {}
        self.contexts: dict[str, Contexts] = {}  # by model
        self.available_workers = 0
        self.open_breakers: set[int] = set()  # worker ids, here and below
        self.failing_transfers: set[int] = set()
        self.doubted_shapes: dict[int, frozenset[int]] = {}
        self.trials: dict[int, dict[int, float]] = {}  # of the half open: when each attempt ends
        self._speeds_changed_at = -math.inf
        self._set_data(_BLANK_ROW[:, None].copy())

    def _set_data(self, data: Column) -> None:
        self._data = data
        self.columns: list[Column] = list(data)
        # The same numbers, three times as quick to reach one at a time.
        self.cells: list[memoryview[float]] = [column.data for column in self.columns]  # type: ignore[misc]
        frozen = data[:, :-1]
        frozen.flags.writeable = False
        self.readonly: list[Column] = list(frozen)  # without the spare row; for policies
        self._listable = frozen[Col.CAPACITY : Col.OWN_SLOWNESS]

    def listed(self, rows: Rows | None) -> list[list[float]]:
        """The columns that most choices read, as plain numbers: for these rows, or else all."""
        columns = self._listable if rows is None else self._listable.take(rows, axis=1)
        return columns.tolist()  # type: ignore[no-any-return]

    def sync(self, fleet: Fleet) -> None:
        old_targets, self.targets, self.fleet = self.targets, {}, fleet
        old_rows: list[int] = []
        revised: list[TargetState] = []
        for worker in fleet.workers.values():
            targets = self.targets[worker.id] = old_targets.pop(worker.id, [])
            if not targets or targets[0].worker is not worker:
                served = bool(targets) and _serves(targets[0])
                _fit_ranks(targets, worker)
                self.available_workers += _serves(targets[0]) - served
                revised += targets
            for target in targets:
                old_rows.append(target.row)
                target.row = len(old_rows) - 1
        for worker_id, targets in old_targets.items():
            self._note_condition(Load(worker_id=worker_id))
            self.available_workers -= _serves(targets[0])
            for target in targets:
                target.row = -1
        self._data[:, -1] = _BLANK_ROW
        self._set_data(self._data.take([*old_rows, -1], axis=1))
        for target in revised:
            facts = target.worker.facts
            self.cells[Col.WORKER_ID][target.row] = target.worker.id
            self.cells[Col.RANK][target.row] = target.rank
            self.cells[Col.BLOCK_SIZE][target.row] = facts.block_size or 0
            self.cells[Col.CAPACITY][target.row] = facts.kv_capacity_tokens or math.inf
            self._write_load(target, target.load)
        self.models = {
            name: ModelRows(
                pools, [self.targets[t.worker.id][t.rank] for t in pools.targets], len(old_rows)
            )
            for name, pools in fleet.models.items()
        }
        self.contexts = {name: self.contexts.get(name) or Contexts() for name in fleet.models}

    def target(self, worker_id: int, rank: int) -> TargetState | None:
        targets = self.targets.get(worker_id, ())
        return targets[rank] if 0 <= rank < len(targets) else None

    def set_load(self, load: Load, now: float) -> None:
        targets = self.targets.get(load.worker_id)
        if not targets:
            return
        first = targets[0]
        condition, served = (first.unavailable, first.usable), _serves(first)
        self._note_condition(load)
        if load.speed != first.load.speed:
            self._speeds_changed_at = now
        for target in targets:
            self._write_load(target, load)
            if load.health != "ready":
                target.occupancy.clear()
        if (first.unavailable, first.usable) != condition:
            self.available_workers += _serves(first) - served
            for model in first.worker.facts.models:
                self.models[model].available.clear()

    def _note_condition(self, load: Load) -> None:
        worker_id = load.worker_id
        self.open_breakers.discard(worker_id)
        if load.breaker == "open":
            self.open_breakers.add(worker_id)
        self.failing_transfers.discard(worker_id)
        if load.transfers_fail:
            self.failing_transfers.add(worker_id)
        if load.breaker == "half_open":
            self.trials.setdefault(worker_id, {})
        else:
            self.trials.pop(worker_id, None)
        if load.doubted_shapes:
            self.doubted_shapes[worker_id] = load.doubted_shapes
        else:
            self.doubted_shapes.pop(worker_id, None)

    def on_trial(self, most: int, now: float) -> list[int]:
        """The workers whose half-open breakers have their `most` trials."""
        for trials in self.trials.values():
            for attempt in [attempt for attempt, end in trials.items() if end <= now]:
                del trials[attempt]
        return [worker_id for worker_id, trials in self.trials.items() if len(trials) >= most]

    def end_trial(self, target: TargetState, finished: Finished) -> None:
        if finished.attempt in (trials := self.trials.get(target.load.worker_id, {})):
            erred = finished.outcome in ("failed", "declined")
            trials[finished.attempt] = finished.at + _VERDICT_SECS * erred

    def _write_load(self, target: TargetState, load: Load) -> None:
        cells, row = self.cells, target.row
        cells[Col.TRUSTED][row] = load.feed_trusted and target.worker.subscriber is not None
        cells[Col.OWN_SLOWNESS][row] = load.speed.slowness
        cells[Col.EVIDENCE][row] = load.speed.evidence
        cells[Col.ANSWER_SLOWNESS][row] = load.speed.answer_slowness
        cells[Col.ANSWER_EVIDENCE][row] = load.speed.answer_evidence
        if load.reported_at != target.load.reported_at or load is target.load:
            told = next((rank for rank in load.report if rank.rank == target.rank), None)
            self._data[_REPORTED, row] = (
                (told.kv_usage, told.waiting, told.waiting_tokens, told.tokens_per_second)
                if told
                else math.nan
            )
        if load.reported_at != target.load.reported_at:
            cells[Col.SENT_REQUESTS][row] = cells[Col.SENT_TOKENS][row] = 0
        target.load = load

    def credit_since_report(self, target: TargetState, booking: Booked) -> None:
        """Count a request that the engine's last report cannot include."""
        self.cells[Col.SENT_REQUESTS][target.row] += 1
        self.cells[Col.SENT_TOKENS][target.row] += booking.prompt_tokens

    def refresh_speeds(self, model: ModelRows, now: float) -> None:
        """Whole answers give a first guess at each speed, and first tokens correct it."""
        if self._speeds_changed_at < model.speeds_at or now < model.speeds_kept_until:
            return
        model.speeds_at = now
        columns, rows = self.columns, model.rows
        guess = _pooled(
            np.log(columns[Col.ANSWER_SLOWNESS][rows]), columns[Col.ANSWER_EVIDENCE][rows]
        )
        error = np.log(columns[Col.OWN_SLOWNESS][rows]) - guess
        learned = guess + _pooled(error, columns[Col.EVIDENCE][rows])
        # A worker that is passed over is never measured again, so it gets the benefit of the doubt.
        evidence = np.maximum(columns[Col.EVIDENCE][rows], columns[Col.ANSWER_EVIDENCE][rows])
        doubt = _DOUBT_PER_TURN * model.turns_missed(columns[Col.ROUTED][rows]) / (1 + evidence)
        columns[Col.SLOWNESS][rows] = np.exp(np.maximum(learned - doubt, learned.min()))
        if evidence.any():  # the prior may be far off, so the first measurement counts at once
            model.speeds_kept_until = now + _SPEED_REFRESH_SECS

    def book(self, target: TargetState, booking: Booked, prefilling: bool, sequence: int) -> None:
        cells, row = self.cells, target.row
        cells[Col.RUNNING][row] += 1
        cells[Col.ROUTED][row] += 1
        cells[Col.LAST_CHOSEN][row] = sequence
        cells[Col.ACTIVE_TOKENS][row] += booking.prompt_tokens
        self.credit_since_report(target, booking)
        target.reference.booked(booking)
        target.booked_at[booking.attempt] = booking.at
        if target.load.worker_id in self.trials and not booking.remote:
            self.trials[target.load.worker_id][booking.attempt] = math.inf
        if prefilling:
            cells[Col.PREFILL_TOKENS][row] += booking.uncached_tokens
            target.prefilling[booking.attempt] = booking
            target.work += booking.work
            target.streamed_work += booking.work * booking.streamed
            if len(target.prefilling) == 1:
                self._start_head(target, booking.at)
            else:
                cells[Col.WORK_BEHIND][row] += booking.work

    def prefilled(self, target: TargetState, booking: Booked, now: float) -> None:
        if booking.attempt not in target.prefilling:
            return
        was_head = next(iter(target.prefilling)) == booking.attempt
        del target.prefilling[booking.attempt]
        target.reference.prefilled(booking, now, target.load.speed.answer_slowness)
        self.cells[Col.PREFILL_TOKENS][target.row] -= booking.uncached_tokens
        target.work -= booking.work
        target.streamed_work -= booking.work * booking.streamed
        if was_head:
            self._start_head(target, now)
        else:
            self.cells[Col.WORK_BEHIND][target.row] -= booking.work

    def release(self, target: TargetState, booking: Booked, now: float) -> None:
        self.prefilled(target, booking, now)
        del target.booked_at[booking.attempt]
        self.cells[Col.RUNNING][target.row] -= 1
        self.cells[Col.ACTIVE_TOKENS][target.row] -= booking.prompt_tokens

    def backlog(self, target: TargetState, now: float) -> float:
        """Seconds of prefill that the target still owes."""
        if not target.prefilling:
            return 0.0
        cells, row = self.cells, target.row
        behind = cells[Col.WORK_BEHIND][row] * cells[Col.SLOWNESS][row]
        return behind + max(0.0, cells[Col.HEAD_DONE_AT][row] - now)

    def _start_head(self, target: TargetState, now: float) -> None:
        cells, row = self.cells, target.row
        if head := next(iter(target.prefilling.values()), None):
            active = cells[Col.ACTIVE_TOKENS][row]
            secs = stepped_secs(head.work, active) if head.streamed else head.work
            cells[Col.HEAD_DONE_AT][row] = now + secs * cells[Col.SLOWNESS][row]
            cells[Col.WORK_BEHIND][row] = target.work - head.work
        else:
            target.work = target.streamed_work = cells[Col.WORK_BEHIND][row] = 0.0
            cells[Col.HEAD_DONE_AT][row] = math.nan


def _pooled(values: Column, evidence: Column) -> Column:
    """Shrink each towards the pool's, so that an unmeasured worker is an average one."""
    weight = evidence / (evidence + _POOL_EVIDENCE)
    pool = float(weight @ values) / (float(weight.sum()) + 0.01)
    return pool + weight * (values - pool)


def _fit_ranks(targets: list[TargetState], worker: Worker) -> None:
    for target in targets[worker.facts.ranks :]:
        target.row = -1
    del targets[worker.facts.ranks :]
    for rank in range(worker.facts.ranks):
        if rank < len(targets):
            targets[rank].worker = worker
        else:
            targets.append(TargetState(worker, rank))
            targets[rank].load = targets[0].load


def _serves(target: TargetState) -> bool:
    return target.unavailable is None and bool(target.worker.facts.models)
