"""The public interface for policies and classifiers, built in and installed alike."""

from collections.abc import Callable
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from msgspec import Struct

from actors.selector.view import Candidates, Input
from messages.config import Settings, about
from messages.routing import Booking, Column, Mask, Progress, Refusal, Request

__all__ = [
    "Booking",
    "Candidates",
    "Cheapest",
    "Classifier",
    "Column",
    "Filter",
    "Input",
    "Mask",
    "Picker",
    "Policy",
    "PolicyType",
    "Progress",
    "Refusal",
    "Request",
    "Scorer",
    "Settings",
    "about",
    "prefill_secs",
    "sample",
]

S = TypeVar("S", bound=Settings)
T = TypeVar("T", float, Column)

Classifier = Callable[[Request], Request | Refusal]


class Part:
    """One step of a policy. It hears of the bookings that its policy makes."""

    inputs: ClassVar[Input] = Input.NONE

    def booked(self, request: Request, booking: Booking) -> None:
        """Keep as little of `request` as you can: it holds the prompt's keys."""

    def progressed(self, progress: Progress) -> None:
        """Called only if the policy sets `tracks_output`, or a reservation reports it."""

    def released(self, attempt: int) -> None:
        """Called once for each `booked`."""


class Filter(Part):
    def keep(self, request: Request, candidates: Candidates) -> Mask:
        raise NotImplementedError


class Scorer(Part):
    def score(self, request: Request, candidates: Candidates) -> dict[str, Column]:
        """Named, finite terms. All scorers' terms add up to the cost."""
        raise NotImplementedError


class Picker(Part):
    def pick(self, request: Request, candidates: Candidates, cost: Column) -> int:
        """The index of the chosen candidate."""
        raise NotImplementedError


class Cheapest(Picker):
    """The lowest cost. Among those within `margin` of it, the one chosen least recently."""

    def __init__(self, margin: float = 0.0) -> None:
        self._margin = margin

    def pick(self, request: Request, candidates: Candidates, cost: Column) -> int:
        lowest = cost[cost.argmin()]
        tied = cost <= lowest + abs(lowest) * self._margin
        return int(np.where(tied, candidates.last_chosen, np.inf).argmin())


class Policy(Struct, frozen=True, kw_only=True):
    filters: tuple[Filter, ...] = ()
    scorers: tuple[Scorer, ...] = ()
    picker: Picker = Cheapest()
    binds_late: bool = False  # wait in the router until the chosen worker is nearly free
    tracks_output: bool = False  # ask the gateway for `Progress`


class PolicyType(Struct, Generic[S], frozen=True):
    """What a policy's module registers. `build` runs once for each model and role."""

    settings: type[S]
    build: Callable[[S], Policy]


AnyPolicyType = PolicyType[Any]


def prefill_secs(prompt_tokens: int, cached: T) -> T:
    """Time to prefill on the reference engine: linear, plus attention over the context."""
    return (prompt_tokens - cached) * ((32e-6 + 0.525e-9 * prompt_tokens) + 0.525e-9 * cached)


def sample(candidates: Candidates, cost: Column, temperature: float) -> int:
    """A random candidate: one of the cheapest, or any with softmax weights if warmer than 0."""
    lowest, spread = cost.min(), np.ptp(cost)
    if temperature <= 0 or spread == 0:
        cheapest = np.flatnonzero(cost == lowest)
        return int(cheapest[candidates.random.randrange(len(cheapest))])
    weights = np.exp((lowest - cost) / (spread * temperature)).cumsum()
    return int(weights.searchsorted(candidates.random.random() * weights[-1]))
