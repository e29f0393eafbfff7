"""What `warmroute check` finds out about each worker, feed and tokenizer."""

import trio

from actors.mailbox import Published
from messages.config import Config
from router.checkup.findings import Finding, Findings
from router.checkup.tokens import load_tokenizers
from router.checkup.worker import WorkerCheck
from router.http.client import HttpClient

__all__ = ["Finding", "check_fleet"]

_WORKERS_AT_ONCE = 32


async def check_fleet(config: Config, *, passive: bool) -> list[Finding]:
    """`passive` sends no inference request."""
    findings: list[Finding] = []
    tokenizers = await load_tokenizers(config, findings)
    client = HttpClient(Published(config))
    checks = [WorkerCheck(client, config, spec, tokenizers, passive) for spec in config.workers]
    waiting = iter(checks)

    async def work() -> None:
        for check in waiting:
            await check.run()

    async with trio.open_nursery() as pool:
        pool.start_soon(client.run)
        async with trio.open_nursery() as nursery:
            for _ in range(_WORKERS_AT_ONCE):
                nursery.start_soon(work)
        pool.cancel_scope.cancel()

    served = {model for check in checks for model in check.facts.models}
    for model in config.models:
        if served and model not in served:
            Findings(f"model {model}", findings).warning(
                "model",
                "No worker that answered serves it, so its settings are unused.",
                f"Name it as the engines do: {', '.join(sorted(served)[:8])}.",
            )
    return findings + [finding for check in checks for finding in check.found.all]
