"""How replicas agree on workers: for each URL, the latest edit wins."""

from collections.abc import Mapping

from messages.fleet import StoredWorker

_REMEMBERED_SECS = 30 * 86400
_MOST_REMEMBERED = 10_000


def supersedes(edit: StoredWorker, known: StoredWorker | None) -> bool:
    return known is None or edit.changed_at > known.changed_at


def worth_keeping(edits: Mapping[str, StoredWorker], now: float) -> dict[str, StoredWorker]:
    """Added workers stay. Other edits are kept for a time, for the replicas that are away."""
    passing = sorted((e.changed_at, url) for url, e in edits.items() if e.kind != "added")
    forgotten = {url for at, url in passing if at < now - _REMEMBERED_SECS}
    forgotten.update(url for _, url in passing[:-_MOST_REMEMBERED])
    return {url: edit for url, edit in edits.items() if url not in forgotten}
