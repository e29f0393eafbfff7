"""One self-contained HTML page: the table, and plots as inline SVG."""

import math
from collections.abc import Container
from html import escape
from typing import NamedTuple

import numpy as np

from messages.routing import Column
from router.sim.replay.results import (
    AGENT_HEADINGS,
    AGENT_LEGEND,
    HEADINGS,
    AgentSummary,
    Result,
    failures,
    summarise,
)
from router.sim.replay.sizing import LatencyTarget

_COLOURS = ("#d9480f", "#1c7ed6", "#2f9e44", "#9c36b5", "#c99700", "#0ca6a6", "#868e96")
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _PAD = 520, 300, 58, 44, 14
_TIME_SLICES = 40
_SHORTEST_SECS = 1e-3
# Up to p99.9, evenly spaced on an axis where each further nine takes the same room.
_NINES = np.linspace(0, 3, 120)
_NINES_TICKS = {0: "p0", math.log10(2): "p50", 1: "p90", 2: "p99", 3: "p99.9"}

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: 0 } h2 { font-size: 1rem; margin: 1.5rem 0 0 }
.table { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .35rem .7rem; text-align: right; border-bottom: 1px solid #8884 }
th { white-space: nowrap } th:first-child { text-align: left } .best { font-weight: 700 }
th svg { width: 28px; height: 10px; margin-right: .5rem }
.plots { display: grid; gap: 0 2rem;
  grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr)) }
text { fill: currentColor; font-size: 12px } line { stroke: #8884 }
circle { fill: Canvas; stroke-width: 2; stroke-dasharray: none }
polyline { fill: none; stroke-width: 2; stroke-linejoin: round }
"""


class _Axis(NamedTuple):
    title: str
    ticks: dict[float, str]  # the first and the last are its ends

    def place(self, values: Column, start: float, end: float) -> Column:
        return np.interp(values, (min(self.ticks), max(self.ticks)), (start, end))


_Lines = dict[str, tuple[Column, Column]]  # by run: positions along x and y


def render_report(runs: dict[str, list[Result]], about: str) -> str:
    pens = {name: _pen(number) for number, name in enumerate(runs)}
    good = {
        name: np.array([(r.at, r.first_token_secs, r.total_secs) for r in results if not r.error])
        for name, results in runs.items()
        if any(not result.error for result in results)
    }
    span = max([1.0, *(float(rows[:, 0].max()) for rows in good.values())])
    percentile = _Axis("Percentile of requests", _NINES_TICKS)
    arrival = _Axis("Arrival, seconds into the run", _round_ticks(span))
    plots = []
    for column, title in ((1, "Time to first token"), (2, "End-to-end time")) if good else ():
        tails = {n: (_NINES, np.quantile(r[:, column], 1 - 0.1**_NINES)) for n, r in good.items()}
        means = {n: _slice_means(r[:, 0], r[:, column], span) for n, r in good.items()}
        plots.append(_log_plot(title, percentile, tails, pens))
        plots.append(_log_plot(f"{title}, mean over time", arrival, means, pens))
    errors = [f"{name}: {line}" for name in runs for line in failures(runs[name])]
    about += " Times are in seconds: TTFT to the first token, E2E to the last."
    return _page(
        f"{about} The best of each column is bold.", _latency_table(runs, pens), errors, plots
    )


def render_agent_report(
    runs: dict[str, dict[int, AgentSummary]], about: str, errors: list[str]
) -> str:
    """`runs` has each policy's figures, by the number of agents."""
    pens = {name: _pen(number) for number, name in enumerate(runs)}
    rows = [
        _row(name, pens[name], [f"<td>{cell}</td>" for cell in (agents, *summary.cells())])
        for name in runs
        for agents, summary in runs[name].items()
    ]
    lines = {
        name: (np.array([*run]), np.array([summary.turns_per_sec for summary in run.values()]))
        for name, run in runs.items()
    }
    x = _Axis("Agents", _round_ticks(max(agents.max() for agents, _ in lines.values())))
    y = _Axis("Turns a second", _round_ticks(max(rate.max() for _, rate in lines.values()) or 1))
    plot = _plot("Throughput", x, y, lines, pens, dotted=lines)
    return _page(
        f"{about} {AGENT_LEGEND}", _table(("Agents", *AGENT_HEADINGS), rows), errors, [plot]
    )


def render_sizing_report(
    runs: dict[int, list[Result]],
    target: LatencyTarget,
    notes: list[str],
    headings: tuple[str, ...],
    cells: list[list[str]],
) -> str:
    """`runs` are by the number of workers. The first note is the answer."""
    x = _Axis("Workers", _round_ticks(max(*runs, 4)))
    goal = np.array([0, max(x.ticks)]), np.full(2, target.secs)
    pens = {"Simulated": _pen(1), "Target": f'stroke="{_COLOURS[0]}" stroke-dasharray="6 3"'}
    curves: list[tuple[str, list[float], _Lines]] = [
        (f"{target.name}, and the target", [*map(target.reached, runs.values())], {"Target": goal}),
        ("Mean end-to-end time", [summarise(each).mean_total for each in runs.values()], {}),
    ]
    plots = []
    for title, secs, more in curves:
        if (known := np.isfinite(secs)).any():
            curve = {"Simulated": (np.array([*runs])[known], np.array(secs)[known])}
            plots.append(_log_plot(title, x, curve | more, pens, dotted=curve))
    rows = [
        f'<tr><th scope="row">{escape(name)}</th><td>{"</td><td>".join(figures)}</td></tr>'
        for name, *figures in cells
    ]
    return _page(notes[0], _table(headings, rows), notes[1:], plots)


def _page(about: str, table: str, remarks: list[str], plots: list[str]) -> str:
    notes = "".join(f"<p>{escape(remark)}</p>" for remark in remarks)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>warmroute replay</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<style>{_STYLE}</style><h1>warmroute replay</h1><p>{escape(about)}</p>"
        f'{table}{notes}<div class="plots">{"".join(plots)}</div></html>\n'
    )


