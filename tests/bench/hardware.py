"""Fits the simulator's hardware profiles to published measurements, and gives their errors.

The measurements are `silicon_sample.csv`, in NVIDIA's aiconfigurator-core (Apache-2.0), which this
downloads. Each gives the time to the first token and for each further token, of so many
clients that send requests of fixed lengths.
"""

import argparse
import csv
import subprocess
import sys
import zipfile
from io import TextIOWrapper
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict

from router.sim.hardware import HARDWARE
from router.sim.replay.fit import TimedEngine, nearest_costs
from router.sim.settings import StepCosts
from tests.bench.peers import BENCH

VERSION = "0.12.0"
MEASUREMENTS = "aiconfigurator_core/systems/silicon_sample.csv"
GPU_BYTES = {"h100_sxm": 80 * 2**30, "h200_sxm": 141 * 2**30}
USABLE_SHARE, WORKING_BYTES = 0.9, 4e9  # of each GPU
ATTENTION_FLOPS = 989e12 / 2  # half of either GPU's peak
# With more clients, first tokens mostly show how their requests bunched up, which is not published.
FEW_CLIENTS = 8


class Deployment(NamedTuple):
    model: str
    system: str
    gpus: int
    backend: str
    version: str
    weight_bytes: float
    kv_bytes_per_token: int  # on all its GPUs together, at 16 bits
    flops_per_pair: int  # two for each layer, head and dimension of a key or a value
    fits_first_tokens: bool = True

    def kv_capacity_tokens(self):
        free = self.gpus * (USABLE_SHARE * GPU_BYTES[self.system] - WORKING_BYTES)
        return int((free - self.weight_bytes) / self.kv_bytes_per_token)


DEPLOYMENTS = {
    "llama-8b-h100": Deployment(
        *("meta-llama/Llama-3.1-8B-Instruct", "h100_sxm", 1, "trtllm", "1.0.0rc3"),
        weight_bytes=16.1e9,
        kv_bytes_per_token=32 * 8 * 256 * 2,
        flops_per_pair=2 * 32 * 32 * 256,
        fits_first_tokens=False,  # they grow with the answer's length, so they hold other waits
    ),
    "llama-70b-4xh100": Deployment(
        *("meta-llama/Llama-3.1-70B", "h100_sxm", 4, "vllm", ""),
        weight_bytes=72.7e9,
        kv_bytes_per_token=80 * 8 * 256 * 2,
        flops_per_pair=2 * 80 * 64 * 256,
    ),
    "deepseek-r1-8xh200": Deployment(
        *("deepseek-ai/DeepSeek-R1", "h200_sxm", 8, "sglang", "0.5.9"),
        weight_bytes=689e9,
        kv_bytes_per_token=8 * 61 * 576 * 2,  # each GPU has all of the latent cache
        flops_per_pair=2 * 61 * 128 * 320,
    ),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.hardware", description=__doc__)
    parser.add_argument("--folder", type=Path, default=BENCH, help="where the package is kept")
    rows = published(parser.parse_args().folder)
    for name, deployment in DEPLOYMENTS.items():
        loads, measured = measurements(rows, deployment)
        costs = fitted(deployment, loads, measured)
        print(f"\n{name}: {len(loads)} loads; room for {deployment.kv_capacity_tokens():,} tokens")
        print(", ".join(f"{cost}={secs:.3g}" for cost, secs in asdict(costs).items()))
        for label, each in (("profile", HARDWARE[name].costs), ("reference", StepCosts())):
            first, token = np.abs(simulated(each, loads) / measured - 1).T
            few = first[loads[:, 0] <= FEW_CLIENTS]
            errors = {"each token": token, "first, few clients": few, "first, all": first}
            shown = (f"{of} {np.median(e):.0%} (worst {e.max():.0%})" for of, e in errors.items())
            print(f"Median errors of the {label}:", "; ".join(shown), flush=True)


def published(folder):
    pattern = f"aiconfigurator_core-{VERSION}-*.whl"
    if not any(folder.glob(pattern)):
        download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
        subprocess.run([*download, f"aiconfigurator-core=={VERSION}"], check=True)
    with zipfile.ZipFile(next(folder.glob(pattern))) as wheel, wheel.open(MEASUREMENTS) as file:
        return list(csv.DictReader(TextIOWrapper(file, "utf-8")))


def measurements(rows, deployment):
    """Clients, prompt and answer of each load that the cache can hold; and its two times."""
    columns = ("model_path", "system", "tp_size", "backend", "backend_version", "mode")
    wanted = [*map(str, deployment[:5]), "agg"]
    times = {}
    for row in rows:
        if [row[column] for column in columns] == wanted:
            clients, prompt, answer = load = tuple(
                int(row[column]) for column in ("batch_size", "isl", "osl")
            )
            if clients * (prompt + answer) <= deployment.kv_capacity_tokens():
                pair = float(row["silicon_ttft_ms"]), float(row["silicon_tpot_ms"])
                times.setdefault(load, []).append(pair)
    return np.array([*times]), np.array([np.median(each, 0) for each in times.values()]) / 1000


def fitted(deployment, loads, measured):
    """No prompt is long enough to show what attention costs, so that comes from arithmetic."""
    counted = measured.copy()
    counted[loads[:, 0] > FEW_CLIENTS * deployment.fits_first_tokens, 0] = np.nan
    pair_secs = deployment.flops_per_pair / deployment.gpus / ATTENTION_FLOPS
    guess = StepCosts(attention_pair_secs=pair_secs, decoder_secs=5e-5, overhead_secs=0.02)
    return nearest_costs(
        lambda costs: np.log(simulated(costs, loads) / counted), guess, ("attention_pair_secs",)
    )


def simulated(costs, loads):
    return np.array([closed_loop(costs, *load) for load in loads.tolist()])


def closed_loop(costs, clients, prompt, answer):
    """Uneven first answers spread the clients out. Each one's third request is timed."""
    engine, sent = TimedEngine(costs), []
    for client in range(clients):
        engine.submit(0, prompt, answer + answer * client // clients)
    for now in engine.endings():
        if len(sent) < 3 * clients:
            sent.append((now, engine.submit(now, prompt, answer)))
    timed = sent[clients : 2 * clients]
    return np.mean([(first - at, (last - first) / (answer - 1)) for at, (first, last) in timed], 0)


if __name__ == "__main__":
    main()
