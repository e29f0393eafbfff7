"""Every cause of a finding, with its remedy: for the log, the dashboard, `check` and `status`."""

from enum import Enum, unique

from msgspec.structs import replace

from messages.config import WorkerSpec
from messages.findings import Finding, Level
from messages.load import CachePressure


@unique
class Cause(Enum):
    # What clients suffer. These remedies are for when its cause is not known.
    unanswered = "Read that engine's log, and drain its worker meanwhile."
    abandoned = "Open the slow requests under Decisions, to see where their time went."
    late = "Open the slow requests under Decisions, and compare the workers' speeds."
    queueing = "Compare the workers' open requests, and look for pins and sessions."
    hits_lost = "Open a further turn under Decisions, and compare its candidates' cached tokens."

    # A worker.
    unreachable = "Check the engine, its URL and its api_key. It joins once it answers."
    unhealthy = "Check the engine, its URL and its api_key. It rejoins once it answers."
    pending = "It joins once it answers."
    asleep = "Wake the engine, or drain the worker if it is meant to sleep."
    frozen = "Read the engine's log, and restart it. It rejoins once it makes progress."
    unauthorised = "Set the worker's api_key to the engine's key."
    rejecting = "Read the engine's log, and drain the worker meanwhile."
    chat_failed = "Read the engine's log, and check the model's tokenizer and chat template."
    ranks_unpinnable = "Only its Rust servicer, or HTTP, lets the router choose a rank."
    hits_missing = (
        "Turn on the engine's prefix cache. If it is on, the engine evicts sooner than the router "
        "thinks: give the worker a feed, or correct its kv_capacity_tokens and "
        "kv_host_capacity_tokens."
    )
    hits_short = (
        "Check that nothing else sends requests to that engine. Without a feed, correct the "
        "worker's kv_capacity_tokens; with one, check that it is this engine's."
    )
    hits_unreported = "Run warmroute check: it prints the flag that makes the engine report them."
    cache_unused = "Turn on the engine's prefix cache."
    capacity_unknown = (
        "The router learns it from replies' cached_tokens. If the engine reports none, set the "
        "worker's kv_capacity_tokens to the size of one rank's KV cache."
    )
    transfers_failing = (
        "Spell the host in every worker's kv_p2p exactly as its VLLM_P2P_SIDE_CHANNEL_HOST. Check "
        "that the engines reach each other there, and have the same PYTHONHASHSEED."
    )

    # Its feed.
    no_feed = "For exact routing, run warmroute bridge beside the engine and set kv_events."
    no_publisher = "If it publishes already, set the worker's kv_events."
    no_replay = "Set kv_replay, or run a bridge."
    feed_misconfigured = "Correct kv_events and kv_replay."
    feed_unauthorised = "Set kv_events_token to the bridge's --token."
    feed_incompatible = "Point kv_events at a bridge of this version, with the same shared key."
    feed_tls = "Set ca_cert_path to the authority of the bridge's certificate."
    feed_unmatched = (
        "Check that kv_events, or the bridge's --source and --ranks, match this engine."
    )
    feed_down = (
        "Check that the bridge and the engine's publisher run, and the worker's kv_events "
        "and kv_events_token."
    )
    feed_silent = (
        "Start the engine with prefix caching and --kv-events-config, on the endpoint "
        "that the bridge reads; warmroute check prints the flags."
    )
    feed_incomplete = (
        "Give the engine a replay_endpoint and start the bridge with --replay before traffic, or "
        "reset the engine's prefix cache."
    )
    feed_joined_late = (
        "Over gRPC an engine may keep no history. It mends as the cache turns over, or when the "
        "engine's prefix cache is reset."
    )
    block_size_mismatch = "Remove the worker's block_size, or set it to {}."
    cache_not_indexable = (
        'Set the worker\'s kv_events to "off": this model is routed approximately.'
    )
    predictions_contradicted = (
        "Check that kv_events belongs to this engine, and the model's tokenizer."
    )

    # A model.
    model_unserved = "Name it as the engines do: {}."
    no_tokens = "Set the model's tokenizer."
    tokenizer = "Correct the model's tokenizer and chat_template, or remove both to use /tokenize."
    template_mismatch = (
        "Set the model's tokenizer and chat_template to those the engine uses, or "
        "remove both to use the engine's /tokenize."
    )
    uncommon_tokenizer = (
        "It gets the tokens of its own tokenizer and template, and is routed approximately until "
        "those are its model's commonest."
    )
    tokenizer_differs = "Remove the model's tokenizer, so that its gRPC workers' own is used."
    no_chat_template = "Set the model's chat_template: gRPC workers take no chat without one."
    api_miscounted = "Such requests will be routed approximately. Other requests are not affected."
    checkpoints_presumed = (
        "Only vLLM's ZeroMQ events, read directly or by a bridge, show a hybrid model's "
        "checkpoints, and only without --prefix-match-unit. Elsewhere nothing needs doing."
    )
    shape_mispredicted = "The engine tokenizes them otherwise than predicted. Run warmroute check."
    cache_pressure = "Add about {} to end the waiting, or run fewer agents at once."
    holding_off = "Remove cache_wait_secs = 0, so that cold prompts wait for room, or add workers."
    changing_head = "{}"  # it depends on the line, so `ChangingHeads` gives it

    # The router.
    no_answer = "Check the router's CPU and log."
    not_ready = "A load balancer that asks /readiness sends nothing here until that changes."
    shutting_down = "Open requests have shutdown_grace_period_secs to finish."
    reload_failed = "Correct the file, and reload again."
    restart_needed = "Restart or upgrade the router to apply them."
    upgrade_failed = "Read the new process's log, and upgrade again. A reload clears this."
    role_missing = "Resume, bring back or add a worker of that role."
    no_workers = "Add one with --worker-urls, [[workers]], [[discovery]], or POST /workers."
    too_few_workers = "Add workers here, or through the admin API."
    none_available = "Bring an engine back, resume a drained worker, or add one."
    crash = "The supervisor restarts it. Its traceback is under Supervision."
    crash_loop = "Open the actor's crashes under Supervision."
    errors = "Look for refusals under Decisions, and for errors under Workers."
    long_queue = "Raise max_concurrent_requests. If the engines have no room, add workers too."
    indexer_late = "Check the router's CPU, and the indexers under Supervision."
    index_shedding = "Raise index_memory_mb."
    plugin = "Its traceback is in the log. A request that it fails is routed by load."
    state_file = "Add the workers that it held again, through POST /workers."
    access_log = "Make room, or mend the folder's rights. The log goes on by itself."
    gateway_open = "To close it, set api_key above the first [table]. Else set allow_anonymous."
    state_unwritten = "Make room on the disk, or mend state_dir. The router keeps trying."

    # A source of workers.
    source_file = "Correct the file. To replace it safely, write another and rename that."
    source_dns = "Check the name and the resolver, and that some engine is registered under it."
    source_kubernetes = "Check the API server, and the kubernetes table under [[discovery]]."
    source_forbidden = (
        "Give the router a valid token that may list and watch that namespace's pods."
    )
    source_too_large = "Narrow it down, or split it into several sources."

    # A cluster.
    store_down = (
        "Check the store and [cluster]. Without it each replica serves alone, then catches up."
    )
    store_garbage = (
        "Give the cluster a namespace of its own, or delete those workers from the store."
    )
    unshared_workers = "Set shared_key_path on every replica."
    replica_key_mismatch = "Give every replica the same file as shared_key_path."
    replica_version_mismatch = "Run the same release on every replica."
    replica_silent = "Unless it was stopped, check it and its way to the store."
    replica_lagging = "Check the CPU of the replicas and the store, and the network between them."

    # A remote index.
    index_down = "Check the router at indexer_url. It is used again as soon as it answers."
    index_slow = "Check the CPU of the router at indexer_url, or raise indexer_timeout_secs."
    index_unauthorised = "Set indexer_token to that router's admin_read_token."
    index_incompatible = "Point indexer_url at the admin port of a router of this release."
    index_chained = "Point indexer_url at a router that reads the feeds itself."
    index_key_mismatch = "Give both routers the same file as shared_key_path."
    index_lacks_workers = (
        "Give the router at indexer_url the same workers, spelled alike and with their kv_events, "
        "and a policy that reads the cache."
    )
    remote_index = "Check the router at indexer_url and its CPU, or raise indexer_timeout_secs."

    def __call__(
        self, detail: str, *values: object, level: Level = "warning", **more: str
    ) -> Finding:
        """A finding of this cause. `values` fill the remedy's braces."""
        return Finding(self.name, detail, self.value.format(*values), level, **more)


