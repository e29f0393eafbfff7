"""When a terminating pod's streams move."""

import msgspec
import pytest

from router.discovery.pods import Pod
from router.discovery.termination import moves_at

ENDS = 1_800_000_000  # 2027-01-15T08:00:00Z


def container(hook=None, port=8000):
    return {"ports": [{"containerPort": port}], "lifecycle": {"preStop": hook} if hook else {}}


def sleeps(secs):
    return {"sleep": {"seconds": secs}}


@pytest.mark.parametrize(
    ("grace", "containers", "wait"),
    [
        (150, [container(sleeps(120))], 30),
        (3600, [container(sleeps(3000))], 30),
        (8, [container(sleeps(120))], 2),  # a deletion with a shorter grace
        (0, [container(sleeps(120))], 0),
        (150, [container()], 0),
        (150, [container({"exec": {"command": ["sh", "-c", "sleep 20"]}})], 5),
        (150, [container({"exec": {"command": ["/bin/sleep", "20"]}})], 5),
        (150, [container({"httpGet": {"path": "/wait", "port": "http"}})], 0),
        (150, [container(port=9090), container(sleeps(40))], 10),
        (150, [container(sleeps(8), port=1), container(sleeps(40), port=2)], 2),
    ],
)
def test_streams_move_well_before_the_engines_sigterm(grace, containers, wait):
    metadata = {"deletionTimestamp": "2027-01-15T08:00:00Z", "deletionGracePeriodSeconds": grace}
    pod = msgspec.convert({"metadata": metadata, "spec": {"containers": containers}}, Pod)
    assert moves_at(pod, 8000) == ENDS - grace + wait


def test_those_of_a_pod_that_is_only_unready_stay():
    assert moves_at(msgspec.convert({"metadata": {}}, Pod), 8000) is None
