"""The messages that cross between the core and a gateway process, and their compact forms."""

from importlib.metadata import version
from types import NoneType
from typing import get_args, get_origin, get_type_hints

from msgspec.structs import replace

from messages import inboxes, routing
from messages.address import Reply
from messages.fleet import Fleet, Target
from messages.inboxes import Welcome
from messages.processes import ChangedPools, FleetChange, Reconfigured
from messages.supervision import CrashRecord

RELEASE = version("warmroute")  # the two ends must be of the same one


class Granted(routing.Booking, frozen=True, kw_only=True):
    """A booking that names its worker by id, since the gateway process has the fleet."""

    worker: int  # type: ignore[assignment]


def _kinds(*inboxes: object) -> list[type]:
    """The messages of these inboxes, and the answers to those that are questions."""
    kinds = [kind for inbox in inboxes for kind in get_args(inbox)]
    hints = (hint for kind in kinds for hint in get_type_hints(kind).values())
    replies = (each for hint in hints for each in (hint, *get_args(hint)))  # some are optional
    answers = [get_args(reply)[0] for reply in replies if get_origin(reply) is Reply]
    kinds += (each for answer in answers for each in (answer, *get_args(answer)))
    kinds += (Granted, CrashRecord, NoneType)
    return [kind for kind in dict.fromkeys(kinds) if isinstance(kind, type)]


KINDS = _kinds(
    inboxes.SelectorInbox, inboxes.LimiterInbox, inboxes.TrackerInbox, inboxes.GatewayProcessInbox
)
AS_JSON = (Welcome, Reconfigured, FleetChange)  # settings may hold integers of over 64 bits


def change_between(old: Fleet, new: Fleet) -> FleetChange:
    change = FleetChange(
        dict.fromkeys(old.workers.keys() - new.workers.keys()),
        dict.fromkeys(old.models.keys() - new.models.keys()),
        replace(new, workers={}, models={}, edits={}, awaited={}),
    )
    for worker in new.workers.values():
        if worker is not old.workers.get(worker.id):
            change.workers[worker.id] = worker
    for name, pools in new.models.items():
        if pools is not old.models.get(name):
            targets = [(target.worker.id, target.rank) for target in pools.targets]
            change.models[name] = ChangedPools(replace(pools, targets=()), targets)
    return change


def changed(old: Fleet, change: FleetChange) -> Fleet:
    workers = {id: worker for id, worker in (old.workers | change.workers).items() if worker}
    models = dict(old.models)
    for name, new in change.models.items():
        if new is None:
            del models[name]
        else:
            targets = tuple(Target(workers[id], rank) for id, rank in new.targets)
            models[name] = replace(new.pools, targets=targets)
    return replace(change.rest, workers=workers, models=models)