def block_size_mismatch(configured: int | None, real: int | None) -> Finding | None:
    if not (configured and real) or configured == real:
        return None
    detail = f"block_size is {configured}, but the engine's is {real}."
    return Cause.block_size_mismatch(detail, real)


def missed_events(rank: int, worker: WorkerSpec) -> Finding:
    if worker.transport == "grpc" and not worker.kv_events:
        return Cause.feed_joined_late(f"Rank {rank} had cached blocks before the router listened.")
    return Cause.feed_incomplete(f"Events of rank {rank} were missed and cannot be replayed.")


def bridge_silent() -> Finding:
    """`feed_silent`, while it is not yet known whether the bridge answers."""
    detail = "The engine serves new prompts, but no KV events come from its bridge."
    remedy = "Wait a few seconds: the router is asking the bridge whether it has stalled."
    return replace(Cause.feed_silent(detail), remedy=remedy)


def cache_pressure(model: str, pressure: CachePressure) -> Finding | None:
    if not (held := pressure.held_requests):
        return None
    return Cause.cache_pressure(
        f"Sent now, {'it' if held == 1 else 'they'} would evict contexts that are about to return. "
        + working_set(pressure),
        more_workers(pressure),
        title=f"{held:,} cold prompt{' is' if held == 1 else 's are'} held for {model}",
    )


def more_workers(pressure: CachePressure) -> str:
    workers = max(1, pressure.workers_needed)
    return f"{workers:,} more worker{'s' * (workers != 1)}"


def working_set(pressure: CachePressure) -> str:
    needed, capacity = pressure.working_set_tokens, pressure.capacity_tokens
    return f"The working set is {needed:,} tokens, and the caches have room for {capacity:,}."


def worker_finding(status: str, degraded: Finding | None, error: str | None) -> Finding | None:
    """Why a worker's status is not "ready"."""
    match status:
        case "ready":
            return None
        case "degraded":
            return degraded
        case "unhealthy" if degraded and degraded.cause == "frozen":
            return degraded
        case "unhealthy":
            return Cause.unhealthy(error or "its breaker is open")
        case "pending" if error:
            return Cause.unreachable(error)
        case "pending":
            return Cause.pending("no answer yet")
        case "asleep":
            return Cause.asleep(error or "the engine says so")
    return Finding(status, "it gets no new requests", "", "info")
