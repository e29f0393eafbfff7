"""vLLM over gRPC, through the router, against the same vLLM's own HTTP: `make test-vllm`."""

import json
import subprocess
import time
from contextlib import closing

import openai
import pytest

from actors.runtime.snapshots import Published
from messages.config import Config, WorkerSpec
from router.engines.client import Declined
from router.grpc.services.questions import GrpcClient
from router.grpc.services.sampling import Generation
from router.grpc.services.vllm_engine import SERVICE
from router.http.client import HttpClient
from tests.real.engines import conversations
from tests.real.engines.clients import Clients
from tests.real.engines.over_grpc import BODIES, TOOLS, asking, outcome, routing
from tests.real.engines.servers import (
    MODEL,
    TEXT_MODEL,
    vllm_and_bridge,
    vllm_over_grpc,
    wait_until,
)
from tests.support.command import warmroute

pytestmark = [pytest.mark.opt_in("WARMROUTE_TEST_ENGINES"), pytest.mark.timeout(1200)]

FEED_DELAY_SECS = 0.5
POOLING = ("--runner", "pooling", "--convert", "embed")


@pytest.fixture(scope="module")
def over_http(tmp_path_factory):
    engine, _ = vllm_and_bridge(tmp_path_factory.mktemp("http"))
    with engine, Clients(engine.url) as direct:
        engine.wait_ready()
        return {name: outcome(direct, body, stream=False) for name, body in BODIES.items()}


@pytest.fixture(scope="class")
def over_grpc(tmp_path_factory, over_http):  # one engine at a time
    folder = tmp_path_factory.mktemp("grpc")
    with routing(folder, vllm_over_grpc(folder)) as (router, clients):
        wait_until(lambda: (router.workers()[0]["feed"] or {}).get("state") == "live")
        yield router, clients


class TestGeneration:
    def test_the_warm_up_leaves_it_sound(self, over_grpc):
        time.sleep(2 * FEED_DELAY_SECS)
        [worker] = over_grpc[0].workers()
        assert worker["feed"]["heard_ranks"] == [0] and worker["status"] == "ready"

    @pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
    @pytest.mark.parametrize("name", BODIES)
    def test_answers_finish_reasons_and_usage_equal_https(self, over_http, over_grpc, name, stream):
        *ours, our_logprobs = outcome(over_grpc[1], BODIES[name], stream)
        *theirs, their_logprobs = over_http[name]
        print(ours)
        assert ours == theirs
        assert our_logprobs == pytest.approx(their_logprobs, abs=1e-3)

    @pytest.mark.parametrize("conversation", [conversations.chat, conversations.long_tool_loop])
    def test_predictions_equal_cached_tokens(self, over_grpc, conversation):
        router, clients = over_grpc
        for number, body in enumerate(conversation()):
            time.sleep(FEED_DELAY_SECS)
            answer = clients.chat(body, stream=number % 2 == 1)
            print(f"predicted {clients.predicted_tokens}, {answer}")
            assert clients.predicted_tokens == answer.cached_tokens >= 32 * number
        assert router.workers()[0]["status"] == "ready"

    @pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
    @pytest.mark.parametrize(
        "choice", ["required", {"type": "function", "function": {"name": "weather"}}]
    )
    def test_a_forced_call_conforms_to_its_tool(self, over_grpc, choice, stream):
        """Over HTTP, vLLM forces the model's own format instead, so the tokens differ."""
        forced = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
        choices, _, _ = outcome(over_grpc[1], asking("Rain?", max_tokens=99, **forced), stream)
        name, brace, arguments = choices[0]["calls"].partition("{")
        assert name == "weather" and json.loads(brace + arguments)["city"] in ("Oslo", "Rome")

    def test_check_finds_no_error(self, over_grpc):
        url = over_grpc[0].workers()[0]["url"]
        printed = subprocess.check_output(warmroute("check", "--worker-urls", url), text=True)
        print(printed)
        assert "A repeated prompt found 64 tokens cached" in printed
        assert "answered a chat" in printed

    async def test_a_refusal_tells_how_many_ranks_it_holds(self, over_grpc):
        spec = WorkerSpec(url=over_grpc[0].workers()[0]["url"])
        asking = GrpcClient(HttpClient(Published(Config())), spec, 30)
        request = SERVICE.generate("a", Generation({"max_tokens": 1}, rank=4), {}, 0)
        with closing(asking), pytest.raises(Declined, match=r"out of range \[0, 1\)"):
            await asking.ask(SERVICE.method("Generate"), SERVICE.prompt(bytes(4)) + request)

    def test_the_engines_refusal_is_the_clients_error(self, over_grpc):
        with pytest.raises(openai.BadRequestError, match="min_tokens"):
            outcome(over_grpc[1], asking("Hi", min_tokens=100), stream=True)

    def test_hanging_up_aborts_the_generation(self, over_grpc):
        router, clients = over_grpc
        endless = {"ignore_eos": True, "max_tokens": 4000}
        with clients.openai.completions.create(
            model=MODEL, prompt="Once", stream=True, extra_body=endless
        ) as events:
            next(events)
            wait_until(lambda: running_at(router) == 1)
        wait_until(lambda: running_at(router) == 0, timeout=20)


def running_at(router):
    """As the engine reports."""
    return sum(rank["running"] for rank in router.workers()[0]["reported_load"])


def test_embeddings_equal_https(tmp_path):
    def embed(clients):
        reply = clients.openai.embeddings.create(model=MODEL, input=["The sea", "A long river"])
        return [value for each in reply.data for value in each.embedding], reply.usage.prompt_tokens

    engine, _ = vllm_and_bridge(tmp_path, (*TEXT_MODEL, *POOLING))
    with engine, Clients(engine.url) as direct:
        engine.wait_ready()
        values, tokens = embed(direct)
    with routing(tmp_path, vllm_over_grpc(tmp_path, *POOLING)) as (_, clients):
        assert embed(clients) == (pytest.approx(values, abs=1e-4), tokens)
