"""What a long prompt would evict on each target."""

import numpy as np

from actors.selector.loads.model_rows import ModelRows
from actors.selector.loads.table import Table
from actors.selector.loads.targets import USABLE_KV, Col, TargetState
from actors.selector.pending import PendingRequest
from actors.selector.pressure.long_prompts import LONG_PROMPT_TOKENS
from actors.selector.pressure.returns import Context
from actors.selector.pressure.rooms import room_of
from messages.routing import Column, Rows

HARMFUL = 0.4

_MOST_ASSESSED, _ASSESSED_IF_WARM = 32, 2  # targets
_USABLE_IF_TIERED = 0.82  # its device is full long before, so more contexts would only queue
_WORTH_IF_OWED = 2.0  # so a key with more room than another evicts its own contexts first
_CLEARLY_MORE = 1.1  # or two keys with about the same room would evict each other in turn


class Harm:
    """The share of the room that a prompt needs which would come from contexts about to return."""

    def __init__(self, table: Table, model: ModelRows, entry: PendingRequest, now: float) -> None:
        self._table, self._model, self._entry, self._now = table, model, entry, now
        self._contexts = table.contexts[model.pools.name]

    def on(self, positions: Rows, cached: Column) -> Column:
        harm, entry, model = np.zeros(len(positions)), self._entry, self._model
        long = entry.long_prompt
        if not long or not self._contexts.returns.are_known(self._now):
            return harm
        needed = np.maximum(long.tokens - cached * long.scale, entry.cold_tokens)
        assessed = np.arange(len(positions))
        most = _MOST_ASSESSED if needed.min() > LONG_PROMPT_TOKENS else _ASSESSED_IF_WARM
        if len(positions) > most:  # the likeliest choices stand for the others
            active = self._table.readonly[Col.ACTIVE_TOKENS][model.rows[positions]]
            assessed = np.append((needed + active).argsort()[:most], needed.argmin())
        needs = zip(positions[assessed].tolist(), needed[assessed].tolist(), strict=True)
        found = [
            self._on_one(model.targets[position], tokens, long.previous)
            if tokens > LONG_PROMPT_TOKENS
            else 0.0
            for position, tokens in needs
        ]
        harm[:] = max(found)
        harm[assessed] = found
        return harm

    def _on_one(self, target: TargetState, tokens: float, own: Context | None) -> float:
        returns, now = self._contexts.returns, self._now
        capacity, worker = target.cache.capacity, target.worker
        usable = _USABLE_IF_TIERED if capacity.is_tiered(worker) else USABLE_KV
        room = capacity.tokens(worker) * usable / self._contexts.token_scale
        victims, running = target.cache.evicted_by(tokens, room, own)
        lost = running * returns.soon(Context(now), now) if running else 0.0
        for context, share in victims.items():
            lost += share * returns.soon(context, now) * self._worth(context.tenant, tokens)
        return lost / tokens

    def _worth(self, tenant: int, tokens: float) -> float:
        """How much that key's contexts count: nothing if it has more than its share of the room."""
        shares, own = self._table.shares, self._entry.tenant
        if tenant == own or not shares.is_on:
            return 1.0
        theirs, ours = shares.key(tenant), shares.key(own)
        if theirs.priority != ours.priority:
            return 0.0 if theirs.priority < ours.priority else _WORTH_IF_OWED
        their_room, our_room = (
            room_of(each, self._model, self._contexts, self._now) for each in (tenant, own)
        )
        ratio = (their_room - tokens) / theirs.weight / ((our_room + tokens) / ours.weight)
        return 0.0 if ratio > _CLEARLY_MORE else _WORTH_IF_OWED if ratio < 1 else 1.0
