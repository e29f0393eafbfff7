"""Made-up surveys."""

from actors.runtime.mailbox import Mailbox
from messages.config import Config, WorkerSpec
from messages.fleet import Fleet, IndexerAddress, ModelPools, Worker, WorkerFacts
from messages.load import Load, SelectorStatus, WorkerLoad
from messages.supervision import ActorStatus, CrashRecord, SupervisorStatus
from router.admin.dashboard.survey import RouterSurvey
from router.admin.workers import Standing, status_of

NOW = 1000.0
_INBOX = Mailbox(1)


def standing(number, model="m", feed=True, draining=False, labels=None, **load):
    worker = Worker(
        id=number,
        incarnation=1,
        spec=WorkerSpec(url=f"http://gpu{number}", labels=labels or {}, api_key="hunter2"),
        origin="config",
        facts=WorkerFacts(models=(model,)),
        draining=draining,
        tracker=_INBOX,
        subscriber=_INBOX if feed else None,
    )
    load = Load(worker_id=number, **{"health": "ready", **load})
    status = status_of(worker, load)
    return Standing(worker, WorkerLoad(load, status in ("ready", "degraded"), 1, 0, 0.0), status)


def actor(name, parent="registry", restarts=0, traceback=None):
    return ActorStatus(
        name=name,
        kind=name.partition(":")[0],
        parent=parent,
        worker=None,
        state="running",
        uptime_secs=5.0,
        restarts=restarts,
        last_error=None,
        last_traceback=traceback,
        mailbox=1,
        mailbox_capacity=8,
        messages=0,
        dropped=0,
    )


def crash(name, reason="KeyError", ago=1):
    kind, traceback = name.partition(":")[0], "Traceback" if reason.endswith("Error") else None
    return CrashRecord(NOW - ago, name, kind, reason, f"{reason}: detail", traceback)


def survey(*workers, crashes=(), actors=(), queued=0, pressure=None, waiting=(), **fields):
    indexer = IndexerAddress(_INBOX, _INBOX)
    models = {
        name: ModelPools(name=name, targets=(), pools={}, indexer=indexer)
        for name in {name for each in workers for name in each.worker.facts.models}
    }
    selector = SelectorStatus(
        available_workers=0,
        in_flight=0,
        queued=queued,
        queued_tokens={},
        plugin_failures={},
        pressure=pressure or {},
        longest_waiting=list(waiting),
        workers={},
    )
    return RouterSurvey(
        at=NOW,
        config=Config(),
        fleet=Fleet(workers={each.worker.id: each.worker for each in workers}, models=models),
        workers=list(workers),
        supervisor=SupervisorStatus(list(actors), list(crashes), {}),
        **{"selector": selector, **fields},
    )
