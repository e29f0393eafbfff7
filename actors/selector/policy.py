"""The public interface for policies and classifiers, built in and installed alike."""

from collections.abc import Callable
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import DTypeLike, NDArray

from actors.selector.classifier import Classifier, FleetClassifier, FleetView, RankView
from actors.selector.columns import lowest
from actors.selector.loads.reference_time import T, prefill_secs
from actors.selector.placement.candidates import Candidates, Input
from messages.config import Config, Settings, about
from messages.fleet import Target
from messages.routing import Booking, Column, Mask, Progress, Refusal, Request

__all__ = [
    "Booking",
    "Candidates",
    "Cheapest",
    "Classifier",
    "Column",
    "Config",
    "Filter",
    "FleetClassifier",
    "FleetView",
    "Input",
    "Mask",
    "PerTarget",
    "Picker",
    "Policy",
    "PolicyType",
    "Progress",
    "RankView",
    "Refusal",
    "Request",
    "Sampled",
    "Scorer",
    "Settings",
    "T",
    "Target",
    "about",
    "least_loaded",
    "prefill_secs",
    "sample",
]

S = TypeVar("S", bound=Settings)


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
    _applied_rule: str | None = None  # in its last pick, for the explanation

    def pick(self, request: Request, candidates: Candidates, cost: Column) -> int:
        """The index of the chosen candidate."""
        raise NotImplementedError


class Cheapest(Picker):
    """The lowest cost. Among those within `margin` of it, the one chosen least recently."""

    def __init__(self, margin: float = 0.0) -> None:
        self._margin = margin

    def pick(self, request: Request, candidates: Candidates, cost: Column) -> int:
        least, last_chosen = lowest(cost), candidates.last_chosen
        most = least + abs(least) * self._margin
        if cost.item(longest_ago := last_chosen.argmin()) <= most:  # usual in a large, quiet pool
            return int(longest_ago)
        (tied,) = (cost <= most).nonzero()
        return tied.item(last_chosen[tied].argmin())


class Sampled(Picker):
    """The lowest cost, with ties broken at random."""

    def pick(self, request: Request, candidates: Candidates, cost: Column) -> int:
        return sample(candidates, cost, 0)


class Policy(Struct, frozen=True, kw_only=True):
    filters: tuple[Filter, ...] = ()
    scorers: tuple[Scorer, ...] = ()
    picker: Picker = Cheapest()
    binds_late: bool = False  # wait in the router until the chosen worker is nearly free
    tracks_output: bool = False  # ask the gateway for `Progress`
    spares_caches: bool = False  # hold a cold prompt while it would evict returning contexts


class PolicyType(Struct, Generic[S], frozen=True):
    """What a policy's module registers. `build` runs once for each model and role."""

    settings: type[S]
    build: Callable[[S], Policy]
    # Gives the settings to build with, in the light of the whole configuration, or a ValueError.
    resolve: Callable[[S, Config], S] | None = None


AnyPolicyType = PolicyType[Any]


class PerTarget:
    """A column of your own, computed again only when the model's targets change."""

    def __init__(self, compute: Callable[[Target], object], dtype: DTypeLike) -> None:
        self._compute = compute
        self._targets: tuple[Target, ...] = ()
        self._values: NDArray[Any] = np.array([], dtype)

    def __call__(self, candidates: Candidates) -> NDArray[Any]:
        targets = candidates._model.pools.targets
        if targets is not self._targets:
            self._values = np.array(list(map(self._compute, targets)), self._values.dtype)
            self._targets = targets
        return self._values[candidates._positions]


def least_loaded(candidates: Candidates, among: Mask | None = None) -> int:
    """Fewest running, then fewest routed so far, then first."""
    running = candidates.running if among is None else np.where(among, candidates.running, np.inf)
    return int(np.where(running == running.min(), candidates.routed, np.inf).argmin())


def sample(candidates: Candidates, cost: Column, temperature: float) -> int:
    """A random candidate: one of the cheapest, or any with softmax weights if warmer than 0."""
    least, spread = lowest(cost), np.ptp(cost)
    if temperature <= 0 or spread == 0:
        cheapest = np.flatnonzero(cost == least)
        return int(cheapest[candidates.random.randrange(len(cheapest))])
    weights = np.exp((least - cost) / spread / max(temperature, 1e-12)).cumsum()
    return int(weights.searchsorted(candidates.random.random() * weights[-1], side="right"))
