"""Nothing that happens to the file costs more than a cold start."""

import os
import resource
import time
from random import Random

import pytest
import trio
from structlog.testing import capture_logs

from actors.runtime.replies import answer
from actors.runtime.snapshots import Published
from messages.cluster import Bound
from messages.config import Config
from messages.memory import Recollect, SessionsMemory
from router.storage import memory_file
from router.storage.memories import SealedMemories
from router.storage.memory_file import MemoryFile
from router.storage.remembering import Remembering
from router.storage.shared_key import SharedKey

PIECES = [SessionsMemory([Bound("session", n, 1.0, "http://a", 0)] * 20) for n in range(5)]


class Selector:
    """Tells `pieces`, where None stands for a crash, and collects what it is given."""

    def __init__(self, pieces=PIECES):
        self.pieces, self.taken = pieces, []

    def offer(self, message):
        if not isinstance(message, Recollect):
            self.taken += message.memories
            return answer(message.reply, None)
        if message.begin:
            self._unread = ([each] for each in self.pieces)
        some = next(self._unread, None)
        return some != [None] and answer(message.reply, some)


def file_in(folder, selector=None):
    return MemoryFile(folder, SealedMemories(selector or Selector(), 0))


async def load(folder, key_seed=0):
    await MemoryFile(folder, SealedMemories(selector := Selector(), key_seed)).load()
    return selector.taken


def contents(pieces):
    return [each.bound for each in pieces]


async def test_any_damage_loses_only_what_follows_it(tmp_path):
    await (file := file_in(tmp_path)).save()
    whole, random = file.path.read_bytes(), Random(1)
    assert contents(await load(tmp_path)) == contents(PIECES)
    for at in (*range(20), *random.sample(range(28, len(whole) - 4), 60)):
        for harmed in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x80]) + whole[at + 1 :]):
            file.path.write_bytes(harmed)
            with capture_logs() as logs:
                taken = contents(await load(tmp_path))
            assert len(taken) < len(PIECES) and taken == contents(PIECES)[: len(taken)]
            assert [line["event"] for line in logs] == ["memory file ignored"]


async def test_it_is_of_no_use_under_another_key_or_version(tmp_path, monkeypatch):
    await file_in(tmp_path).save()
    assert await load(tmp_path, key_seed=1) == []
    monkeypatch.setattr(memory_file, "MEMORY_VERSION", 99)
    assert await load(tmp_path) == []


@pytest.mark.parametrize(("secs", "ages"), [(500, [500]), (-5, [0]), (90_000, []), (-500, [])])
async def test_it_ages_by_the_wall_clock(tmp_path, monkeypatch, secs, ages):
    monkeypatch.setattr(time, "time", lambda: 2e9)
    await file_in(tmp_path, Selector(PIECES[:1])).save()
    monkeypatch.setattr(time, "time", lambda: 2e9 + secs)
    assert [each.age_secs for each in await load(tmp_path)] == ages


async def test_its_size_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(memory_file, "_MOST_BYTES", 1500)
    await (file := file_in(tmp_path)).save()
    assert file.path.stat().st_size <= 1508 and 0 < len(await load(tmp_path)) < len(PIECES)


async def test_a_full_disk_or_a_crashed_selector_leaves_the_last_file(tmp_path):
    await (file := file_in(tmp_path, Selector(PIECES[:1]))).save()
    before = file.path.read_bytes()
    await file_in(tmp_path, Selector([*PIECES, None])).save()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    file = file_in(tmp_path)
    with capture_logs() as logs:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            await file.save()
            await file.save()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [line["event"] for line in logs] == ["memory file not written"]
    assert file.path.read_bytes() == before and os.listdir(tmp_path) == ["memory.bin"]


async def test_a_folder_that_cannot_be_used_stops_nothing(tmp_path):
    (blocked := tmp_path / "file").touch()
    await file_in(blocked / "state").save()
    assert await load(blocked / "state") == []


async def test_daemons_that_share_a_folder_leave_one_whole_file(tmp_path):
    (orphan := tmp_path / "memory.bin.killed.tmp").touch()
    os.utime(orphan, (0, 0))
    async with trio.open_nursery() as nursery:
        for piece in PIECES:
            nursery.start_soon(file_in(tmp_path, Selector([piece] * 50)).save)
    assert contents(await load(tmp_path)) in [[piece.bound] * 50 for piece in PIECES]
    assert os.listdir(tmp_path) == ["memory.bin"]


async def test_a_daemon_that_has_not_read_it_or_has_given_way_does_not_write_it(
    tmp_path, autojump_clock
):
    memories = SealedMemories(Selector(), 0)
    remembering = Remembering(memories, tmp_path, Published(Config()), SharedKey())
    await remembering.save_at_last()
    [run] = remembering.upkeep(has_predecessor=True).values()
    with trio.move_on_after(600):
        await run()
    assert not os.listdir(tmp_path)
