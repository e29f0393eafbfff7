"""Reductions of a column. numpy's own take several times as long on a few targets."""

from messages.routing import Column


def highest(column: Column) -> float:
    return column.item(column.argmax())


def lowest(column: Column) -> float:
    return column.item(column.argmin())
