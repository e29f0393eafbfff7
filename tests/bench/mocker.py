"""Routing quality on Dynamo's mocker, a simulated engine whose costs are not our simulator's.

`python -m tests.bench.mocker TRACE`; see docs/benchmarks.md.
"""

import argparse
import gc
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import numpy as np
import trio
from msgspec.structs import replace

from router.commands import raise_descriptor_limit
from router.sim.replay.live import LiveReplay
from router.sim.replay.results import HEADINGS, failures, summarise
from router.sim.replay.trace import TraceError, read_trace
from tests.bench import peers
from tests.bench.routing import TOLERABLE_LATENESS_SECS, measure_lateness
from tests.bench.routing_entrants import TUNED_DYNAMO, dynamo_environment

WORKERS, BLOCK_SIZE, BLOCKS = 4, 64, 16_384
# Times the trace's speed, and the most tokens in an answer.
LOADS = {"saturated": (3.0, sys.maxsize), "short": (4.5, 32), "overloaded": (4.0, sys.maxsize)}
DYNAMO = {"dynamo-tuned": TUNED_DYNAMO, "dynamo": {}}
ENTRANTS = ("warmroute", *DYNAMO)
MOST = {"mean_ttft": 1.0, "p99_ttft": 1.1}  # of tuned Dynamo's

_MODEL, _VOCABULARY = "mock", 32_000
_SETTLE_SECS = 4  # for feeds to connect
_PLANES = ("--discovery-backend", "file", "--request-plane", "tcp", "--event-plane", "zmq")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.mocker", description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--entrants", nargs="+", choices=ENTRANTS, default=ENTRANTS[:2])
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--requests", type=int, default=600)
    parser.add_argument("--skip", type=int, default=0)
    parser.add_argument("--out", type=Path, default=peers.BENCH / "mocker")
    arguments = parser.parse_args()
    try:
        rows = read_trace(arguments.trace, arguments.skip, arguments.requests)
    except (TraceError, OSError) as error:
        parser.error(str(error))
    peers.install_dynamo()
    _leave_the_network()
    arguments.out.mkdir(parents=True, exist_ok=True)
    raise_descriptor_limit()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwinds, which ends the programs too

    headings = ["Load", "Router", *HEADINGS, "Lateness ms, mean / p99"]
    print("| " + " | ".join(headings) + " |\n" + "|---" * len(headings) + "|")
    verdicts = [line for load in arguments.loads for line in _compare(load, rows, arguments)]
    print("", *(line for _, line in verdicts), sep="\n")
    return 0 if all(good for good, _ in verdicts) else 1


def _leave_the_network():
    """Dynamo's ZeroMQ sockets bind every address, so start again where there is only loopback."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *sys.orig_argv])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def _compare(load, rows, arguments):
    """Prints each entrant's row. Yields findings, each with whether it is as it should be."""
    speedup, longest = LOADS[load]
    rows, sums = [replace(row, output_length=min(row.output_length, longest)) for row in rows], {}
    for name in arguments.entrants:
        (out := arguments.out / f"{load}-{name}").mkdir(exist_ok=True)
        with ExitStack() as stack:
            results, lateness = trio.run(_replay, _start(name, stack, out), rows, speedup)
        (out / "results.json").write_bytes(msgspec.json.encode(results))
        sums[name], worst = summarise(results), np.percentile(lateness, 99)
        cells = [*sums[name].cells(), f"{np.mean(lateness) * 1e3:.1f} / {worst * 1e3:.0f}"]
        print("| " + " | ".join([load, name, *cells]) + " |", flush=True)
        yield from ((False, f"{load}, {name}: {line}") for line in failures(results))
        if worst > TOLERABLE_LATENESS_SECS:
            yield False, f"{load}, {name}: the client ran late, so these figures do not count."
    for figure, most in MOST.items() if sums.keys() >= {"warmroute", "dynamo-tuned"} else ():
        ratio = getattr(sums["warmroute"], figure) / getattr(sums["dynamo-tuned"], figure)
        verdict = f"at most {most}: {'met' if ratio <= most else 'MISSED'}"
        yield ratio <= most, f"{load}, {figure}: {ratio:.2f} of tuned Dynamo's; {verdict}"


