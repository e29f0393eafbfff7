import subprocess
import sys

import pytest
import trio
from msgspec.json import Encoder
from msgspec.structs import replace

from router.sim.replay.live import LiveReplay
from router.sim.replay.report import render_report
from router.sim.replay.results import Result
from router.sim.replay.sizing import LatencyTarget
from router.sim.replay.trace import TraceRow
from router.sim.settings import EngineSettings
from tests.bench.peers import free_port
from tests.router.sim.replay.recordings import recording, replayed
from tests.support.cluster import start_cluster, start_worker
from tests.support.sim.engine import Fault

ROW = '{"timestamp": %d, "input_length": 1024, "output_length": 3, "hash_ids": [1, 2]}\n'
TURN = '{"session_id": 1, "delay": 9000, "input_length": 9, "output_length": 3, "hash_ids": [1]}\n'


async def replay(folder, *flags):
    done = await trio.run_process(
        [sys.executable, "-m", "router", "replay", *flags],
        cwd=folder,
        capture_stdout=True,
        stderr=subprocess.STDOUT,
        check=False,
    )
    return done.returncode, done.stdout.decode()


async def test_policies_are_compared_in_a_table_and_a_report(tmp_path):
    (tmp_path / "trace").write_text(ROW % 0 + ROW % 9000)
    status, output = await replay(
        tmp_path, "--trace", "trace", "--policies", "fastest", "round_robin"
    )
    assert status == 0, output
    hits = {words[0]: words[-2] for words in map(str.split, output.splitlines()) if len(words) == 8}
    assert (hits["fastest"], hits["round_robin"]) == ("46.9%", "0.0%")
    page = (tmp_path / "replay.html").read_text()
    assert page.count('role="img"') == 4
    assert "46.9%" in page


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--trace trace", "trace, line 2: "),
        ("--policies fastets", "did you mean 'fastest'"),
        ("--workload agent", "nearest known one is agents"),
        ("--trace sessions", "replay it with --agents N"),
        ("--trace trace --agents 2", "--agents needs a session_id"),
        ("--agents 2 --run-secs 300", "must be over --warmup-secs"),
        ("--agents 2 --requests 5", "cannot go with --agents"),
        ("--run-secs 500", "needs --agents"),
        ("--hardware h100", "must be one of reference, "),
        ("--target-ttft 1 --agents 2", "cannot go with --agents"),
        ("--target-ttft 1 --percentile 0.95", "above 1"),
        ("--trace missing --report trace", "missing does not exist"),
        ("--trace trace --recorded-model m", "is not a recording"),
        ("--trace sessions --agents 2 --recorded-model m", "is not a recording"),
        ("--model m", "needs --url"),
        ("--trace trace --report trace", "would overwrite the trace"),
        ("--report missing/page.html", "cannot write"),
    ],
)
async def test_a_mistake_is_one_line(tmp_path, flags, message):
    (tmp_path / "trace").write_text(ROW % 0 + "oops\n")
    (tmp_path / "sessions").write_text(TURN)
    status, output = await replay(tmp_path, *flags.split())
    assert (status, output.count("\n")) == (2, 1)
    assert message in output


@pytest.mark.parametrize(
    ("limit", "said"),
    [
        ({"max_running": 2}, "limited to 2"),
        ({"kv_capacity_tokens": 4096}, "The waits are those of a cache of about 4,"),
    ],
)
def test_a_fleet_is_sized_from_a_recording(tmp_path, limit, said):
    blocks = [[*range(9 * n, 9 * n + (1, 1, 1, 6, 2)[n % 5])] for n in range(40)]
    rows = [
        TraceRow(600 * n, 512 * len(ids) - 130, 60 + n * 37 % 60, ids)
        for n, ids in enumerate(blocks)
    ]
    slow = EngineSettings(speed=0.2, **limit)
    recorded = recording(rows, [slow])
    before_an_upgrade = replace(recorded[0], recording=1, worker=None, output_length=4000)
    (tmp_path / "trace").write_bytes(Encoder().encode_lines([before_an_upgrade, *recorded]))
    target = LatencyTarget(2, 95)
    fewest = next(n for n in range(1, 9) if target.is_met(replayed(rows, [slow] * n)))
    status, output = trio.run(replay, tmp_path, "--trace", "trace", "--target-ttft", "2")
    assert status == 0, output
    assert fewest > 1
    for text in (output, (tmp_path / "replay.html").read_text()):
        assert "The fit is close" in text and said in text
        assert "1 of 41 rows are of version 1" in text
        assert f"Fewest workers for a p95 TTFT of 2 s: {fewest}." in text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--hardware deepseek-r1-8xh200", "More stop helping at about 0.2"),
        ("--kv-capacity-tokens 512", "Too many requests fail: longer than"),
    ],
)
async def test_a_target_that_no_fleet_meets(tmp_path, flags, cause):
    (tmp_path / "trace").write_text(ROW % 0 + ROW % 9000)
    status, output = await replay(tmp_path, *f"--trace trace --target-ttft 0.1 {flags}".split())
    assert status == 1
    assert "is not fitted" in output and cause in output


