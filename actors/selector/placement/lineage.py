"""Each session's prefixes, as branches of block keys. It informs operators, never the cost."""

from array import array
from collections import OrderedDict

_SESSIONS = 16384
_BRANCHES = 8
_KEYS = 4_000_000


class Lineages:
    def __init__(self) -> None:
        self._branches: OrderedDict[int, list[array[int]]] = OrderedDict()
        self._keys = 0

    def record(self, session: str, keys: list[int]) -> None:
        """A longer prefix replaces its ancestor; one that forks becomes a further branch."""
        branches = self._branches.pop(hash(session), [])
        self._keys -= sum(map(len, branches))
        chain = array("Q", keys)
        if not any(_extends(branch, chain) for branch in branches):
            branches = [branch for branch in branches if not _extends(chain, branch)]
            branches = [*branches[1 - _BRANCHES :], chain]
        self._branches[hash(session)] = branches
        self._keys += sum(map(len, branches))
        while len(self._branches) > _SESSIONS or self._keys > _KEYS:
            self._keys -= sum(map(len, self._branches.popitem(last=False)[1]))

    def of(self, session: str) -> list[list[int]]:
        """Each branch runs from the root."""
        return [branch.tolist() for branch in self._branches.get(hash(session), ())]


def _extends(chain: "array[int]", prefix: "array[int]") -> bool:
    return len(chain) >= len(prefix) and chain[len(prefix) - 1] == prefix[-1]
