"""One model's targets, and what is worked out once for all of its requests."""

import math
from collections import defaultdict, deque
from functools import cached_property
from itertools import count

import numpy as np
from cachetools import FIFOCache

from actors.selector.classifier import FleetView, fleet_view
from actors.selector.columns import highest, lowest
from actors.selector.loads.reference_time import REFERENCE, CostShape
from actors.selector.loads.targets import Col, TargetState
from messages.fleet import ModelPools, Target
from messages.routing import Column, Exclusion, Leg, Mask, Rows

_POOL_EVIDENCE = 3.0  # observations before a worker's own speed counts as much as its pool's
_POOL_SHAPE_EVIDENCE = 16.0  # a model's workers are far more alike than two models' are
_DOUBT_PER_TURN = 0.5
_SPEED_REFRESH_SECS = 0.05
_MASKS_KEPT = _KINDS_OF_LEG_KEPT = 256
_EARLIER_FLEETS_KEPT = 4

_Available = tuple[Rows, tuple[Exclusion, ...]]  # positions, and why the others are out


class ModelRows:
    """One model's part of the table. A position is an index into its `pools.targets`."""

    def __init__(self, pools: ModelPools, targets: list[TargetState], table_size: int) -> None:
        self.pools = pools
        self.targets = targets
        self.rows: Rows = np.array([target.row for target in targets], dtype=np.intp)
        self.is_whole_table = bool(np.array_equal(self.rows, np.arange(table_size)))
        self.positions = dict(zip(targets, count()))
        self.mean_slowness, self.shape = 1.0, REFERENCE
        self._speeds_at = self._speeds_kept_until = -math.inf
        self.zeros = self._routed = self._routed_when_chosen = np.zeros(len(targets))
        self.zeros.flags.writeable = False
        self._available = FIFOCache[object, _Available](_KINDS_OF_LEG_KEPT)
        self._labelled = FIFOCache[str, Mask](_MASKS_KEPT)
        self._earlier: deque[tuple[tuple[Target, ...], Rows]] = deque(maxlen=_EARLIER_FLEETS_KEPT)

    @cached_property
    def view(self) -> FleetView:
        """For classifiers."""
        return fleet_view(self.pools.targets)

    @cached_property
    def reads_shared_store(self) -> Mask:
        return np.array([t.worker.facts.reads_shared_store for t in self.pools.targets])

    @cached_property
    def presumes_checkpoints(self) -> Mask:
        return np.array([t.worker.facts.checkpoints == "presumed" for t in self.pools.targets])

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

    def available(self, leg: Leg, adapter: str | None) -> _Available:
        """The targets that could serve such a leg now."""
        kind = (leg.role, leg.frameworks, leg.transport, adapter)
        if (known := self._available.get(kind)) is None:
            known = self._available[kind] = self._find_available(leg, adapter)
        return known

    def availability_changed(self) -> None:
        self._available.clear()

    def _find_available(self, leg: Leg, adapter: str | None) -> _Available:
        pooled = sorted(
            position
            for framework, roles in self.pools.pools.items()
            if leg.frameworks is None or framework in leg.frameworks
            for position in roles.get(leg.role, ())
        )
        lacking: set[int] = set()
        if adapter and leg.role != "encode":
            targets = self.pools.targets
            lacking = {p for p, t in enumerate(targets) if adapter not in t.worker.facts.adapters}
            if len(lacking) == len(targets):
                lacking = set()  # no engine lists it, so any may be able to load it
        by_reason: defaultdict[str | None, list[int]] = defaultdict(list)
        for position in pooled:
            target = self.targets[position]
            reason = None if target.usable else target.unavailable
            if leg.transport not in (None, self.pools.targets[position].worker.transport):
                reason = "other_transport"
            by_reason["adapter_missing" if position in lacking else reason].append(position)
        positions = np.array(by_reason.pop(None, []), dtype=np.intp)
        excluded = tuple(Exclusion(str(why), np.array(out)) for why, out in by_reason.items())
        return positions, excluded

    def refresh_speeds(self, columns: list[Column], changed_at: float, now: float) -> None:
        """Whole answers give a first guess at each speed, and first tokens correct it."""
        if changed_at < self._speeds_at or now < self._speeds_kept_until:
            return
        self._speeds_at = now
        rows = self.rows
        guess = _pooled(
            np.log(columns[Col.ANSWER_SLOWNESS][rows]), columns[Col.ANSWER_EVIDENCE][rows]
        )
        error = np.log(columns[Col.OWN_SLOWNESS][rows] * self._refresh_shapes(columns)) - guess
        learned = guess + _pooled(error, columns[Col.EVIDENCE][rows])
        # A worker that is passed over is never measured again, so it gets the benefit of the doubt.
        evidence = np.maximum(columns[Col.EVIDENCE][rows], columns[Col.ANSWER_EVIDENCE][rows])
        doubt = _DOUBT_PER_TURN * self._turns_missed(columns[Col.ROUTED][rows]) / (1 + evidence)
        columns[Col.SLOWNESS][rows] = np.exp(np.maximum(learned - doubt, learned.min()))
        self.mean_slowness = mean_slowness(columns[Col.SLOWNESS][rows])
        if evidence.any():  # the prior may be far off, so the first measurement counts at once
            self._speeds_kept_until = now + _SPEED_REFRESH_SECS

    def _refresh_shapes(self, columns: list[Column]) -> Column:
        """Gives what turns each one's own slowness into that for the pool's usual prefill."""
        rows = self.rows
        attention, pool_attention = _pooled_ratio(
            columns[Col.OWN_ATTENTION][rows], columns[Col.ATTENTION_EVIDENCE][rows]
        )
        decoding, pool_decoding = _pooled_ratio(
            columns[Col.OWN_DECODING][rows], columns[Col.DECODING_EVIDENCE][rows]
        )
        shares, evidence = columns[Col.ATTENTION_SHARE][rows], columns[Col.EVIDENCE][rows]
        share = float(shares @ evidence) / (float(evidence.sum()) + 1e-9)
        usual = 1 + (attention - 1) * share
        columns[Col.TOKEN_COST][rows] = 1 / usual
        columns[Col.ATTENTION_COST][rows] = attention / usual
        columns[Col.DECODING_COST][rows] = decoding / usual
        tokens = 1 / (1 + (pool_attention - 1) * share)
        self.shape = CostShape(tokens, pool_attention * tokens, pool_decoding * tokens)
        return usual / (1 + (attention - 1) * shares)

    def _turns_missed(self, routed: Column) -> Column:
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
            self._labelled[label] = mask
        return mask


def _pooled(values: Column, evidence: Column) -> Column:
    """Shrink each towards the pool's, so that an unmeasured worker is an average one."""
    weight = evidence / (evidence + _POOL_EVIDENCE)
    pool = float(weight @ values) / (float(weight.sum()) + 0.01)
    return pool + weight * (values - pool)


def _pooled_ratio(ratios: Column, evidence: Column) -> tuple[Column, float]:
    """Each one's, and the pool's. Each leans towards 1, but the pool's does so only once."""
    logs = np.log(ratios)
    shown = logs * (1 + evidence)
    pool = float(shown.sum()) / (1 + float(evidence.sum()))
    pool = min(max(pool, min(0.0, lowest(logs)) - 1), max(0.0, highest(logs)) + 1)
    each = (shown + _POOL_SHAPE_EVIDENCE * pool) / (evidence + _POOL_SHAPE_EVIDENCE)
    return np.exp(each), math.exp(pool)


def mean_slowness(slowness: Column) -> float:
    """That of a target with the mean speed."""
    return len(slowness) / float(np.reciprocal(slowness).sum())
