"""Picks a few samples out of Prometheus text without parsing the rest."""

from typing import NamedTuple

from router.engines.client import MAX_RANKS, as_amount

_MAX_LINES = 8 * MAX_RANKS
_MAX_LINE_BYTES = 16384


class Sample(NamedTuple):
    labels: bytes  # each one preceded by a comma
    value: float

    def label(self, name: str) -> str:
        """Empty if absent. Meant for numbers and plain words: escapes are not undone."""
        rest = self.labels.partition(b',%b="' % name.encode())[2]
        return rest.partition(b'"')[0].decode("ascii", "replace")


def samples(text: bytes, name: str) -> list[Sample]:
    """The series of exactly this name."""
    wanted = name.encode()
    found = []
    end = 0
    for _ in range(_MAX_LINES):
        start = text.find(wanted, end)
        if start < 0:
            break
        end = text.find(b"\n", start)
        if end < 0:
            end = len(text)
        if (start and text[start - 1] != ord("\n")) or end - start > _MAX_LINE_BYTES:
            continue
        line = text[start + len(wanted) : end]
        if line.startswith((b"{", b" ")):
            labels, _, figures = line.rpartition(b"}")
            try:
                found.append(Sample(b"," + labels[1:], as_amount(float(figures.split()[0]))))
            except (ValueError, IndexError):
                continue
    return found


def by_rank(text: bytes, name: str, rank_label: str) -> dict[int, float]:
    """One figure a rank. Further series repeat the total or split it, so the largest is right."""
    figures: dict[int, float] = {}
    for sample in samples(text, name):
        label = sample.label(rank_label) or "0"
        if len(label) < 5 and label.isdecimal() and (rank := int(label)) < MAX_RANKS:
            figures[rank] = max(sample.value, figures.get(rank, 0.0))
    return figures
