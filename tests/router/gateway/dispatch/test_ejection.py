"""Requests that wait on a worker when its probes eject it."""

from tests.router.gateway.rig import Worker, hangs, replies, running
from tests.router.gateway.scripts import in_turn, outcomes

QUICK = {"health_check_interval_secs": 0.02, "health_failure_threshold": 1}


async def test_an_unstreamed_request_fails_over():
    async def freezes(exchange):
        next(worker for worker in workers if worker.requests).up = False
        await hangs(exchange)

    script = in_turn(freezes, replies())
    workers = Worker(script), Worker(script)
    async with running(*workers, **QUICK) as rig:
        response = await rig.post()
        [healthy] = [worker for worker in workers if worker.up]
        assert (response.status, response.headers["x-warmroute-worker"]) == (200, healthy.url)
        await rig.until_idle()
        assert outcomes(rig) == ["failed", "ok"]


async def test_with_no_other_worker_the_request_waits_on():
    async def stalls(exchange):
        worker.up = False
        await rig.until_selector(lambda status: not status.available_workers)
        await replies()(exchange)

    worker = Worker(stalls)
    async with running(worker, **QUICK) as rig:
        assert (await rig.post()).status == 200
        assert len(worker.requests) == 1