async def test_sizing_for_a_workload_tells_its_rate(tmp_path):
    flags = "--workload short --requests 20 --workers 2 --target-ttft 9"
    status, output = await replay(tmp_path, *flags.split())
    assert status == 0, output
    assert "rate is set by --workers 2" in output and "requests a second" in output


async def test_a_router_is_driven_in_real_time(nursery, tmp_path):
    cluster = await start_cluster(nursery, "zmq", "zmq")
    flags = ("--url", cluster.daemon.url, "--workload", "short", "--requests", "12")
    status, output = await replay(tmp_path, *flags)
    assert status == 0, output
    assert "failed:" not in output
    assert sum(len(worker.engine.received) for worker in cluster.workers) == 12


async def test_throughput_is_plotted_against_the_number_of_agents(tmp_path):
    (tmp_path / "sessions").write_text(TURN)
    flags = "--trace sessions --agents 9 18 --run-secs 210 --warmup-secs 120 --workers 2"
    status, output = await replay(tmp_path, *flags.split(), "--policies", "fastest", "round_robin")
    assert status == 0, output
    rows = [words for words in map(str.split, output.splitlines()) if words[:1] == ["round_robin"]]
    rates = {words[1]: float(words[2]) for words in rows}
    assert rates == pytest.approx({"9": 1, "18": 2}, rel=0.05)
    assert (tmp_path / "replay.html").read_text().count("<circle") == 4


async def test_agents_chat_with_a_router_in_real_time(nursery, tmp_path):
    cluster = await start_cluster(nursery, "none")
    (tmp_path / "sessions").write_text(TURN)
    flags = "--trace sessions --agents 2 --prompts text --speedup 1000"
    status, output = await replay(tmp_path, *flags.split(), "--url", cluster.daemon.url)
    assert status == 0, output
    assert "failed:" not in output
    assert {sent.path for sent in cluster.workers[0].engine.received} == {"/v1/chat/completions"}


async def test_a_router_that_is_not_there_is_named(tmp_path):
    status, output = await replay(tmp_path, "--url", f"http://127.0.0.1:{free_port()}")
    assert status == 1
    assert "warmroute: url: cannot connect" in output


@pytest.mark.parametrize(("form", "streamed"), [("tokens", True), ("text", False)])
async def test_cache_hits_and_failures_are_read_from_the_replies(nursery, form, streamed):
    worker, results = await start_worker(nursery, "none"), []
    worker.engine.faults += [Fault(), Fault(status=503), Fault(cut_after_tokens=1), Fault()]
    for _ in range(4):
        live = LiveReplay(worker.url, form, streamed)
        await live.run([TraceRow(0, 100, 50, [1])], results.append, 1, "sim")
    assert [result.cached_tokens for result in results] == [0, None, None, 96]
    assert results[1].error.startswith("status 503")
    assert "closed" in results[2].error


def test_the_report_keeps_text_as_text_and_survives_a_run_with_no_success():
    runs = {"<b>": [Result(0, 1, error="<script>")], "one": [Result(0, 1, 0.0, 1.0)]}
    page = render_report(runs, "<i>")
    assert not any(tag in page for tag in ("<b>", "<i>", "<script>", "nan"))
    assert "1 failed: &lt;script&gt;" in page


async def test_a_traces_pace_is_shown_and_its_unit_can_be_given(tmp_path):
    (tmp_path / "trace").write_text(ROW % 0 + ROW % 4)
    flags = ("--trace", "trace", "--policies", "fastest")
    _, output = await replay(tmp_path, *flags)
    assert "spans 0.004 s" in output and "look like seconds" in output
    _, output = await replay(tmp_path, *flags, "--timestamp-unit", "s")
    assert "spans 4.000 s, 0.25 requests a second" in output and "warning" not in output
    (tmp_path / "trace").write_text(ROW % 1_700_000_000 + ROW % 1_700_000_400)
    status, output = await replay(tmp_path, *flags)
    assert status == 2 and "seconds since 1970" in output
