import pytest

from router.sim.hardware import HARDWARE
from tests.bench.hardware import DEPLOYMENTS, closed_loop

# Clients, prompt and answer; and the milliseconds for each token, from aiconfigurator-core.
PUBLISHED = {
    "llama-8b-h100": {(8, 1024, 128): 7.94, (64, 4096, 512): 30.09},
    "llama-70b-4xh100": {(4, 1024, 1024): 11.78, (64, 8192, 1024): 53.49},
    "deepseek-r1-8xh200": {(4, 1024, 1024): 10.29, (32, 8192, 1024): 31.97},
}


@pytest.mark.parametrize("name", sorted(HARDWARE.keys() - {"reference"}))
def test_a_profile_fits_in_its_gpus_and_takes_the_published_times(name):
    profile, published = HARDWARE[name], PUBLISHED[name]
    assert 0.99 < profile.kv_capacity_tokens / DEPLOYMENTS[name].kv_capacity_tokens() <= 1
    simulated = [1000 * closed_loop(profile.costs, *load)[1] for load in published]
    assert simulated == pytest.approx([*published.values()], rel=0.1)
