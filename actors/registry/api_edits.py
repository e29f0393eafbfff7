"""The admin API as a source of workers. It tells of single edits, which are stored and shared."""

from msgspec.structs import replace

from actors.edits import supersedes
from actors.registry.roster import Roster
from messages.config import WorkerSpec
from messages.fleet import AddWorker, EditRefusal, RemoveWorker, StoredWorker, UpdateWorker, Worker

Edit = AddWorker | UpdateWorker | RemoveWorker


def apply(roster: Roster, edit: Edit, now: float | None) -> Worker | EditRefusal:
    """Only a cluster gives the time, and only it remembers edits of other sources' workers."""
    match edit:
        case AddWorker():
            worker = roster.add(edit.spec, "api")
        case UpdateWorker():
            worker = roster.update(edit.worker_id, edit.settings, edit.draining, edit.moving)
        case RemoveWorker():
            worker = roster.remove(edit.worker_id)
    if isinstance(worker, EditRefusal):
        return worker
    edits, bare = roster.own_edits(), WorkerSpec(url=worker.url)
    known, stays = edits.pop(worker.url, None), not isinstance(edit, RemoveWorker)
    # Later than the edit that it replaces, whatever the clock of that one's author said.
    at = 0.0 if now is None else max(now, known.changed_at + 0.001 if known else 0)
    if stays and worker.origin == "api":
        edits[worker.url] = StoredWorker(worker.spec, worker.drained, "added", at)
    elif stays and now is not None:
        edits[worker.url] = StoredWorker(bare, worker.drained, "configured", at)
    elif now is not None:
        edits[worker.url] = StoredWorker(bare, False, "removed", at)
    return worker


def merge(roster: Roster, edit: StoredWorker, started_at: float) -> None:
    """Follow an edit from the state file or another replica, unless a later one is known."""
    url = edit.spec.url
    if not supersedes(edit, roster.edits.get(url)):
        return
    roster.own_edits()[url] = edit
    if (worker := roster.find(url)) is None:
        if edit.kind == "added":
            roster.add(edit.spec, "api", edit.draining)
    elif edit.kind == "removed":
        # A restart brings a listed worker back, in a cluster as on one router.
        if worker.origin == "api" or edit.changed_at > started_at:
            roster.remove(worker.id)
    elif worker.origin == "api" and edit.kind == "added":
        roster.revise(worker, spec=edit.spec, drained=edit.draining)
    else:
        hand_over(roster, roster.revise(worker, drained=edit.draining))


def hand_over(roster: Roster, worker: Worker) -> None:
    """If another source has taken it over, it goes when that one no longer lists it."""
    edit = roster.edits.get(worker.url)
    if edit and edit.kind == "added" and worker.origin != "api":
        taken = replace(edit, spec=WorkerSpec(url=worker.url), kind="configured")
        roster.own_edits()[worker.url] = taken
