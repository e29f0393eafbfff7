import gzip
import json
import lzma
import os

import pytest

from router.sim.replay.trace import (
    TraceError,
    TraceRow,
    arrivals,
    is_brief_flood,
    is_dated_in_seconds,
    read_trace,
)
from router.sim.replay.workloads import WORKLOADS, generate
from router.sim.settings import EngineSettings
from router.sim.tokenizer import encode, unpack
from tests.router.sim.replay.recordings import replayed

GOOD = {"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [1, 2]}


def line(**changes):
    return json.dumps(GOOD | changes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_trace_is_read_however_it_was_saved(tmp_path, encoding, newline):
    lines = [line(timestamp=3000, note="é"), "", line(timestamp=1000)]
    (path := tmp_path / "trace").write_bytes(newline.join(lines).encode(encoding))
    assert arrivals(read_trace(path), speedup=4) == [0, 0.5]


@pytest.mark.parametrize("data", [line().encode("utf-16"), gzip.compress(b"{}", mtime=0)])
def test_a_file_that_is_not_utf_8_is_named(tmp_path, data):
    (path := tmp_path / "trace").write_bytes(data)
    with pytest.raises(TraceError, match="is not UTF-8 text"):
        read_trace(path)


def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(path := tmp_path / "trace")
    with pytest.raises(TraceError, match="is not a plain file"):
        read_trace(path)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("{", "truncated"),
        ("[]", "one JSON object"),
        ("# a comment", "one JSON object"),
        ('{"timestamp": 1}', "input_length"),
        (line(timestamp=-1), "timestamp"),
        (line(timestamp="nan"), "timestamp"),
        (line(input_length=0), "at least 1"),
        (line(output_length=2**40), "output_length"),
        (line(hash_ids=[1]), "need 2 hash_ids"),
        (line(hash_ids=[1, None]), "hash_ids"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, bad, cause):
    (path := tmp_path / "trace").write_text(f"{line()}\n\n{bad}\n")
    with pytest.raises(TraceError, match=f"trace, line 3: .*{cause}"):
        read_trace(path)


@pytest.mark.parametrize(("name", "compress"), [("t.gz", gzip.compress), ("t.xz", lzma.compress)])
def test_a_compressed_trace(tmp_path, name, compress):
    data = compress(f"{line()}\n{line(timestamp=2000)}\n".encode())
    (path := tmp_path / name).write_bytes(data)
    assert arrivals(read_trace(path), speedup=1) == [0, 2]
    for damaged in (data[:-20], b"not what its name says"):
        path.write_bytes(damaged)
        with pytest.raises(TraceError, match="cannot be read"):
            read_trace(path)


@pytest.mark.parametrize(
    ("timestamps", "suspect"),
    [
        ([0, 0, 3, 3, 6], True),
        ([0.5, 31.25, 80.75], True),
        ([1.7e9, 1.7e9 + 600], True),
        ([0, 0, 3000, 3000, 6000], False),
        ([1.7e12, 1.7e12 + 600.5], False),
        ([5], False),
    ],
)
def test_timestamps_in_seconds_are_noticed(timestamps, suspect):
    rows = [TraceRow(at, 1, 1, [1]) for at in timestamps]
    assert (is_dated_in_seconds(rows) or is_brief_flood(rows)) == suspect


def shared_tokens(rows):
    """As the engine of a virtual replay finds them, and as a real one would."""
    results = replayed(rows, [EngineSettings(block_size=1)])
    pairs = zip(*(row.token_ids() for row in rows), strict=False)
    return results[1].cached_tokens, next(at for at, (a, b) in enumerate(pairs) if a != b)


@pytest.mark.parametrize("size", [1, 3, 16, 100, 512, 1024])
def test_the_rows_tell_how_many_tokens_an_id_stands_for(tmp_path, size):
    first = line(input_length=3 * size + 1, hash_ids=[1, 2, 3, 4])
    second = line(timestamp=9000, input_length=4 * size, hash_ids=[1, 2, 5, 4])
    (path := tmp_path / "trace").write_text(f"{first}\n{second}")
    assert shared_tokens(read_trace(path)) == (2 * size, 2 * size)


def test_alibabas_times_are_in_seconds(tmp_path):
    rows = [line(parent_chat_id=-1, timestamp=at, input_length=20) for at in (0.5, 61.25)]
    (path := tmp_path / "trace").write_text("\n".join(rows))
    assert [arrivals(read_trace(path, unit=unit), 1)[1] for unit in (None, "s")] == [60.75] * 2
    assert {row.tokens_per_id for row in read_trace(path)} == {16}


AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 18:15:46.5000000,900,44
2023-11-16 18:15:50.7500000,1000,0
"""


@pytest.mark.parametrize(
    "text",
    [
        AZURE,
        AZURE.replace("0000,", "000+00:00,"),
        "Our trace\n\n" + AZURE.replace(",", ";").lower() + ";;\n",
        AZURE.replace("Tokens", " tokens"),
        AZURE.replace("P,", "P,NumImages,").replace("0000,", "Z,1,").replace(" ", "T"),
    ],
)
def test_azures_rows_share_no_prefix(tmp_path, text):
    (path := tmp_path / "trace").write_text(text)
    rows = read_trace(path)
    assert arrivals(rows, 1) == [0, 4.25]
    assert [(row.input_length, row.output_length) for row in rows] == [(900, 44), (1000, 0)]
    assert shared_tokens(rows) == (0, 0)
    assert read_trace(path, skip=1) == rows[1:]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("15:46.5,9,9", "TIMESTAMP is '15:46.5'"),
        ("2023-11-16 18:16,2.000,9", "ContextTokens is '2.000'"),
        ("2023-11-16 18:16,9,-1", "GeneratedTokens is '-1'"),
        ("2023-11-16 18:16,2,000,9", "it has 4 cells"),
    ],
)
def test_a_bad_cell_is_named(tmp_path, bad, cause):
    (path := tmp_path / "trace").write_text(AZURE + bad)
    with pytest.raises(TraceError, match=f"line 4: {cause}"):
        read_trace(path)


def test_a_missing_column_is_named(tmp_path):
    (path := tmp_path / "trace").write_text(AZURE.replace("GeneratedTokens", "Answer"))
    with pytest.raises(TraceError, match="has no column GeneratedTokens"):
        read_trace(path)


@pytest.mark.parametrize(
    ("version", "cause"), [(3, "version 3, which takes a newer"), (None, r"line 1: .*\.recording")]
)
def test_a_recording_of_an_unknown_version_is_refused(tmp_path, version, cause):
    row = line(recording=version, duration=1, model="m", session_id="s")
    (path := tmp_path / "trace").write_text(row)
    with pytest.raises(TraceError, match=cause):
        read_trace(path)


def test_a_window_of_a_trace(tmp_path):
    (path := tmp_path / "trace").write_text("\n".join(line(timestamp=n) for n in range(5)))
    assert [row.timestamp for row in read_trace(path, skip=1, limit=2)] == [1, 2]
    with pytest.raises(TraceError, match="no rows after the first 5"):
        read_trace(path, skip=5)


def test_only_the_chosen_models_rows_count_towards_a_limit(tmp_path):
    recorded = {"recording": 2, "duration": 1, "session_id": "s"}
    lines = [line(timestamp=n, model=model, **recorded) for n, model in enumerate("ababab")]
    (path := tmp_path / "trace").write_text("\n".join(lines))
    assert [row.timestamp for row in read_trace(path, limit=2, model="b")] == [1, 3]


def test_a_pause_of_years_is_cut_short():
    rows = [TraceRow(at, 600, 5, [1, 2]) for at in (0, 1.7e12, 1.7e12 + 9000)]
    results = replayed(rows, [EngineSettings()])
    assert [result.at for result in results] == arrivals(rows, 1)
    assert [result.cached_tokens for result in results] == [0, 576, 576]


def test_equal_ids_give_equal_prefixes_as_tokens_and_as_text():
    first, second = TraceRow(0, 700, 1, [7, 8]), TraceRow(0, 1024, 1, [7, 9])
    for tokens in (lambda row: row.token_ids().tolist(), lambda row: unpack(encode(row.text()))):
        assert [len(tokens(first)), len(tokens(second))] == [700, 1024]
        assert tokens(first)[:512] == tokens(second)[:512]
        assert tokens(first)[512:528] != tokens(second)[512:528]


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_depends_on_its_seed_and_not_on_its_length(name):
    rows = generate(WORKLOADS[name], 200, fleet_speed=8, seed=1)
    assert len(rows) == 200
    assert rows[:50] == generate(WORKLOADS[name], 50, fleet_speed=8, seed=1)
    assert rows != generate(WORKLOADS[name], 200, fleet_speed=8, seed=2)
    assert all(len(row.hash_ids) == -(-row.input_length // 512) for row in rows)
