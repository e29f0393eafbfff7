"""The selector's table of loads: one row for each target, one numpy column for each measure."""

import math

from actors.selector.loads.model_rows import ModelRows
from actors.selector.loads.reference_time import CostShape, steps_secs
from actors.selector.loads.shares import Shares
from actors.selector.loads.targets import BLANK_ROW, REPORTED, Col, TargetState
from actors.selector.pressure.contexts import Contexts
from messages.fleet import Fleet, Worker
from messages.load import Load
from messages.routing import BookedWork, Column, Finished

_VERDICT_SECS = 2.0  # a trial that ended in an error keeps its place while the blame is settled


class Table:
    def __init__(self) -> None:
        self.fleet = Fleet()
        self.targets: dict[int, list[TargetState]] = {}  # by worker, then rank
        self.models: dict[str, ModelRows] = {}
        self.contexts: dict[str, Contexts] = {}  # by model
        self.shares = Shares()
        self.available_workers = 0
        self.open_breakers: set[int] = set()  # worker ids, here and below
        self.failing_transfers: set[int] = set()
        self.doubted_feature_sets: dict[int, frozenset[int]] = {}
        self.trials: dict[int, dict[int, float]] = {}  # of the half open: when each attempt ends
        self._speeds_changed_at = -math.inf
        self._set_data(BLANK_ROW[:, None].copy())

    def _set_data(self, data: Column) -> None:
        self._data = data
        self.columns: list[Column] = list(data)
        # The same numbers, three times as quick to reach one at a time.
        self.cells: list[memoryview[float]] = [column.data for column in self.columns]  # type: ignore[misc]
        frozen = data[:, :-1]
        frozen.flags.writeable = False
        self.readonly: list[Column] = list(frozen)  # without the spare row; for policies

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
        self._data[:, -1] = BLANK_ROW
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
            if target.load.health == "ready" and load.health != "ready":
                target.cache.forget_contexts()
            self._write_load(target, load)
        if (first.unavailable, first.usable) != condition:
            self.available_workers += _serves(first) - served
            for model in first.worker.facts.models:
                self.models[model].availability_changed()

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
        if load.doubted_feature_sets:
            self.doubted_feature_sets[worker_id] = load.doubted_feature_sets
        else:
            self.doubted_feature_sets.pop(worker_id, None)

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
        cells[Col.OWN_ATTENTION][row] = load.speed.attention
        cells[Col.ATTENTION_EVIDENCE][row] = load.speed.attention_evidence
        cells[Col.OWN_DECODING][row] = load.speed.decoding
        cells[Col.DECODING_EVIDENCE][row] = load.speed.decoding_evidence
        cells[Col.ATTENTION_SHARE][row] = load.speed.attention_share
        if load.reported_at != target.load.reported_at or load is target.load:
            told = next((rank for rank in load.report if rank.rank == target.rank), None)
            self._data[REPORTED, row] = (
                (told.kv_usage, told.waiting, told.waiting_tokens, told.tokens_per_second)
                if told
                else math.nan
            )
        if load.reported_at != target.load.reported_at:
            cells[Col.SENT_REQUESTS][row] = cells[Col.SENT_TOKENS][row] = 0
        target.load = load

    def credit_since_report(self, target: TargetState, booking: BookedWork) -> None:
        """Count a request that the engine's last report cannot include."""
        self.cells[Col.SENT_REQUESTS][target.row] += 1
        self.cells[Col.SENT_TOKENS][target.row] += booking.prompt_tokens

    def refresh_speeds(self, model: ModelRows, now: float) -> None:
        model.refresh_speeds(self.columns, self._speeds_changed_at, now)

    def slowness(self, target: TargetState) -> float:
        return self.cells[Col.SLOWNESS][target.row]

    def shape(self, target: TargetState) -> CostShape:
        cells, row = self.cells, target.row
        tokens, attention = cells[Col.TOKEN_COST][row], cells[Col.ATTENTION_COST][row]
        return CostShape(tokens, attention, cells[Col.DECODING_COST][row])

    def book(
        self, target: TargetState, booking: BookedWork, prefilling: bool, sequence: int
    ) -> None:
        cells, row = self.cells, target.row
        cells[Col.REQUESTS][row] += 1
        cells[Col.RUNNING][row] += booking.sequences
        cells[Col.ROUTED][row] += 1
        cells[Col.LAST_CHOSEN][row] = sequence
        cells[Col.ACTIVE_TOKENS][row] += booking.prompt_tokens * booking.copies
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

    def prefilled(self, target: TargetState, booking: BookedWork, now: float) -> None:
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

    def release(self, target: TargetState, booking: BookedWork, now: float) -> None:
        self.prefilled(target, booking, now)
        del target.booked_at[booking.attempt]
        cells, row = self.cells, target.row
        cells[Col.REQUESTS][row] -= 1
        cells[Col.RUNNING][row] -= booking.sequences
        cells[Col.ACTIVE_TOKENS][row] -= booking.prompt_tokens * booking.copies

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
            active = cells[Col.ACTIVE_TOKENS][row] * cells[Col.DECODING_COST][row]
            secs = head.work + steps_secs(head, active) if head.streamed else head.work
            cells[Col.HEAD_DONE_AT][row] = now + secs * cells[Col.SLOWNESS][row]
            cells[Col.WORK_BEHIND][row] = target.work - head.work
        else:
            target.work = target.streamed_work = cells[Col.WORK_BEHIND][row] = 0.0
            cells[Col.HEAD_DONE_AT][row] = math.nan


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
