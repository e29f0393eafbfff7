"""What a policy sees: the eligible targets of one request, as columns."""

from enum import Flag, auto
from random import Random

import numpy as np

from actors.selector.loads.model_rows import ModelRows, mean_slowness
from actors.selector.loads.reference_time import CostShape
from actors.selector.loads.table import Table
from actors.selector.loads.targets import Col
from actors.selector.pending import PendingRequest
from actors.selector.placement.harm import Harm
from actors.selector.placement.overlap import CachedTokens
from messages.fleet import Target
from messages.routing import Column, Exclusion, Mask, Rows


class Input(Flag):
    """What a part of a policy reads. A model whose policies read no cache opens no feed."""

    NONE = 0
    CACHE = auto()
    LOAD = auto()


class UndeclaredInput(Exception):
    pass


class _TableColumn:
    def __init__(self, column: int, needs: Input = Input.LOAD) -> None:
        self._column = column
        self._is_load = needs is Input.LOAD

    def __get__(self, view: "Candidates", owner: type) -> Column:
        if self._is_load and not view._reads_load:
            raise UndeclaredInput("a part that reads loads must declare Input.LOAD")
        values = view._table.readonly[self._column]
        return values if view._rows is None else values[view._rows]


class Candidates:
    """Each column has one value for each candidate. Read them; never write to them.

    They start as the available targets. Eligibility, and then the policy's filters, narrow them.
    Names with an underscore are for the selector, and not for policies.
    """

    _overlaps: CachedTokens  # these two are set before the policy runs
    _waiting_secs: Column | None  # the prefill that is on its way to each, by position
    _harm: Column | None  # `eviction_harm`, once it has been assessed

    worker_ids = _TableColumn(Col.WORKER_ID, Input.NONE)
    block_size = _TableColumn(Col.BLOCK_SIZE, Input.NONE)  # 0 if unknown
    kv_capacity = _TableColumn(Col.CAPACITY, Input.NONE)  # tokens; infinite if unknown
    last_chosen = _TableColumn(Col.LAST_CHOSEN, Input.NONE)  # larger is more recent
    routed = _TableColumn(Col.ROUTED, Input.NONE)  # requests so far

    running = _TableColumn(Col.RUNNING)  # sequences booked here, or by other replicas
    active_tokens = _TableColumn(Col.ACTIVE_TOKENS)  # in their prompts, once for each sequence
    prefill_tokens = _TableColumn(Col.PREFILL_TOKENS)  # uncached, and not yet prefilled
    slowness = _TableColumn(Col.SLOWNESS)  # prefill time over the reference engine's

    # The engine's own report; NaN without one.
    kv_usage = _TableColumn(Col.KV_USAGE)
    waiting = _TableColumn(Col.WAITING)
    waiting_tokens = _TableColumn(Col.WAITING_TOKENS)
    tokens_per_second = _TableColumn(Col.TOKENS_PER_SECOND)
    requests_since_report = _TableColumn(Col.SENT_REQUESTS)
    tokens_since_report = _TableColumn(Col.SENT_TOKENS)

    def __init__(
        self, table: Table, model: ModelRows, entry: PendingRequest, now: float, random: Random
    ) -> None:
        self.leg = entry.route.leg
        self.now = now
        self.random = random
        self._table = table
        self._model = model
        self._entry = entry
        self._reads_load = self._reads_cache = True
        self._become(*model.available(self.leg, entry.route.request.adapter))

    def __len__(self) -> int:
        return len(self._positions)

    def target(self, index: int) -> Target:
        return self._model.pools.targets[int(self._positions[index])]

    def labelled(self, label: str) -> Mask:
        """Which candidates carry "name" or "name=value"."""
        return self._model.labelled(label)[self._positions]

    @property
    def mean_slowness(self) -> float:
        """That of a candidate with the mean speed."""
        return self._model.mean_slowness if self._everyone else mean_slowness(self.slowness)

    @property
    def shape(self) -> CostShape:
        """For `prefill_secs`: what has been learned of the costs of the model's engines."""
        return self._model.shape

    @property
    def backlog_secs(self) -> Column:
        """Prefill time still owed, counting the requests ahead in the router's queue."""
        return self.wait_secs(0.0)

    def wait_secs(self, overdue_weight: float) -> Column:
        """`backlog_secs`, plus that share of how late the oldest first token is."""
        due_in = self._column(Col.HEAD_DONE_AT) - self.now
        wait: Column = np.fmax(np.fmax(due_in, due_in * -overdue_weight), self._zeros)
        wait += self._column(Col.WORK_BEHIND) * self.slowness
        if self._waiting_secs is not None:
            wait += self._select(self._waiting_secs)
        return wait

    @property
    def cached(self) -> Column:
        """Leading prompt tokens on the device, those in flight to it included."""
        return self._overlap(self._overlaps.device)

    @property
    def is_hybrid(self) -> bool:
        """Whether the model resumes only at checkpoints, so that `cached` ends at one."""
        return self._overlaps.blocks is not None

    @property
    def cached_blocks(self) -> Column:
        """`cached`, and any tokens beyond it that lack only a checkpoint."""
        blocks = self._overlaps.blocks
        return self._overlap(self._overlaps.device if blocks is None else blocks)

    @property
    def cached_with_host(self) -> Column:
        return self._overlap(self._overlaps.host)

    @property
    def cached_with_disk(self) -> Column:
        return self._overlap(self._overlaps.disk)

    @property
    def shared_beyond_device(self) -> Column:
        """Further prompt tokens that a shared store could supply."""
        shared = self._overlaps.shared
        return self._overlap(self._model.zeros if shared is None else shared)

    @property
    def may_transfer(self) -> bool:
        """Whether any target would be told to copy a part of the prompt from a peer."""
        return self._overlaps.transfers is not None

    @property
    def transfer_tokens(self) -> Column:
        """Prompt tokens, beyond `cached_with_disk`, that a transfer hint would bring."""
        transfers = self._overlaps.transfers
        return self._overlap(transfers.tokens if transfers else self._model.zeros)

    @property
    def transfer_secs(self) -> Column:
        """How long copying them would take."""
        transfers = self._overlaps.transfers
        return self._overlap(transfers.secs if transfers else self._model.zeros)

    @property
    def tiered(self) -> bool:
        """Whether any slower tier, or a shared store, holds a part of the prompt."""
        return self._overlaps.disk is not self._overlaps.device or self._overlaps.shared is not None

    @property
    def exact(self) -> Mask:
        """Whose overlap comes from KV events, not from the approximate index."""
        if self._overlaps.exact is None:
            return np.zeros(len(self), dtype=np.bool_)
        return self._overlaps.exact[self._positions]

    @property
    def is_long(self) -> bool:
        """Whether the prompt is long enough to have an `eviction_harm`."""
        return self._entry.long_prompt is not None

    @property
    def eviction_harm(self) -> Column:
        """The share of the room that the prompt needs which would come from returning contexts.

        It counts the room on all of a target's tiers, and is 0 where that is unknown.
        """
        if self._harm is None:
            harm = Harm(self._table, self._model, self._entry, self.now)
            self._harm = harm.on(self._positions, self._select(self._overlaps.disk))
        return self._harm

    @property
    def _zeros(self) -> Column:
        """numpy compares with a column of them twice as quickly as with one."""
        return self._model.zeros if self._everyone else self._model.zeros[: len(self)]

    def _overlap(self, column: Column) -> Column:
        if not self._reads_cache:
            raise UndeclaredInput("a part that reads overlaps must declare Input.CACHE")
        return self._select(column)

    def _select(self, by_position: Column) -> Column:
        return by_position if self._everyone else by_position[self._positions]

    def _column(self, column: int) -> Column:
        values = self._table.readonly[column]
        return values if self._rows is None else values[self._rows]

    def _keep(self, keep: Mask, reason: str) -> bool:
        """Rule out the others, for that reason. False if none is left."""
        if not keep.all():
            excluded = *self._excluded, Exclusion(reason, self._positions[~keep])
            self._become(self._positions[keep], excluded)
        return len(self) > 0

    def _prefer(self, keep: Mask, reason: str) -> bool:
        """Keep only these, unless that leaves none."""
        return bool(keep.any()) and self._keep(keep, reason)

    def _become(self, positions: Rows, excluded: tuple[Exclusion, ...]) -> None:
        model = self._model
        self._positions, self._excluded = positions, excluded
        self._harm = None
        self._everyone = len(positions) == len(model.targets)
        self._rows = None if self._everyone and model.is_whole_table else model.rows[positions]
