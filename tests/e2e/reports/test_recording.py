import json

import pytest
from msgspec.structs import replace

from router.config.convert import ConfigError
from router.sim.replay.trace import TraceError, read_sessions, read_trace
from tests.support.client import Client, document
from tests.support.cluster import start_cluster
from tests.support.command import running, warmroute
from tests.support.waiting import eventually


async def rows(path, count):
    def read():
        found = [json.loads(line) for line in path.read_text().splitlines()]
        assert len(found) == count, found
        return sorted(found, key=lambda row: row["timestamp"])

    return await eventually(lambda: path.exists() and read())


def shared(one, other):
    return len(set(one) & set(other))


@pytest.mark.parametrize(("processes", "policy"), [(1, "round_robin"), (2, "fastest")])
async def test_recorded_traffic_replays_with_its_hits(nursery, tmp_path, processes, policy):
    path = tmp_path / "trace.jsonl"
    cluster = await start_cluster(
        nursery, "bridge", record_trace=str(path), gateway_processes=processes, policy=policy
    )
    first = [{"role": "user", "content": document("private", 3000)}]
    second = [*first, {"role": "assistant", "content": "a"}, {"role": "user", "content": "b"}]
    replies = [
        await cluster.client.chat(first, stream=False),
        await Client(nursery, cluster.daemon.url).chat(second, max_tokens=9),
        await cluster.client.chat(document("other", 1000), {"x-session-id": "private"}),
    ]
    await cluster.client.post("/v1/chat/completions", {"model": "absent"})
    one, two, other = found = await rows(path, 3)
    assert "private" not in path.read_text()
    assert [row["prompt_tokens"] for row in found] == [r.usage["prompt_tokens"] for r in replies]
    assert [row["output_length"] for row in found] == [4, 9, 4]
    assert [shared(one["hash_ids"], row["hash_ids"]) for row in (two, other)] == [5, 0]
    assert one["session_id"] == two["session_id"] != other["session_id"]
    assert [row["cached_tokens"] > 2500 for row in found] == [False, True, False]
    assert one["first_token"] is None and 0 < two["first_token"] <= two["duration"] + 1
    assert len({row["worker"] for row in found}) == 1 and "127.0.0.1" not in path.read_text()
    assert sorted(map(len, read_sessions(path))) == [1, 2]

    flags = "--policies", "fastest", "--workers", 1, "--speedup", 0.01
    command = warmroute("replay", "--trace", path, *flags, "--report", tmp_path / "report.html")
    async with running(command) as replay:
        assert await replay.wait() == 0
        assert "3 requests of trace.jsonl" in replay.output
        assert " 42." in replay.output  # 3,000 of the 7,000 tokens are hits, as they really were


async def test_a_reload_starts_and_stops_it_and_each_router_has_its_own_key(nursery, tmp_path):
    ids = []
    for name in "ab":
        cluster, path = await start_cluster(nursery, "none"), tmp_path / name
        await cluster.client.chat("Before")
        with pytest.raises(ConfigError, match=r"record_trace.*No such file"):
            await cluster.daemon.reload(replace(cluster.config, record_trace=f"{path}/absent"))
        for setting in (str(path), None, str(path)):
            await cluster.daemon.reload(replace(cluster.config, record_trace=setting))
            await cluster.client.chat(document("same", 600))
        ids.append([row["hash_ids"][0] for row in await rows(path, 2)])
    assert [len(set(each)) for each in ids] == [1, 1]
    assert not shared(*ids)


def write(path, *changes):
    row = {"recording": 1, "duration": 500, "model": "m", "session_id": "s", "output_length": 1}
    path.write_text("".join(json.dumps(row | each) + "\n" for each in changes))
    return path


def test_rows_are_scaled_alike_to_the_engines_tokens(tmp_path):
    path = write(
        tmp_path / "trace",
        {"timestamp": 3000, "input_length": 2048, "hash_ids": [1, 2, 3, 4], "prompt_tokens": 3200},
        {"timestamp": 1000, "input_length": 1100, "hash_ids": [1, 2, 9], "prompt_tokens": 1522},
    )
    first, second = read_trace(path)
    assert (first.input_length, second.input_length) == (1650, 3072)
    assert (len(first.hash_ids), len(set(second.hash_ids))) == (4, 6)
    assert shared(first.hash_ids, second.hash_ids) == 3
    assert [turn.delay for turn in read_sessions(path)[0]] == [0, 1500]


def test_numbers_saved_as_text_give_the_same_rows(tmp_path):
    row = {"timestamp": 0, "input_length": 100, "hash_ids": [1], "prompt_tokens": 50}
    write(clean := tmp_path / "clean", row)
    write(quoted := tmp_path / "quoted", row | {"recording": "1", "prompt_tokens": "50"})
    assert [each.input_length for each in read_trace(quoted)] == [50]
    assert read_trace(quoted) == read_trace(clean)


def test_a_trace_of_several_models_needs_one_named(tmp_path):
    row = {"timestamp": 0, "input_length": 1, "hash_ids": [1]}
    path = write(tmp_path / "trace", row, row, row | {"model": "n"})
    for model in (None, "absent"):
        with pytest.raises(TraceError, match=r"'m' \(2 rows\), 'n' \(1 rows\); choose one"):
            read_trace(path, model=model)
    assert len(read_trace(path, model="m")) == 2