async def _replay(url, rows, speedup):
    results, lateness = [], []
    gc.collect()
    gc.freeze()
    await trio.sleep(_SETTLE_SECS)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(measure_lateness, lateness)
        await LiveReplay(url, "tokens").run(rows, results.append, speedup, _MODEL)
        nursery.cancel_scope.cancel()
    return results, lateness


def _start(name, stack, out):
    """Starts the mockers and the router, and gives its URL."""
    home = Path(stack.enter_context(TemporaryDirectory()))
    _write_model(home)
    if name in DYNAMO:
        for number in range(WORKERS):
            stack.enter_context(_mocker(home, "fleet", out / f"mocker-{number}.log"))
        flags = "--router-mode", "kv", "--router-min-initial-workers", WORKERS
        frontend = _frontend(home, "fleet", out / "router.log", flags, DYNAMO[name])
        return stack.enter_context(frontend)[0]
    # A mocker has no HTTP port, so each needs a frontend of its own: one more hop than Dynamo's.
    ports = [(peers.free_port(), peers.free_port()) for _ in range(WORKERS)]
    for number, (events, replay) in enumerate(ports):
        flags = "--zmq-kv-events-ports", events, "--zmq-replay-ports", replay
        stack.enter_context(_mocker(home, f"w{number}", out / f"mocker-{number}.log", flags))
    with (config := home / "warmroute.toml").open("w") as file:
        for number, (events, replay) in enumerate(ports):
            frontend = _frontend(home, f"w{number}", out / f"frontend-{number}.log")
            file.write(
                f'[[workers]]\nurl = "{stack.enter_context(frontend)[0]}"\n'
                f'kv_events = "tcp://127.0.0.1:{events}"\nkv_replay = "tcp://127.0.0.1:{replay}"\n'
                f"block_size = {BLOCK_SIZE}\nkv_capacity_tokens = {BLOCK_SIZE * BLOCKS}\n"
            )
    flags = "--config", config, "--min-initial-workers", WORKERS
    return stack.enter_context(peers.warmroute(*flags, log=out / "router.log"))[0]


def _mocker(home, namespace, log, flags=()):
    command = [peers.install_dynamo() / "python", "-m", "dynamo.mocker", *_PLANES, *flags]
    command += ["--model-path", home / _MODEL, "--model-name", _MODEL]
    command += ["--block-size", BLOCK_SIZE, "--num-gpu-blocks-override", BLOCKS]
    command += ["--kv-bytes-per-token", 1024]  # or it asks `transformers`
    return peers.running(command, log, _environment(home, namespace))


def _frontend(home, namespace, log, flags=(), settings=None):
    port = peers.free_port()
    command = [peers.install_dynamo() / "python", "-m", "dynamo.frontend", *_PLANES, *flags]
    command += ["--http-host", "127.0.0.1", "--http-port", port]
    environment = _environment(home, namespace) | dynamo_environment(settings or {})
    return peers.serving(command, port, log, environment, ready_at=f"/v1/models/{_MODEL}")


def _environment(home, namespace):
    return {
        "DYN_LOG": "warn,request_span=warn",
        "DYN_NAMESPACE": namespace,
        "DYN_FILE_KV": str(home / namespace),
        "HOME": str(home),
        "HF_HUB_OFFLINE": "1",
    }


def _write_model(home):
    """All that Dynamo needs of a model, when prompts are token ids."""
    (folder := home / _MODEL).mkdir()
    words = {f"t{number}": number for number in range(_VOCABULARY)}
    tokenizer = {"model": {"type": "WordLevel", "vocab": words, "unk_token": "t0"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": _VOCABULARY,
        "max_position_embeddings": BLOCK_SIZE * BLOCKS,
        "eos_token_id": 1,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))


if __name__ == "__main__":
    sys.exit(main())
