"""What each actor accepts. mypy checks every send against these."""

from messages import (
    cache,
    cluster,
    fleet,
    history,
    limits,
    load,
    processes,
    routing,
    selection,
    supervision,
    upgrade,
)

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
    | fleet.FeedBlockSize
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
    | load.Load
    | load.InspectActivity
    | load.InspectSelector
    | load.InspectLineage
    | history.CollectDecisions
    | cluster.Heard
    | upgrade.ShareBindings
    | upgrade.TakeBindings
    | fleet.Changed
)
IndexerInbox = (
    routing.Route
    | routing.MatchKeys
    | routing.Routed
    | routing.StillRunning
    | cache.InspectIndex
    | cache.DumpIndex
)
IndexerEventsInbox = cache.CacheEvents  # apart, so that a flood of events delays no query
TrackerInbox = load.Activity | load.FeedStatus | load.Rediscover | load.Republish | routing.Blamed
RemoteIndexInbox = routing.Route
SubscriberInbox = cache.Resynchronise | load.PingBridge
GatewayInbox = routing.Announce | routing.Abandon | routing.InspectSilence
GatewayProcessInbox = (
    processes.Welcome
    | processes.Reconfigured
    | processes.FleetChange
    | processes.InspectGateway
    | processes.InspectReadiness
    | processes.GoUnready
    | processes.HandOver
    | processes.SeeOut
    | processes.Drain
    | routing.Abandon
    | routing.InspectSilence
)
ReservationsInbox = (
    selection.Remember
    | selection.RecallSelection
    | selection.Claim
    | selection.Reserved
    | selection.Abandoned
    | selection.Report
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
HistorianInbox = history.Recall | history.InspectHistory
ClusterInbox = cluster.Batch | cluster.KeyReport
SamplerInbox = supervision.Watching
