"""Whether this daemon knows of every request that a drained worker may be running."""

import time

from messages.cluster import HEARTBEAT_SECS, SILENCE_SECS
from messages.fleet import Worker
from router.admin.api import Admin

# By then each replica has heard of a drain, or else is known to be cut off.
_SPREAD_SECS = SILENCE_SECS + HEARTBEAT_SECS / 2


def why_idle_is_unknown(admin: Admin, worker: Worker) -> str | None:
    core = admin.core
    if admin.lifecycle.has_predecessor:
        return "the daemon before an upgrade is still finishing its requests"
    if core.handing_over:
        return "the router is being upgraded"
    if not core.cluster:
        return None
    if core.cluster.value.state != "live":
        return "the cluster's store is not connected"
    if unheard := [each.name for each in core.cluster.value.replicas if each.state != "live"]:
        return f"replica {unheard[0]} is not heard"
    edit = core.fleet.value.edits.get(worker.url)
    if edit and time.time() < edit.changed_at + _SPREAD_SECS:
        return "other replicas may not have heard of the drain yet"
    return None
