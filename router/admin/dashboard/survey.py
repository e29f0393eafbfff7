"""One look at the whole router, from which the findings and the tables are made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from messages.cluster import ClusterStatus
from messages.config import Config
from messages.discovery import SourceStatus
from messages.fleet import Fleet
from messages.load import SelectorStatus
from messages.processes import GatewayReport
from messages.remote_index import RemoteIndexStatus
from messages.supervision import SupervisorStatus
from router.admin.api import Lifecycle
from router.admin.workers import Standing

REQUESTED = ("drill", "operator")  # reasons for a restart that are no fault


def held_requests(selector: SelectorStatus) -> int:
    """The part of `queued` that waits for the caches' sake, and takes no place in the queue."""
    return sum(each.held_requests for each in selector.pressure.values())


@dataclass(frozen=True, kw_only=True)
class RouterSurvey:
    at: float  # Unix time
    config: Config
    fleet: Fleet
    workers: list[Standing]  # those in trouble first
    selector: SelectorStatus | None  # None if it did not answer, like `supervisor`
    supervisor: SupervisorStatus | None
    unready_reason: str | None = None  # why /readiness answers 503
    lifecycle: Lifecycle = field(default_factory=Lifecycle)
    gateway: GatewayReport = field(default_factory=GatewayReport)
    state_problem: str | None = None
    state_write_error: str | None = None
    sources: Sequence[SourceStatus] = ()
    cluster: ClusterStatus | None = None
    remote_index: RemoteIndexStatus | None = None
    late_processes: Sequence[int] = ()  # gateway processes that have missed a report
    still_failing: bool = False  # some request has failed just now
    lately: Mapping[str | float, float] = field(default_factory=dict)  # counts of the last minute
