"""Finds where a hybrid model can resume, from the events of its sparse cache groups. No I/O.

A sparse group, of sliding-window or Mamba layers, keeps only a few blocks of each prompt. A
checkpoint is the end of a block at which every such group has what it needs to go on.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

from actors.subscriber.mirror import TierMirror
from messages.cache import Checkpoints, Tier
from messages.feed import EngineStored

_WINDOW_KINDS = ("sliding_window", "sliding_window_mla")
_MAX_GROUPS = 256
_MOST_NEEDED, _MOST_RATIO = 4096, 256  # blocks in a window; and between two groups' block sizes
_ROOT, _UNKNOWN = -1, -2  # in place of a parent's hash

_Copies = Counter[int]  # by the engine's hash


class _Windows:
    """The groups that need the same number of blocks, of the same size, before a checkpoint."""

    def __init__(self, block_size: int, needed: int) -> None:
        self.block_size, self.needed = block_size, needed
        self.groups: list[_Copies] = []
        self._parents: dict[int, int] = {}
        self._children: dict[int, list[int]] = {}
        self._runs = {_ROOT: needed}  # how many blocks in a row they all hold, up to each

    def ends_at(self, block: int) -> bool:
        return self._runs.get(block) == self.needed

    def place(self, blocks: list[int], full_parents: dict[int, int], full_size: int) -> None:
        """An event lists blocks in order, but not where it skips some. Full attention's tells."""
        in_full_block, start = max(1, full_size // self.block_size), 0
        for end, block in enumerate(blocks, 1):
            if block in full_parents:
                parent = block if end - start == in_full_block else _UNKNOWN
                for _ in range(max(1, self.block_size // full_size)):
                    parent = full_parents.get(parent, _UNKNOWN)
                for child in blocks[start:end]:
                    if parent != _UNKNOWN and child not in self._parents:
                        self._parents[child] = parent
                        self._children.setdefault(parent, []).append(child)
                    parent = child
                start = end

    def settle(self, touched: Iterable[int]) -> Iterator[int]:
        """Gives the further blocks at which a window has become whole, or has stopped being so."""
        runs, pending = self._runs, list(touched)[::-1]
        while pending:
            block = pending.pop()
            holders = sum(block in copies for copies in self.groups)
            run = 0
            if holders == len(self.groups):
                run = min(self.needed, runs.get(self._parents.get(block, _UNKNOWN), 0) + 1)
            elif not holders and (parent := self._parents.pop(block, None)) is not None:
                self._children[parent].remove(block)
                if not self._children[parent]:
                    del self._children[parent]
            if run != (before := runs.pop(block, 0)):
                pending += self._children.get(block, ())
                if self.needed in (run, before):
                    yield block
            if run:
                runs[block] = run


class SparseGroups:
    """Of one rank. It is told each event of a batch, and then settles."""

    def __init__(self) -> None:
        self.checkpoints: Checkpoints | None = None  # as in `PublisherStatus`
        self._shapes: dict[int, tuple[int, int]] = {}  # by group: block size, and blocks needed
        self.clear()

    def __contains__(self, group: int | None) -> bool:
        return group in self._shapes

    def __len__(self) -> int:
        """The blocks that the fullest group holds on one tier."""
        return max(map(len, self._copies.values()), default=0)

    def clear(self) -> None:
        self.mirrors = defaultdict[Tier, TierMirror](TierMirror)  # of the checkpoints
        self._copies = defaultdict[tuple[Tier, int], _Copies](Counter)
        self._windows: dict[tuple[int, int], _Windows] = {}
        self._touched = defaultdict[Tier, dict[int, None]](dict)
        self._unplaced: dict[tuple[_Windows, tuple[int, ...]], None] = {}
        for group in self._shapes:
            self._join_windows(group)

    def store(self, event: EngineStored, tier: Tier, blocks: list[int]) -> None:
        if (group := event.group_idx) is None:
            self.checkpoints = "presumed"
            return
        if tier == "device":
            self._learn_shape(group, event)
        if shape := self._shapes.get(group):
            self._copies[tier, group].update(blocks)
            self._touched[tier].update(dict.fromkeys(blocks))
            if tier == "device" and shape[1] > 1:
                self._unplaced[self._windows[shape], tuple(blocks)] = None

    def remove(self, group: int, tier: Tier, blocks: list[int]) -> None:
        copies, touched = self._copies[tier, group], self._touched[tier]
        for block in blocks:
            if (count := copies.pop(block, 0)) > 1:
                copies[block] = count - 1
            elif count:
                touched[block] = None

    def settle(
        self,
        full_stores: list[tuple[int | None, list[int]]],
        full_size: int,
        key_of: Callable[[int], int | None],
    ) -> Iterator[tuple[Tier, list[int], list[int]]]:
        """`full_stores` are the batch's. Gives the keys of the checkpoints lost, and gained."""
        self._place(full_stores, full_size)
        touched, self._touched = self._touched, defaultdict(dict)
        for tier, blocks in touched.items():
            if tier == "device":
                changed = [each for one in self._windows.values() for each in one.settle(blocks)]
                blocks.update(dict.fromkeys(changed))
            mirror, lost, gained = self.mirrors[tier], [], {}
            for block in blocks:
                is_known = mirror.key_of(block) is not None
                if is_known != self._resumes_at(tier, block):
                    if is_known:
                        lost.append(block)
                    elif (key := key_of(block)) is not None:
                        gained[block] = key
            yield tier, mirror.remove(lost, {}), mirror.store(gained, gained.values())

    def _resumes_at(self, tier: Tier, block: int) -> bool:
        if tier == "device":
            return all(windows.ends_at(block) for windows in self._windows.values())
        # A window is offloaded in chunks, of which only the last block is named.
        return all(block in self._copies[tier, group] for group in self._shapes)

    def _place(self, full_stores: list[tuple[int | None, list[int]]], full_size: int) -> None:
        unplaced, self._unplaced = self._unplaced, {}
        if not (unplaced and full_stores):
            return
        parents: dict[int, int] = {}
        for parent, blocks in full_stores:
            first = _ROOT if parent is None else parent
            parents.update(zip(blocks, [first, *blocks], strict=False))
        for windows, listed in unplaced:
            smaller, larger = sorted((full_size, windows.block_size))
            if larger % smaller or larger > _MOST_RATIO * smaller:
                self.checkpoints = "presumed"
            else:
                windows.place(list(listed), parents, full_size)

    def _learn_shape(self, group: int, event: EngineStored) -> None:
        size, needed = event.block_size or 1, 1
        window = event.kv_cache_spec_sliding_window or 0
        if event.kv_cache_spec_kind in _WINDOW_KINDS and 0 < window <= _MOST_NEEDED * size:
            needed = max(1, -(-(window - 1) // size))
        elif event.kv_cache_spec_kind != "mamba":  # its events do not say what it needs
            self.checkpoints = "presumed"
        if group not in self._shapes and len(self._shapes) < _MAX_GROUPS:
            self._shapes[group] = size, needed
            self._join_windows(group)
        # State inside a block comes in a smaller size, and without the tokens that would place it.
        is_regular = self._shapes.get(group) == (size, needed)
        self.checkpoints = (self.checkpoints or "announced") if is_regular else "presumed"

    def _join_windows(self, group: int) -> None:
        shape = self._shapes[group]
        windows = self._windows.setdefault(shape, _Windows(*shape))
        windows.groups.append(self._copies["device", group])
