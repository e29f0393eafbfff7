"""The prompts of running requests, as a radix tree of block keys: eight bytes a distinct block."""

from array import array
from collections.abc import Iterator

from actors.blockkeys import shared_length


class Run:
    """Consecutive blocks that the same requests use."""

    __slots__ = ("block_tokens", "children", "keys", "parent", "users")

    def __init__(self, parent: "Run | None", keys: "array[int]", block_tokens: float) -> None:
        self.parent = parent
        self.keys = keys
        self.block_tokens = block_tokens
        self.children: dict[int, Run] = {}  # by first key
        self.users: dict[int, int] = {}  # requests, by target
        if parent:
            parent.children[keys[0]] = self

    @property
    def tokens(self) -> float:
        return len(self.keys) * self.block_tokens

    def upwards(self) -> "Iterator[Run]":
        run = self
        while run.parent:
            yield run
            run = run.parent


class ActiveBlocks:
    def __init__(self) -> None:
        self.root = Run(None, array("Q"), 0)

    def shared(self, keys: list[int]) -> dict[int, float]:
        """By target: the leading tokens of this prompt that a running request uses there."""
        shared: dict[int, float] = {}
        tokens = 0.0
        for run, blocks in self._path(keys):
            tokens += blocks * run.block_tokens
            shared |= dict.fromkeys(run.users, tokens)
        return shared

    def add(self, target: int, keys: list[int], block_tokens: float) -> Run:
        """Returns the prompt's last run, which stays valid until it is given to `remove`."""
        last, depth = self.root, 0
        for run, blocks in list(self._path(keys)):
            last = run if blocks == len(run.keys) else _split(run, blocks)
            depth += blocks
        if depth < len(keys):
            last = Run(last, array("Q", keys[depth:]), block_tokens)
        for run in last.upwards():
            run.users[target] = run.users.get(target, 0) + 1
        return last

    def remove(self, target: int, last: Run) -> None:
        for run in last.upwards():
            assert run.parent
            run.users[target] -= 1
            if not run.users[target]:
                del run.users[target]
            if not run.users:
                del run.parent.children[run.keys[0]]
            elif len(run.children) == 1:
                (child,) = run.children.values()
                if child.users == run.users and child.block_tokens == run.block_tokens:
                    child.keys, child.parent = run.keys + child.keys, run.parent
                    run.parent.children[run.keys[0]] = child

    def _path(self, keys: list[int]) -> Iterator[tuple[Run, int]]:
        """The runs that the prompt enters, and how many blocks of each it shares."""
        parent, depth = self.root, 0
        while depth < len(keys) and (run := parent.children.get(keys[depth])):
            blocks = shared_length(run.keys, keys, depth)
            yield run, blocks
            if blocks < len(run.keys):
                return
            parent, depth = run, depth + blocks


def repeated_tokens(target: int, last: Run) -> float:
    """How much of a running prompt another request on its target uses too."""
    return sum(run.tokens for run in last.upwards() if run.users[target] > 1)


def _split(run: Run, blocks: int) -> Run:
    """`run` keeps its tail, because requests hold on to their last run."""
    head = Run(run.parent, run.keys[:blocks], run.block_tokens)
    head.users = dict(run.users)
    run.keys, run.parent = run.keys[blocks:], head
    head.children[run.keys[0]] = run
    return head
