import json
import os

import pytest

from messages.config import WorkerSpec
from messages.fleet import Identities, Identity, StoredWorker
from router.storage.state_file import StateFile

WORKERS = [
    StoredWorker(WorkerSpec(url="http://a", api_key="${KEY}", models=("m",), labels={"é": "b"})),
    StoredWorker(WorkerSpec(url="http://b"), draining=True),
]


def set_aside(folder):
    return sorted(path.read_bytes() for path in folder.glob("workers.json.damaged-*"))


async def test_workers_come_back_from_a_private_versioned_file(tmp_path):
    store = StateFile(tmp_path)
    assert await store.load() == []
    identities = Identities(9, {"http://a": Identity(7), "http://c": Identity(2, draining=True)})
    await store.save(WORKERS, identities)
    again = StateFile(tmp_path)
    assert (await again.load(), again.identities) == (WORKERS, identities)
    assert os.listdir(tmp_path) == ["workers.json"]
    assert store.path.stat().st_mode & 0o777 == 0o600
    saved = json.loads(store.path.read_bytes())
    assert saved["version"] == 2
    assert saved["workers"][1] == {"spec": {"url": "http://b"}, "draining": True}


@pytest.mark.parametrize(
    "damaged",
    [
        b"",
        b'{"version": 1, "workers": [{"sp',
        b"\xff\x00\xfe",
        b'{"version": 2, "workers": [], "identities": {"by_url": {"http://a": {"id": 1}}}}',
        b'{"version": 3, "workers": []}',
        b'{"version": 1, "workers": [{"spec": {"url": "nowhere"}}]}',
    ],
)
async def test_a_damaged_file_is_set_aside_each_time(tmp_path, damaged):
    store = StateFile(tmp_path)
    store.path.write_bytes(damaged)
    assert await store.load() == []
    assert "set aside" in store.problem
    store.path.write_bytes(damaged)  # while the daemon runs
    await store.save(WORKERS, Identities())
    assert set_aside(tmp_path) == [damaged, damaged]
    assert await store.load() == WORKERS


async def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError("no space")

    store = StateFile(tmp_path)
    await store.save(WORKERS, Identities())
    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        patch.setattr(os, "fsync", disk_full)
        await store.save([], Identities())
    assert await store.load() == WORKERS
    await store.save([], Identities())
    assert await store.load() == []


async def test_a_file_that_cannot_be_read_is_neither_set_aside_nor_replaced(tmp_path, monkeypatch):
    def no_descriptor(path):
        raise OSError(24, "Too many open files")

    running, starting = StateFile(tmp_path), StateFile(tmp_path)
    await running.save(WORKERS, Identities())
    with monkeypatch.context() as patch:
        patch.setattr("pathlib.Path.read_bytes", no_descriptor)
        with pytest.raises(OSError, match="Too many"):
            await running.save([], Identities())
        assert await starting.load() == []
    with pytest.raises(OSError, match=r"Too many.*restart"):
        await starting.save([], Identities())
    assert os.listdir(tmp_path) == ["workers.json"]
    assert await starting.load() == WORKERS
    await starting.save([], Identities())


async def test_a_stored_worker_whose_url_is_now_refused_still_loads(tmp_path):
    stored = '{"version": 1, "workers": [{"spec": {"url": "http://a/v1/chat/completions"}}]}'
    (tmp_path / "workers.json").write_text(stored)
    [worker] = await StateFile(tmp_path).load()
    assert worker.spec.url == "http://a/v1/chat/completions"
