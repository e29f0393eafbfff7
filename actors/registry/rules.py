"""The rules that span a worker's settings. They hold for every edit, and for merged edits."""

from messages.config import WorkerSpec


def conflict(spec: WorkerSpec) -> tuple[str, str] | None:
    """A setting that does not go with the others, and why. URL schemes must be in lower case."""
    reads_zeromq = (spec.kv_events or "").startswith(("tcp://", "ipc://"))
    if spec.kv_replay and not reads_zeromq:
        return "kv_replay", "needs a tcp:// or ipc:// kv_events"
    if spec.kv_events_token and reads_zeromq:
        return "kv_events_token", "is for a bridge; ZeroMQ takes no token"
    return None
