"""Figures, their targets, and the table that shows them."""

import operator
from collections import defaultdict
from dataclasses import dataclass
from statistics import median

_TESTS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge, ">": operator.gt}
_NOISE = 1.2


@dataclass
class Figure:
    name: str
    samples: list[float]
    unit: str
    test: str = ""  # without one, the figure only informs
    limit: float = 0.0
    basis: str = ""

    @property
    def value(self):
        return median(self.samples)

    @property
    def met(self):
        return _TESTS[self.test](self.value, self.limit) if self.test else None

    def line(self):
        spread = ""
        if len(self.samples) > 1 and self.value:
            spread = f"±{(max(self.samples) - min(self.samples)) / 2 / self.value:.0%}"
        target = f"{self.test} {_number(self.limit)} {self.basis}" if self.test else ""
        verdict = {True: "met", False: "MISSED", None: ""}[self.met]
        shown = f"{self.name:<58}{_number(self.value):>10} {self.unit:<6}{spread:>5}"
        return f"  {shown}  {target:<30}{verdict}".rstrip()


def _number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def growth(name, usual, tenfold):
    """Ten times the work may cost ten times as much, and a fifth more for noise."""
    return Figure(name, [tenfold / usual], "times", "<=", 10 * _NOISE, "(linear, +20%)")


def interleaved(contestants, repeats):
    """Calls each in turn, so that all meet the same noise. Gives samples by (name, measure)."""
    samples = defaultdict(list)
    for _ in range(repeats):
        for name, run in contestants.items():
            for measure, value in run().items():
                samples[name, measure].append(value)
    return samples
