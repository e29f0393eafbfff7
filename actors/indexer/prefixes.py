"""How far along a prompt each target gets, on masks of targets."""

from collections.abc import Callable, Iterable

from actors.indexer.table import Span

End = tuple[int, int]  # a mask of targets, and a number of leading blocks

# Who has a checkpoint beyond one depth and up to another, from the deepest.
CheckpointsBetween = Callable[[int, int], Iterable[End]]


def held_prefixes(spans: Iterable[Span]) -> list[End]:
    """Where each target meets its first hole, from the shallowest."""
    ends: list[End] = []
    running = depth = 0
    for mask, blocks in spans:
        remaining = running & mask if depth else mask
        if not remaining:
            break
        if depth and remaining != running:
            ends.append((running ^ remaining, depth))
        running = remaining
        depth += blocks
    if depth:
        ends.append((running, depth))
    return ends


def resumable_prefixes(held: list[End], hybrid: int, between: CheckpointsBetween) -> list[End]:
    """Takes each `hybrid` target back to its last checkpoint, in one pass from the deepest."""
    ends: list[End] = []
    seeking, at = 0, len(held)
    for holders, held_to in reversed(held):
        at -= 1
        if holders & ~hybrid:
            ends.append((holders & ~hybrid, held_to))
        if seeking := seeking | holders & hybrid:
            for mask, depth in between(held[at - 1][1] if at else 0, held_to):
                if found := seeking & mask:
                    ends.append((found, depth))
                    if not (seeking := seeking ^ found):
                        break
    return ends
