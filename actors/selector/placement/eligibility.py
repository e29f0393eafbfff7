"""Which targets a request may use, and why the others are out."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from actors.selector.loads.table import Col, ModelRows, Table
from messages.config import Config
from messages.routing import Column, Constraints, Exclusion, Leg, Mask, Refusal, Request, Rows

_KINDS_OF_LEG_KEPT = 256


class Eligible:
    """Narrows a model's targets step by step. `refusal` is set once none is left."""

    __slots__ = ("_model", "_surveys", "_table", "excluded", "positions", "refusal", "repeats")

    def __init__(
        self, table: Table, model: ModelRows, request: Request, leg: Leg, closed: Mask | None = None
    ) -> None:
        """`closed` marks the targets whose label has a share of 0."""
        self._table = table
        self._model = model
        self._surveys = leg.surveys
        self.positions, self.excluded = _available(model, leg, request.adapter)
        self.refusal: Refusal | None = None
        self.repeats = False  # only workers that already failed this request are left
        if not len(self.positions):
            reasons = ", ".join(f"{len(e.positions)} {e.reason}" for e in self.excluded)
            message = f"No {leg.role} worker for {request.model!r} is available"
            message += f" ({reasons})." if reasons else "."
            self.refusal = Refusal("no_available_workers", message)
        elif request.constraints:
            self._constrain(request.constraints)
        if self.refusal or leg.surveys:
            return
        if closed is not None and not self._insist(~closed[self.positions], "share_is_zero"):
            message = f"The available workers for {request.model!r} all have a share of 0."
            self.refusal = Refusal("no_available_workers", message)
            return
        if (windows := model.context_tokens) is not None:
            # What fits nowhere goes to the longest window, whose engine gives the error.
            windows = windows[self.positions]
            self.prefer(
                windows >= min(sequence_tokens(request), windows.max()), "context_too_short"
            )
        if leg.tried:
            untried = ~np.isin(self._column(Col.WORKER_ID), list(leg.tried))
            self.repeats = not self.prefer(untried, "failed_this_request")

    def avoid(self, worker_ids: Collection[int], reason: str) -> None:
        if worker_ids:
            self.prefer(~np.isin(self._column(Col.WORKER_ID), list(worker_ids)), reason)

    def prefer(self, keep: Mask, reason: str) -> bool:
        """Keep only these, unless that leaves none."""
        if not keep.any():
            return False
        if not keep.all():
            self.excluded = (*self.excluded, Exclusion(reason, self.positions[~keep]))
            self.positions = self.positions[keep]
        return True

    def prefer_target(self, worker_id: int, rank: int | None, reason: str) -> bool:
        keep = self._column(Col.WORKER_ID) == worker_id
        if rank is not None:
            keep &= self._column(Col.RANK) == rank
        return self.prefer(keep, reason)

    def shed_overloaded(self, limits: list[tuple[int, float]]) -> bool:
        """False if all are overloaded."""
        overloaded = None
        for column, limit in () if self._surveys else limits:
            over = self._column(column) >= limit
            overloaded = over if overloaded is None else overloaded | over
        return overloaded is None or self._insist(~overloaded, "overloaded")

    def _constrain(self, constraints: Constraints) -> None:
        allowed, pinned = constraints.allowed_workers, constraints.pinned_worker
        if pinned is not None and allowed is not None and pinned not in allowed:
            message = f"The pinned worker {pinned} is not among the allowed ones."
            self.refusal = Refusal("pinned_worker_not_allowed", message)
        elif pinned is not None and not self.prefer_target(
            pinned, constraints.pinned_rank, "not_pinned"
        ):
            message = f"The pinned worker {pinned}, or its rank, is not available for this model."
            self.refusal = Refusal("no_available_workers", message)
        elif allowed is not None:
            keep = np.isin(self._column(Col.WORKER_ID), list(allowed))
            self._require(keep, "not_allowed", "is among the allowed ones")
        for label in constraints.required_labels:
            keep = self._model.labelled(label)[self.positions]
            self._require(keep, "label_missing", f"has the label {label!r}")

    def _require(self, keep: Mask, reason: str, wanted: str) -> None:
        if not self.refusal and not self._insist(keep, reason):
            self.refusal = Refusal("workers_filtered_out", f"No available worker {wanted}.")

    def _insist(self, keep: Mask, reason: str) -> bool:
        if not (some := self.prefer(keep, reason)):
            self.excluded = (*self.excluded, Exclusion(reason, self.positions))
        return some

    def _column(self, column: int) -> Column:
        return self._table.readonly[column][self._model.rows[self.positions]]


def overload_limits(config: Config) -> list[tuple[int, float]]:
    """Those that are set, each with its column of the table."""
    limits = (
        (Col.RUNNING, config.worker_max_concurrent_requests),
        (Col.KV_USAGE, config.worker_overload_token_usage),
        (Col.WAITING, config.worker_overload_waiting_requests),
    )
    return [(column, limit) for column, limit in limits if limit is not None]


def sequence_tokens(request: Request) -> int:
    return request.prompt.tokens + (request.expected_output_tokens or 1)


def _available(
    model: ModelRows, leg: Leg, adapter: str | None
) -> tuple[Rows, tuple[Exclusion, ...]]:
    """Remembered until the fleet or a worker's availability changes."""
    kind = (leg.role, leg.frameworks, leg.transport, adapter)
    if known := model.available.get(kind):
        return known
    pooled = sorted(
        position
        for framework, roles in model.pools.pools.items()
        if leg.frameworks is None or framework in leg.frameworks
        for position in roles.get(leg.role, ())
    )
    lacking: set[int] = set()
    if adapter and leg.role != "encode":
        targets = model.pools.targets
        lacking = {p for p, each in enumerate(targets) if adapter not in each.worker.facts.adapters}
        if len(lacking) == len(targets):
            lacking = set()  # no engine lists it, so any may be able to load it
    by_reason: defaultdict[str | None, list[int]] = defaultdict(list)
    for position in pooled:
        target = model.targets[position]
        reason = None if target.usable else target.unavailable
        if leg.transport not in (None, model.pools.targets[position].worker.transport):
            reason = "other_transport"
        by_reason["adapter_missing" if position in lacking else reason].append(position)
    positions = np.array(by_reason.pop(None, []), dtype=np.intp)
    excluded = tuple(Exclusion(str(why), np.array(out)) for why, out in by_reason.items())
    if len(model.available) >= _KINDS_OF_LEG_KEPT:
        model.available.clear()
    model.available[kind] = (positions, excluded)
    return positions, excluded
