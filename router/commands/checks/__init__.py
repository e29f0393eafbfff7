"""What `warmroute check` finds out about each worker, feed and tokenizer."""

import trio

from actors.findings import Cause
from actors.runtime.failure import ActorFailure, first_cause
from actors.runtime.snapshots import Published
from actors.subscriber.feed import key_fingerprint
from messages.config import ClusterSettings, Config
from messages.findings import Finding
from router.commands.checks.index import check_index
from router.commands.checks.report import CheckReport
from router.commands.checks.tokens import load_tokenizers
from router.commands.checks.worker import WorkerCheck
from router.config.store import store_address
from router.http.client import HttpClient
from router.remote_index import HttpIndexLink
from router.storage.shared_key import load_shared_key

_WORKERS_AT_ONCE = 32


async def check_fleet(config: Config, *, passive: bool) -> list[Finding]:
    """`passive` sends no inference request."""
    findings: list[Finding] = []
    seed = load_shared_key(config.shared_key_path).seed
    if config.cluster:
        await _check_store(config, config.cluster, seed, CheckReport("cluster", findings))
    tokenizers = await load_tokenizers(config, findings)
    client = HttpClient(Published(config))
    checks = [
        WorkerCheck(client, config, spec, tokenizers, seed, passive) for spec in config.workers
    ]
    waiting = iter(checks)

    async def work() -> None:
        for check in waiting:
            await check.run()

    async with trio.open_nursery() as pool:
        pool.start_soon(client.run)
        if config.indexer_url:
            link = HttpIndexLink(client, Published(config), config.indexer_url)
            await check_index(
                link, config, key_fingerprint(seed), CheckReport("remote index", findings)
            )
        async with trio.open_nursery() as nursery:
            for _ in range(_WORKERS_AT_ONCE):
                nursery.start_soon(work)
        pool.cancel_scope.cancel()

    served = {model for check in checks for model in check.facts.models}
    for model in config.models:
        if served and model not in served:
            detail = "No worker that answered serves it, so its settings are unused."
            unserved = Cause.model_unserved(detail, ", ".join(sorted(served)[:8]))
            CheckReport(f"model {model}", findings).warning("model", unserved)
    return findings + [finding for check in checks for finding in check.found.all]


async def _check_store(
    config: Config, settings: ClusterSettings, seed: int, found: CheckReport
) -> None:
    from router.storage.cluster.store import RedisStore  # a lone router never loads its client

    address = store_address(settings)
    store = RedisStore(address, settings.namespace, key_fingerprint(seed))
    try:
        with trio.CancelScope() as connection:
            async with store.connect(config.ca_cert_path, config.connect_timeout_secs):
                await store.read_workers()
                found.ok("store", f"{address} answers.")
                connection.cancel()
    except* ActorFailure as group:
        found.error("store", Cause.store_down(str(first_cause(group))))
