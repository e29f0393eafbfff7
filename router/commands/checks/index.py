"""Tries the router at `indexer_url` as a replica would."""

import trio

from actors.findings import Cause
from actors.remote_index import IndexFailure, IndexLink
from actors.remote_index.columns import Columns
from actors.remote_index.feeds import lacking_workers
from messages.config import Config
from router.commands.checks.report import CheckReport
from router.commands.terminal import counted


async def check_index(
    link: IndexLink, config: Config, fingerprint: str, found: CheckReport
) -> None:
    try:
        with trio.fail_after(config.health_check_timeout_secs):
            theirs = {each.url: each for each in (await link.feeds()).workers}
            began = trio.current_time()
            await link.overlaps(Columns(fingerprint).query([]))
    except IndexFailure as failure:
        found.error("index", failure.finding)
        return
    except trio.TooSlowError:
        detail = f"It gave no answer within {config.health_check_timeout_secs:g} s."
        found.error("index", Cause.index_down(detail))
        return
    if (secs := trio.current_time() - began) > config.indexer_timeout_secs:
        found.warning("index", Cause.index_slow(f"An empty query took {secs:.3f} s."))
    feeds = counted(sum(bool(each.feed) for each in theirs.values()), "feed")
    found.ok("index", f"{config.indexer_url} answers, and reads {feeds}.")
    lacking = [
        f"{spec.url} has no feed there"
        for spec in config.workers
        if spec.kv_events != "off" and not (spec.url in theirs and theirs[spec.url].feed)
    ]
    if lacking:
        found.warning("index", lacking_workers(lacking))
