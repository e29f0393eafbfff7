"""SGLang 0.5 over gRPC, through the router, against SGLang's own HTTP: `make test-sglang`."""

import json
import subprocess

import openai
import pytest

from tests.real.engines import conversations
from tests.real.engines.clients import Clients
from tests.real.engines.over_grpc import BODIES, asking, outcome, routing
from tests.real.engines.predictions import BLOCK_TOKENS, cached_as_predicted, is_live
from tests.real.engines.servers import sglang, sglang_over_grpc, wait_until
from tests.support.command import warmroute

pytestmark = [pytest.mark.opt_in("WARMROUTE_TEST_ENGINES"), pytest.mark.timeout(1200)]

WITH_VLLMS_FIELDS = ("seeded copies", "choice", "stop string kept")
COMPARED = [name for name in BODIES if name not in WITH_VLLMS_FIELDS]


@pytest.fixture(scope="module")
def over_http(tmp_path_factory):
    with sglang(tmp_path_factory.mktemp("http")) as engine, Clients(engine.url) as direct:
        engine.wait_ready()
        return {name: outcome(direct, BODIES[name], stream=False) for name in COMPARED}


@pytest.fixture(scope="module")
def over_grpc(tmp_path_factory, over_http):  # one engine at a time
    folder = tmp_path_factory.mktemp("grpc")
    with routing(folder, sglang_over_grpc(folder)) as (router, clients):
        wait_until(lambda: is_live(router))
        yield folder, clients


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", COMPARED)
def test_answers_finish_reasons_and_usage_equal_https(over_http, over_grpc, name, stream):
    *expected, logprobs = over_http[name]
    *found, found_logprobs = outcome(over_grpc[1], BODIES[name], stream)
    assert found == expected and found_logprobs == pytest.approx(logprobs, abs=0.01)


def test_predictions_equal_cached_tokens(over_grpc):
    found = [cached_as_predicted(over_grpc[1], "chat", body) for body in conversations.chat()]
    assert found[-1].cached_tokens > found[-2].prompt_tokens - 2 * BLOCK_TOKENS


def test_an_overlong_prompt_is_the_clients_error(over_grpc):
    with pytest.raises(openai.BadRequestError, match="context length is 4096"):
        over_grpc[1].chat(asking("word " * 5000))


def test_check_finds_no_error(over_grpc):
    command = warmroute("check", "--json", "--config", *over_grpc[0].glob("*.toml"))
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert json.loads(done.stdout)["ok"], done.stdout
