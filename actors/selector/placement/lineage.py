"""Each session's prefixes and where they went. It informs operators, never the cost."""

from array import array

from cachetools import FIFOCache
from msgspec import Struct
from msgspec.structs import replace

from messages.fleet import Worker
from messages.load import Branch
from messages.routing import Request

_SESSIONS = 16384
_BRANCHES = 8
_KEYS = 4_000_000


class _Branch(Struct, frozen=True):
    bare: Branch  # its prompt has no keys, which take a fifth of the room when packed
    rough: "array[int]"
    chains: "dict[int, array[int]]"

    def __len__(self) -> int:
        return len(self.rough) + sum(map(len, self.chains.values()))

    def extends(self, prefix: "_Branch") -> bool:
        ours, theirs = self.bare, prefix.bare
        same_target = (ours.worker_id, ours.rank) == (theirs.worker_id, theirs.rank)
        depth = len(prefix.rough)
        return same_target and self.rough[depth - 1 : depth] == prefix.rough[-1:]

    def unpacked(self) -> Branch:
        chains = {size: keys.tolist() for size, keys in self.chains.items()}
        prompt = replace(self.bare.prompt, rough=self.rough.tolist(), chains=chains)
        return replace(self.bare, prompt=prompt)


class Lineages:
    def __init__(self) -> None:
        self._branches = FIFOCache[int, list[_Branch]](_KEYS, _size)

    def record(self, session: str, request: Request, worker: Worker, rank: int) -> None:
        """On one target, a longer prefix replaces its ancestor. Any other is a further branch."""
        prompt, size = request.prompt, worker.facts.block_size
        bare = replace(prompt, rough=[], chains={}, shared_runs=())
        new = _Branch(
            Branch(request.model, worker.id, rank, bare),
            array("Q", prompt.rough),
            {each: array("Q", keys) for each, keys in prompt.chains.items() if each == size},
        )
        branches = self._branches.pop(hash(session), [])
        if not any(branch.extends(new) for branch in branches):
            branches = [branch for branch in branches if not new.extends(branch)]
            branches = [*branches[1 - _BRANCHES :], new]
        self._branches[hash(session)] = branches

    def of(self, session: str) -> list[Branch]:
        """As they were sent. Only the index knows how much of each is still held."""
        return [branch.unpacked() for branch in self._branches.get(hash(session), ())]


def _size(branches: list[_Branch]) -> int:
    """In keys. Every session counts for some, which bounds their number too."""
    return min(max(sum(map(len, branches)), _KEYS // _SESSIONS), _KEYS)
