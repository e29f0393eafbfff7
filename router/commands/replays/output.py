"""What a replay shows in the terminal."""

import sys
from collections.abc import Callable

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Column, Table
from rich.text import Text

from router.sim.replay.results import HEADINGS, Record, Result

Replay = Callable[[Record], None]
Runs = dict[str, list[Result]]


def run_all(
    replays: dict[str, Replay], total: float, done: Callable[[list[Result]], float]
) -> Runs:
    """One after another, each with a bar that shows `done` out of `total`."""
    runs: Runs = {name: [] for name in replays}
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as progress:
        bars = {name: progress.add_task(name.replace("[", r"\["), total=total) for name in runs}
        for name, start in replays.items():

            def record(result: Result, name: str = name) -> None:
                runs[name].append(result)
                progress.update(bars[name], completed=done(runs[name]))

            start(record)
            progress.update(bars[name], completed=total)
    return runs


def print_table(summary: str, headings: tuple[str, ...], rows: list[list[str]]) -> None:
    figures = (Column(h.replace(" ", "\n"), justify="right", no_wrap=True) for h in headings)
    gap = (0, 1) if headings == HEADINGS else (0, 1, 0, 0)  # to fit 80 columns
    table = Table(Column("Run", overflow="fold"), *figures, box=None, padding=gap, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    Console().print(Text(f"\n{summary}\n"), table, "", soft_wrap=False)


def say(text: str) -> None:
    Console().print(Text(text), soft_wrap=not sys.stdout.isatty())
