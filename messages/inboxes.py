"""What each actor accepts. mypy checks every send against these."""

from msgspec import Struct

from messages import (
    cache,
    cluster,
    fleet,
    history,
    limits,
    load,
    memory,
    processes,
    requests,
    routing,
    selection,
    supervision,
    upgrade,
)
from messages.address import Address
from messages.config import Config

SupervisorInbox = (
    supervision.Start
    | supervision.CrashRecord
    | supervision.StopChild
    | supervision.RestartChild
    | supervision.InspectSupervisor
    | supervision.InspectCrashes
)
RegistryInbox = (
    fleet.AddWorker
    | fleet.UpdateWorker
    | fleet.RemoveWorker
    | fleet.MergeWorkers
    | fleet.Discovered
    | fleet.FeedShape
    | fleet.RemoteFeed
    | fleet.Changed
)
SelectorInbox = (
    routing.Route
    | routing.FirstToken
    | routing.Progress
    | routing.Finished
    | routing.ResponseStored
    | routing.Announced
    | routing.StopAdmitting
    | requests.RequestEnded
    | load.Load
    | load.InspectActivity
    | load.InspectSelector
    | load.InspectLineage
    | history.CollectDecisions
    | cluster.Heard
    | upgrade.ShareBindings
    | upgrade.TakeBindings
    | memory.Recollect
    | memory.TakeMemories
    | fleet.Changed
)
IndexerInbox = (
    routing.Route | routing.MatchKeys | routing.Routed | cache.InspectIndex | cache.DumpIndex
)
TrackerInbox = (
    load.Activity
    | load.FeedStatus
    | load.Rediscover
    | load.Republish
    | load.ResumeSpeed
    | routing.Blamed
)
RemoteIndexInbox = routing.Route
SubscriberInbox = cache.Resynchronise | cache.PingBridge
GatewayInbox = routing.Announce | routing.Abandon | routing.Vacate | routing.InspectSilence
ReservationsInbox = (
    selection.Remember
    | selection.RecallSelection
    | selection.Claim
    | selection.Reserved
    | selection.Abandoned
    | selection.ReportProgress
    | selection.InspectOutput
    | routing.Announce
)
LimiterInbox = (
    limits.Enter
    | limits.Reserve
    | limits.Leave
    | cluster.HeardOfKeys
    | upgrade.InspectDebts
    | upgrade.TakeDebts
)
LedgerInbox = upgrade.SharedBindings | upgrade.SyncLedger
HistorianInbox = history.Recall | history.RecallEnds | history.InspectHistory
ClusterInbox = cluster.Batch | cluster.KeyReport
SamplerInbox = supervision.Watching


class Welcome(Struct, frozen=True, kw_only=True):
    """The first message to a gateway process. It is here, since it names two inboxes."""

    config: Config
    key_seed: int
    recording_key: bytes
    first_id: int  # of its attempts and tickets, far from any other process's
    was_ready: bool  # `min_initial_workers` has been met before
    selector: Address[SelectorInbox]
    limiter: Address[LimiterInbox]


GatewayProcessInbox = (
    Welcome
    | processes.Reconfigured
    | processes.FleetChange
    | processes.InspectGateway
    | processes.GoUnready
    | processes.CallGateway
    | requests.FindRequests
    | routing.Abandon
    | routing.Vacate
    | routing.InspectSilence
)
