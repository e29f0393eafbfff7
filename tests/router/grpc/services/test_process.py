"""Whether a gRPC worker tells one of its processes from the next."""

from messages.fleet import TokenFacts, WorkerFacts
from router.grpc.services.sglang_scheduler import SERVICE


def test_sglang_tells_by_its_start_time():
    def process(**fields):
        server = SERVICE.messages.GetServerInfoResponse(**fields)
        return SERVICE.with_server_info(WorkerFacts(tokens=TokenFacts()), server).process

    first, later = (process(start_time={"seconds": 5}, uptime_seconds=secs) for secs in (1, 9))
    assert first == later != process(start_time={"seconds": 6})
    assert first and process() is None
