"""A daemon that sends its spans, with the real SDK, to a collector of ours."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
import trio
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from tests.support.client import Client
from tests.support.cluster import start_worker
from tests.support.command import free_ports, running, warmroute
from tests.support.sim.engine import Fault
from tests.support.waiting import eventually

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACED = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "a=b", "baggage": "team=x"}
ERROR = 2


class Collector(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.batches = []

    def Export(self, request, _context=None):
        self.batches += request.resource_spans
        return otlp.ExportTraceServiceResponse()

    def named(self, name):
        spans = [span for batch in self.batches for x in batch.scope_spans for span in x.spans]
        found = [span for span in spans if span.name == name and span.trace_id.hex() == TRACE]
        return sorted(found, key=lambda span: span.start_time_unix_nano)


@pytest.fixture
def collector():
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            collector.Export(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    over_grpc = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(collector, over_grpc)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as over_http:
        grpc_port = over_grpc.add_insecure_port("127.0.0.1:0")
        collector.ports = {"": over_http.server_port, "grpc": grpc_port}
        threading.Thread(target=over_http.serve_forever).start()
        over_grpc.start()
        yield collector
        over_http.shutdown()
        over_grpc.stop(0)


@asynccontextmanager
async def traced(nursery, workers, collector_port, *flags, **variables):
    [port] = free_ports(1)
    urls = [worker.url for worker in workers]
    command = warmroute("serve", "--port", port, "--admin-port", 0, "--worker-urls", *urls, *flags)
    variables["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{collector_port}"
    async with running(command, env=os.environ | variables) as daemon:
        await daemon.ready(client := Client(nursery, f"http://127.0.0.1:{port}"))
        yield daemon, client


def attributes(span):
    return {
        each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes
    }


@pytest.mark.parametrize(("processes", "protocol"), [(1, ""), (2, "grpc")])
async def test_attempts_are_the_parents_of_the_engines_spans(
    nursery, collector, processes, protocol
):
    worker = await start_worker(nursery, "none")
    flags = "--gateway-processes", processes, "--max-concurrent-requests", 1
    variables = {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol, "OTEL_BSP_SCHEDULE_DELAY": "600000"}
    port, engine = collector.ports[protocol], worker.engine
    async with traced(nursery, [worker], port, *flags, **variables) as (daemon, client):
        engine.faults.extend([Fault(hold=(hold := trio.Event())), Fault(status=503)])
        async with trio.open_nursery() as both:
            both.start_soon(client.chat, "In front")
            await eventually(lambda: engine.received)
            both.start_soon(client.chat, "A private prompt", TRACED)
            await trio.sleep(0.5)  # the wait that the span must show
            hold.set()
        daemon.process.terminate()  # which must send the spans that wait
        assert await daemon.wait() == 0

    [request], attempts = collector.named("POST /v1/chat/completions"), collector.named("attempt")
    assert request.parent_span_id.hex() == PARENT
    standard = {
        "url.scheme": "http",
        "url.path": "/v1/chat/completions",
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "vllm",
        "gen_ai.usage.cache_read.input_tokens": 0,
        "gen_ai.usage.output_tokens": 4,
    }
    assert attributes(request).items() >= standard.items()
    connection = {
        "http.request.method": "POST",
        "server.address": "127.0.0.1",
        "server.port": engine.settings.port,
        "url.full": f"{worker.url}/v1/chat/completions",
    }
    assert attributes(attempts[0]).items() >= connection.items()
    queue, selections = collector.named("queue")[0], collector.named("select")
    assert {span.parent_span_id for span in (queue, *selections, *attempts)} == {request.span_id}
    assert queue.end_time_unix_nano - queue.start_time_unix_nano > 1e8
    assert attributes(selections[0])["warmroute.worker"] == worker.url
    assert [span.status.code for span in (*attempts, request)] == [ERROR, 0, 0]
    heard = [each.headers for each in list(engine.received)[1:]]
    assert [each["traceparent"] for each in heard] == [
        f"00-{TRACE}-{span.span_id.hex()}-01" for span in attempts
    ]
    assert (heard[1]["tracestate"], heard[1]["baggage"]) == ("a=b", "team=x")
    assert attributes(collector.batches[0].resource)["service.name"] == "warmroute"
    assert "private" not in str(collector.batches)


async def test_a_dead_collector_holds_up_neither_requests_nor_the_exit(nursery):
    worker, [nobody] = await start_worker(nursery, "none"), free_ports(1)
    async with traced(nursery, [worker], nobody, OTEL_EXPORTER_OTLP_TIMEOUT="600") as (
        daemon,
        client,
    ):
        for headers in (TRACED, {"traceparent": "nonsense", "baggage": "\xff=;"}):
            assert (await client.chat("Hello", headers)).text
        daemon.process.terminate()
        assert await daemon.wait(20) == 0


async def test_malformed_trace_headers_write_nothing_in_the_log(nursery, collector):
    worker = await start_worker(nursery, "none")
    async with traced(nursery, [worker], collector.ports[""]) as (daemon, client):
        await client.chat("Hello", TRACED | {"tracestate": "client's words", "baggage": "a,b"})
        daemon.process.terminate()
        await daemon.wait(20)
        assert "library message" not in daemon.output


async def test_a_bad_variable_only_turns_tracing_off(nursery):
    worker = await start_worker(nursery, "none")
    async with traced(nursery, [worker], 1, OTEL_EXPORTER_OTLP_PROTOCOL="json") as (daemon, client):
        await client.chat("Hello", TRACED)
        assert "must be http/protobuf or grpc" in daemon.output
    assert worker.engine.received[0].headers["traceparent"] == TRACED["traceparent"]


async def test_a_move_ends_one_attempt_and_is_no_resend(nursery, collector):
    workers = [await start_worker(nursery, "none", speed=1000) for _ in range(2)]
    workers[1].engine.faults = faults = workers[0].engine.faults
    async with traced(nursery, workers, collector.ports[""]) as (daemon, client):
        await eventually(lambda: daemon.output.count("worker ready") == 2)
        faults.append(Fault(cut_after_tokens=2))
        await client.chat("Go on", TRACED, max_tokens=50)
        daemon.process.terminate()
        assert await daemon.wait() == 0

    [request], (left, moved) = (
        collector.named("POST /v1/chat/completions"),
        collector.named("attempt"),
    )
    [event] = request.events
    assert attributes(event).pop("warmroute.move.gap_secs") > 0
    assert attributes(event)["warmroute.move.to"] == attributes(moved)["warmroute.worker"]
    assert attributes(moved)["warmroute.move.cause"] == "worker_failed"
    assert "http.request.resend_count" not in attributes(moved)
    assert [span.status.code == ERROR for span in (request, left, moved)] == [False, True, False]
    assert left.end_time_unix_nano <= moved.start_time_unix_nano
