"""A real vLLM's messages, served again by grpcio to the whole router."""

import json
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import grpc
import pytest
from google.protobuf.json_format import MessageToDict, ParseDict
from smg_grpc_proto import vllm_engine_pb2
from smg_grpc_proto.generated import common_pb2

from messages.config import ModelSettings, WorkerSpec
from tests.router.engines.canned import MODEL
from tests.router.prompts.conftest import folder
from tests.support.cluster import Cluster
from tests.support.paths import FIXTURES
from tests.support.waiting import eventually

__all__ = ["folder"]

CAPTURE = FIXTURES / "captures/vllm/grpc-calls.jsonl"
CALLS = {row["name"]: row for row in map(json.loads, CAPTURE.read_text().splitlines())}


class Replayer(grpc.GenericRpcHandler):
    def __init__(self):
        self.next_call, self.asked, self.subscribers = None, None, []

    def service(self, details):
        name = details.method.removeprefix("/vllm.grpc.engine.VllmEngine/")
        if name == "SubscribeKvEvents":
            return grpc.unary_stream_rpc_method_handler(self._events)
        if row := CALLS[self.next_call] if name == "Generate" else CALLS.get(name):
            return grpc.unary_stream_rpc_method_handler(lambda *call: self._replay(row, *call))
        return None

    def _replay(self, row, request, context):
        if row["method"] == "Generate":
            asked = vllm_engine_pb2.GenerateRequest.FromString(request)
            self.asked = MessageToDict(asked, preserving_proto_field_name=True)
        for reply in row["replies"]:
            message = getattr(vllm_engine_pb2, f"{row['method']}Response")()
            yield ParseDict(reply, message).SerializeToString()
        if row["status"] != "OK":
            context.abort(grpc.StatusCode[row["status"]], row["details"])

    def _events(self, request, context):
        self.subscribers.append(batches := SimpleQueue())
        context.add_callback(lambda: batches.put(None))
        context.send_initial_metadata(())
        for batch in iter(batches.get, None):
            yield ParseDict(batch, common_pb2.KvEventBatch()).SerializeToString()


@pytest.fixture
async def replay(nursery, folder):
    server = grpc.server(ThreadPoolExecutor(8), [replayer := Replayer()])
    url = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    models = {MODEL: ModelSettings(tokenizer=folder)}
    cluster = Cluster(nursery, [], workers=(WorkerSpec(url=url),), models=models)
    await cluster.start_router()

    async def feed():
        return (await cluster.admin.get("/workers")).json["workers"][0]["feed"] or {}

    async def is_live():
        return (await feed()).get("state") == "live"

    async def ask(name, **fields):
        replayer.next_call, request = name, CALLS[name]["request"]
        body = {"prompt": request["tokenized"]["input_ids"], **request["sampling_params"]}
        if request["stream"]:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return await cluster.client.post("/v1/completions", body | fields)

    await eventually(is_live)
    yield ask, replayer, feed
    server.stop(0)


@pytest.mark.parametrize(
    ("name", "texts", "reason", "output_tokens"),
    [
        ("stream-cold", ["The river runs past the mill"], "length", 6),
        ("whole", ["The river runs past the mill"], "length", 6),
        ("stop-string", ["The "], "stop", 2),
        ("end-of-turn", ["Yes"], "stop", 2),
        ("logprobs", ["The colour is"], "length", 3),
    ],
)
async def test_replies(replay, name, texts, reason, output_tokens):
    ask, replayer, _ = replay
    reply = await ask(name)
    parts = [
        c for each in (reply.events if reply.streamed else [reply.json]) for c in each["choices"]
    ]
    assert ["".join(part["text"] for part in parts)] == texts
    assert (parts[-1]["finish_reason"], reply.usage["completion_tokens"]) == (reason, output_tokens)
    sent = CALLS[name]["request"]
    assert replayer.asked["tokenized"] == sent["tokenized"]
    assert sent["sampling_params"].items() <= replayer.asked["sampling_params"].items()


async def test_choices_interleave_and_a_refusal_keeps_its_words(replay):
    ask, _, _ = replay
    reply = await ask("two-choices")
    ends = [c["index"] for event in reply.events for c in event["choices"] if c["finish_reason"]]
    assert (ends, reply.usage["completion_tokens"], reply.usage["prompt_tokens"]) == ([0, 1], 6, 13)
    refused = await ask("bad-temperature", temperature=1)
    assert refused.status == 400 and "must be non-negative" in refused.json["error"]["message"]


async def test_its_events_predict_its_cached_tokens(replay):
    ask, replayer, feed = replay
    for batch in CALLS["events-during-the-calls-below"]["replies"]:
        for subscriber in replayer.subscribers:
            subscriber.put(batch)

    async def has_blocks():
        return (await feed())["stored_blocks"] >= 3

    await eventually(has_blocks)
    reply = await ask("stream-warm")
    assert reply.predicted_tokens == reply.cached_tokens == 96
    assert ((await feed())["malformed_events"], (await feed())["incomplete_ranks"]) == (0, [])
