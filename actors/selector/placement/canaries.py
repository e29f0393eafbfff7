"""Splits a model's conversations between sides of its workers, and compares how they fare.

A side is the workers with one of the labels in the model's `shares`, or else the rest.
"""

from bisect import bisect_left
from collections.abc import Mapping
from copy import deepcopy

import numpy as np
from xxhash import xxh3_64_intdigest

from actors.selector.loads.bookings import OpenBooking
from actors.selector.loads.table import ModelRows, Table
from messages.canaries import LATENCY_BOUNDS, REST, Latencies, Side, Tally
from messages.config import Config
from messages.routing import Finished, Mask, Request

Shares = Mapping[str, float]  # by label


def side_of(request: Request, shares: Shares) -> str:
    """Drawn from the conversation alone, so all replicas agree, and nothing is remembered."""
    prompt, agent = request.prompt, request.agent
    named = request.session or (agent.session if agent else request.routing_key)
    whole_prompt = prompt.head and (prompt.head, prompt.rough[-1:])
    conversation = named or request.opening or whole_prompt or request.id
    draw = xxh3_64_intdigest(repr((request.model, request.tenant, conversation)).encode()) / 2**64
    for label, share in shares.items():
        if (draw := draw - share) < 0:
            return label
    return REST


def members(model: ModelRows, shares: Shares, side: str) -> Mask:
    return model.labelled(side) if side != REST else ~_with_any(model, list(shares))


def closed(model: ModelRows, shares: Shares) -> Mask:
    """The targets that serve only requests which require their label."""
    return _with_any(model, [label for label, share in shares.items() if not share])


def _with_any(model: ModelRows, labels: list[str]) -> Mask:
    found = np.zeros(len(model.targets), dtype=np.bool_)
    for label in labels:
        found |= model.labelled(label)
    return found


class Comparison:
    """Counts attempts and not requests, since a retry would hide a canary's failure."""

    def __init__(self, table: Table, config: Config) -> None:
        self._table = table
        self._tallies: dict[tuple[str, str], Tally] = {}  # by model and side
        self.configure(config)

    def configure(self, config: Config) -> None:
        self.shares = {name: each.shares for name, each in config.models.items() if each.shares}
        sides = ((name, side) for name, shares in self.shares.items() for side in (REST, *shares))
        self._tallies = {key: self._tallies.get(key) or Tally() for key in sides}

    def first_token(self, booking: OpenBooking | None, at: float) -> None:
        if not (booking and booking.booked.streamed):
            return
        if booking.booked.attempt in booking.target.prefilling and (tally := self._of(booking)):
            _observe(tally.first_token, at - booking.booked.at)

    def ended(self, booking: OpenBooking, finished: Finished) -> None:
        if tally := self._of(booking):
            tally.attempts[finished.outcome] += 1
            if finished.outcome == "ok":
                _observe(tally.duration, finished.at - booking.booked.at)

    def sides(self) -> list[Side]:
        found = []
        for (name, side), tally in self._tallies.items():
            shares, model = self.shares[name], self._table.models.get(name)
            own = np.flatnonzero(members(model, shares, side)).tolist() if model else []
            targets = [model.targets[position] for position in own] if model else []
            found.append(
                Side(
                    model=name,
                    name=side,
                    share=shares.get(side, max(0.0, round(1 - sum(shares.values()), 9))),
                    available_workers=len({each.worker.id for each in targets if each.usable}),
                    tally=deepcopy(tally),
                )
            )
        return found

    def _of(self, booking: OpenBooking) -> Tally | None:
        booked = booking.booked
        shares, model = self.shares.get(booked.model), self._table.models.get(booked.model)
        if booked.remote or not shares or not model:
            return None
        if (position := model.positions.get(booking.target)) is None:
            return None  # its worker has left
        side = next((label for label in shares if model.labelled(label)[position]), REST)
        return self._tallies[booked.model, side]


def _observe(latencies: Latencies, secs: float) -> None:
    latencies.counts[bisect_left(LATENCY_BOUNDS, secs)] += 1
    latencies.total_secs += secs