def _pen(number: int) -> str:
    dashes = ("none", "6 3", "2 3")[number // len(_COLOURS) % 3]
    return f'stroke="{_COLOURS[number % len(_COLOURS)]}" stroke-dasharray="{dashes}"'


def _latency_table(runs: dict[str, list[Result]], pens: dict[str, str]) -> str:
    summaries = {name: summarise(results) for name, results in runs.items()}
    figures = np.array(list(summaries.values()))
    best = [*np.fmin.reduce(figures[:, :-2]), np.fmax.reduce(figures[:, -2]), math.nan]
    rows = []
    for name, summary in summaries.items():
        cells = [
            f'<td class="best">{cell}</td>' if value == top else f"<td>{cell}</td>"
            for cell, value, top in zip(summary.cells(), summary, best, strict=True)
        ]
        rows.append(_row(name, pens[name], cells))
    return _table(HEADINGS, rows)


def _row(name: str, pen: str, cells: list[str]) -> str:
    key = f'<svg aria-hidden="true"><polyline points="0,5 28,5" {pen}/></svg>'
    return f'<tr><th scope="row">{key}{escape(name)}</th>{"".join(cells)}</tr>'


def _table(headings: tuple[str, ...], rows: list[str]) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in ("Run", *headings))
    return f'<div class="table"><table><tr>{head}</tr>{"".join(rows)}</table></div>'


def _slice_means(at: Column, secs: Column, span: float) -> tuple[Column, Column]:
    slices = np.minimum(at / span * _TIME_SLICES, _TIME_SLICES - 1).astype(int)
    counts = np.bincount(slices)
    filled = np.flatnonzero(counts)
    return (filled + 0.5) * span / _TIME_SLICES, np.bincount(slices, secs)[filled] / counts[filled]


def _round_ticks(span: float) -> dict[float, str]:
    power = 10 ** math.floor(math.log10(span / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 >= span)
    return {n * step: f"{n * step:g}" for n in range(math.ceil(span / step) + 1)}


def _log_ticks(low: float, high: float) -> dict[float, str]:
    factors = (1,) if high - low > 3 else (1, 2, 5)
    powers = range(math.floor(low) - 1, math.ceil(high) + 2)
    marks = {math.log10(f) + p: f"{f * 10.0**p:g}" for p in powers for f in factors}
    first, last = max(m for m in marks if m <= low), min(m for m in marks if m > high)
    return {mark: label for mark, label in marks.items() if first <= mark <= last}


def _log_plot(
    title: str, x: _Axis, lines: _Lines, pens: dict[str, str], dotted: Container[str] = ()
) -> str:
    logs = {n: (at, np.log10(np.maximum(secs, _SHORTEST_SECS))) for n, (at, secs) in lines.items()}
    everything = np.concatenate([secs for _, secs in logs.values()])
    y = _Axis("Seconds, log scale", _log_ticks(everything.min(), everything.max()))
    return _plot(title, x, y, logs, pens, dotted)


def _plot(
    title: str, x: _Axis, y: _Axis, lines: _Lines, pens: dict[str, str], dotted: Container[str]
) -> str:
    right, floor = _WIDTH - 2 * _PAD, _HEIGHT - _BOTTOM
    parts = []
    for at, label in zip(
        x.place(np.array([*x.ticks]), _LEFT, right), x.ticks.values(), strict=True
    ):
        parts.append(f'<line x1="{at:.0f}" x2="{at:.0f}" y1="{_PAD}" y2="{floor}"/>')
        parts.append(f'<text x="{at:.0f}" y="{floor + 16}" text-anchor="middle">{label}</text>')
    for at, label in zip(y.place(np.array([*y.ticks]), floor, _PAD), y.ticks.values(), strict=True):
        parts.append(f'<line x1="{_LEFT}" x2="{right}" y1="{at:.0f}" y2="{at:.0f}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{at + 4:.0f}" text-anchor="end">{label}</text>')
    for name in reversed(lines):  # the first run on top
        across, up = x.place(lines[name][0], _LEFT, right), y.place(lines[name][1], floor, _PAD)
        points = " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(across, up, strict=True))
        parts.append(
            f'<polyline points="{points}" {pens[name]}><title>{escape(name)}</title></polyline>'
        )
        if name in dotted:
            for a, b in zip(across, up, strict=True):
                parts.append(f'<circle cx="{a:.1f}" cy="{b:.1f}" r="3" {pens[name]}/>')
    return (
        f'<section><h2>{title}</h2><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{title}">{"".join(parts)}'
        f'<text x="{(_LEFT + right) / 2}" y="{_HEIGHT - 6}" text-anchor="middle">{x.title}</text>'
        f'<text transform="translate(12 {floor / 2}) rotate(-90)" text-anchor="middle">{y.title}'
        "</text></svg></section>"
    )
