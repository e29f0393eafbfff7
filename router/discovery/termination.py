"""When a terminating pod's streams move: after its short answers, and well before its SIGTERM."""

import re

from router.discovery.pods import Pod, PodContainer

# The rest of the time is for moves that admission holds.
_SHARE_OF_NOTICE, _LONGEST_WAIT_SECS = 0.25, 30.0
_SLEEP = re.compile(r"\bsleep (\d{1,9})\b", re.ASCII)


def moves_at(pod: Pod, port: int | None) -> float | None:
    """A Unix time, or None unless it is terminating."""
    if not (ends := pod.metadata.deletion_timestamp):
        return None
    grace, containers = pod.metadata.deletion_grace_period_seconds or 0, pod.spec.containers
    serving = [each for each in containers if any(p.container_port == port for p in each.ports)]
    notice = min(grace, min(map(_secs_to_sigterm, serving or containers), default=0))
    return ends.timestamp() - grace + min(notice * _SHARE_OF_NOTICE, _LONGEST_WAIT_SECS)


def _secs_to_sigterm(container: PodContainer) -> int:
    """A hook that does not say how long it takes may end at once."""
    for action in container.lifecycle.pre_stop.values():
        found = _SLEEP.search(" ".join(action.command))
        return int(found[1]) if found else action.seconds
    return 0
