"""/cluster: the store and the replicas, and their metrics."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from actors.runtime.snapshots import Published
from messages.cluster import ClusterStatus, ReplicaState
from router.admin.api import Admin, Api, ApiError

api = Api("cluster")


@api.operation("GET", "/cluster")
async def get_cluster(admin: Admin) -> ClusterStatus:
    """The store and the replicas, as this replica sees them."""
    if admin.core.cluster is None:
        raise ApiError(404, "no_cluster", "this router runs alone; [cluster] url is not set")
    return admin.core.cluster.value


class ClusterMetrics(Collector):
    def __init__(self, status: Published[ClusterStatus]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status.value
        lag = max((each.lag_secs for each in status.replicas if each.state == "live"), default=0)
        for name, meaning, value in (
            ("store_up", "Whether the store answers.", status.state == "live"),
            ("max_lag_seconds", "The lag of the slowest live replica.", lag),
            (
                "unreadable_workers",
                "Records in the store that are skipped.",
                status.unreadable_workers,
            ),
            ("unshared_workers", "Workers kept back for want of a key.", status.unshared_workers),
        ):
            yield GaugeMetricFamily(f"warmroute_cluster_{name}", meaning, value)
        replicas = GaugeMetricFamily("warmroute_cluster_replicas", "Replicas.", labels=["state"])
        for state in get_args(ReplicaState):
            replicas.add_metric([state], sum(each.state == state for each in status.replicas))
        yield replicas
        messages = CounterMetricFamily("warmroute_cluster_messages", "Messages.", labels=["event"])
        for event in ("sent", "received", "skipped"):
            messages.add_metric([event], getattr(status, f"{event}_messages"))
        yield messages
