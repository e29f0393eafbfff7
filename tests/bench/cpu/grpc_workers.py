"""Instant gRPC workers, which pose as vLLM's `VllmEngine` and hand out a real tokenizer.

`python -m tests.bench.cpu.grpc_workers COUNT` prints their URLs, and then that of /stats. A
streamed reply never ends, and has `max_tokens` tokens a second. As in an engine's step, a worker
sends a token to all of its streams together.
"""

import hashlib
import json
import sys
from collections import Counter
from io import BytesIO
from zipfile import ZIP_DEFLATED, ZipFile

import trio
from smg_grpc_proto import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated import common_pb2

from actors.runtime.snapshots import Published
from messages.config import Config
from router.grpc.client.wire import Code
from router.http.server import HttpServer
from router.http.wire import JSON
from router.prompts.exact.local import LocalTokenizer
from tests.bench.cpu.tokenizing import TOKENIZER
from tests.bench.cpu.workers import BLOCK_SIZE, CAPACITY_TOKENS, MODEL
from tests.support.sim.grpc_server import Abort, serve_grpc

_SERVICE = "/vllm.grpc.engine.VllmEngine/"
_CHUNK_BYTES = 65536


def _fixed_replies(local):
    with ZipFile(buffer := BytesIO(), "w", ZIP_DEFLATED) as archive:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            archive.write(local._folder / name, name)
    data = buffer.getvalue()
    chunks = [
        common_pb2.GetTokenizerChunk(data=data[start : start + _CHUNK_BYTES])
        for start in range(0, len(data), _CHUNK_BYTES)
    ]
    chunks[-1].sha256 = hashlib.sha256(data).hexdigest()
    model = {"model_path": MODEL, "served_model_name": MODEL, "tokenizer_path": MODEL}
    replies = {
        "GetTokenizer": chunks,
        "HealthCheck": [vllm.HealthCheckResponse(healthy=True)],
        "GetModelInfo": [
            vllm.GetModelInfoResponse(**model, is_generation=True, max_context_length=2**20)
        ],
        "GetServerInfo": [vllm.GetServerInfoResponse(block_size=BLOCK_SIZE, data_parallel_size=1)],
        "GetLoads": [vllm.GetLoadsResponse(loads=[{"max_total_num_tokens": CAPACITY_TOKENS}])],
    }
    return {name: [each.SerializeToString() for each in reply] for name, reply in replies.items()}


class Worker:
    def __init__(self, fixed, token, counts):
        self.fixed, self.counts = fixed, counts
        self.streams, self.pace = {}, 1  # by request's id: its call, and its abort
        usage = {"prompt_tokens": 1000, "completion_tokens": 1}
        self.chunk = vllm.GenerateResponse(
            chunk={"token_ids": [token], **usage}
        ).SerializeToString()
        whole = {"output_ids": [token], "finish_reason": "length", **usage}
        self.answer = vllm.GenerateResponse(complete=whole).SerializeToString()

    async def handle(self, call):
        name = call.method.removeprefix(_SERVICE)
        if name == "Generate":
            await self.generate(call, vllm.GenerateRequest.FromString(call.request))
        elif name == "Abort":
            for id in set(vllm.AbortRequest.FromString(call.request).request_ids) & {*self.streams}:
                self.streams[id][1].set()
            await call.send(b"")
        elif name in self.fixed:
            self.counts["probes"] += 1
            for reply in self.fixed[name]:
                await call.send(reply)
        else:
            raise Abort(Code.UNIMPLEMENTED)

    async def generate(self, call, request):
        self.counts["requests"] += 1
        self.counts["prompt_tokens"] += len(request.tokenized.input_ids)
        if request.sampling_params.max_tokens == 1:
            for reply in (self.chunk, self.answer)[not request.stream :]:
                await call.send(reply)
            return
        self.pace = request.sampling_params.max_tokens
        self.streams[request.request_id] = call, (aborted := trio.Event())
        self.counts["streams"] += 1
        try:
            await aborted.wait()
        finally:
            del self.streams[request.request_id]
            self.counts["streams"] -= 1

    async def step(self, phase):
        while True:
            await trio.sleep((phase - trio.current_time() * self.pace) % 1 / self.pace)
            for call, _ in list(self.streams.values()):
                if not call.scope.cancel_called:
                    await call.send(self.chunk)
                    self.counts["chunks"] += 1
            await trio.sleep(0.001)


async def main(size):
    local, counts, urls = LocalTokenizer(TOKENIZER), Counter(), []
    [token] = local.tokenizer.encode(" word", add_special_tokens=False).ids
    fixed = _fixed_replies(local)

    async def stats(exchange):
        await exchange.read_body()
        await exchange.respond(200, JSON, json.dumps(counts).encode())

    async with trio.open_nursery() as nursery:
        for number in range(size + 1):
            listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
            scheme = "grpc" if number < size else "http"
            urls.append(f"{scheme}://127.0.0.1:{listeners[0].socket.getsockname()[1]}")
            if number < size:
                worker = Worker(fixed, token, counts)
                nursery.start_soon(serve_grpc, worker.handle, listeners)
                nursery.start_soon(worker.step, number / size)
            else:
                nursery.start_soon(HttpServer(stats, Published(Config())).serve, listeners)
        print(json.dumps(urls), flush=True)


if __name__ == "__main__":
    trio.run(main, int(sys.argv[1]))
