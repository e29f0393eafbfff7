"""SGLang with two ranks, with HiCache, and as a prefill and decode pair: `make test-sglang`."""

import json
import socket
import subprocess
from contextlib import ExitStack, suppress

import pytest

from tests.real.engines import conversations
from tests.real.engines.clients import Clients
from tests.real.engines.isolation import new_prompt
from tests.real.engines.predictions import (
    BLOCK_TOKENS,
    cached_as_predicted,
    is_live,
)
from tests.real.engines.servers import (
    INSTALLED,
    MODEL,
    SGLANG_FOR_AGENTS,
    Router,
    sglang,
    wait_until,
)
from tests.real.engines.with_feed import QUESTION
from tests.support.command import free_ports, warmroute

pytestmark = [pytest.mark.opt_in("WARMROUTE_TEST_ENGINES"), pytest.mark.timeout(1200)]

WITHOUT_CUDA = ("--disaggregation-decode-retraction-backup", "cpu_tensor")
FIELDS = {"chat": "messages", "messages": "messages", "responses": "input"}


def publishing(ranks=1):
    """On ports that the engine tells the router. Each rank adds 1 to both."""
    while True:
        [first] = free_ports(1)
        with suppress(OSError), ExitStack() as held:
            for port in range(first, first + 2 * ranks):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            break
    endpoint, replay = (f"tcp://127.0.0.1:{port}" for port in (first, first + ranks))
    events = {"publisher": "zmq", "bind": True, "endpoint": endpoint, "replay_endpoint": replay}
    return "--kv-events-config", json.dumps(events)


def routing(folder, *engines):
    urls = json.dumps([each.url for each in engines])
    return Router(folder, f"worker_urls = {urls}\nallow_pin_headers = true")


@pytest.fixture(scope="class")
def engine(tmp_path_factory):
    folder, cores = tmp_path_factory.mktemp("ranks"), {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    with sglang(folder, "--dp-size", 2, *publishing(2), environment=cores) as engine:
        engine.wait_ready()
        yield engine


class TestTwoRanks:
    def test_each_ranks_cache_is_predicted(self, tmp_path, engine):
        with routing(tmp_path, engine) as router, Clients(router.url) as clients:
            router.wait_ready("/readiness")
            wait_until(lambda: is_live(router))
            pin = {"x-warmroute-pin-worker": str(router.workers()[0]["id"])}
            for api, field in FIELDS.items():
                body = {field: [{"role": "user", "content": new_prompt()}]}
                found = []
                for rank in "0110":
                    pinned = body | {"extra_headers": pin | {"x-warmroute-pin-rank": rank}}
                    found.append(cached_as_predicted(clients, api, pinned).cached_tokens > 0)
                assert found == [False, False, True, True]

            for _ in range(2):  # the engine itself would deal the turns out in turn
                earlier_tokens = 0
                for body in conversations.codex():
                    answer = cached_as_predicted(clients, "responses", body)
                    assert answer.cached_tokens > earlier_tokens - 2 * BLOCK_TOKENS
                    earlier_tokens = answer.prompt_tokens

    def test_check_passes_and_names_the_flags_that_agents_lack(self, engine):
        command = warmroute("check", "--strict", "--json", "--worker-urls", engine.url)
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout
        flags = [each["engine_flag"] for each in json.loads(done.stdout)["findings"]]
        assert [*filter(None, flags)] == ["--tool-call-parser NAME", "--reasoning-parser NAME"]


def test_prompts_in_the_host_tier_are_predicted(tmp_path):
    flags = ("--enable-hierarchical-cache", "--max-total-tokens", 256, "--hicache-ratio", 3)
    flags += ("--hicache-io-backend", "direct", "--hicache-mem-layout", "layer_first")
    bodies = [{"messages": [{"role": "user", "content": new_prompt()}]} for _ in range(14)]
    with sglang(tmp_path, *flags, *publishing()) as engine:
        engine.wait_ready()
        with routing(tmp_path, engine) as router, Clients(router.url) as clients:
            router.wait_ready("/readiness")
            wait_until(lambda: is_live(router))
            answers = [cached_as_predicted(clients, "chat", body) for body in bodies]
            # The device holds two prompts, and the host some six.
            again = cached_as_predicted(clients, "chat", bodies[-4])
            assert again.cached_tokens > 0 and again.text == answers[-4].text
            assert cached_as_predicted(clients, "chat", bodies[0]).cached_tokens == 0


@pytest.fixture(scope="class")
def pair(tmp_path_factory):
    python = INSTALLED / "sglang/bin/python"
    if subprocess.run([python, "-c", "import mooncake.engine"]).returncode:
        pytest.skip("Mooncake needs Debian's libibverbs1, libnuma1 and libcurl4")
    folder, [port] = tmp_path_factory.mktemp("pair"), free_ports(1)
    flags = (
        *SGLANG_FOR_AGENTS,
        "--disaggregation-bootstrap-port",
        port,
        "--disaggregation-mode",
    )
    over_tcp = {"MC_FORCE_TCP": "1", "MOONCAKE_PROTOCOL": "tcp"}
    with (
        sglang(folder, *flags, "prefill", *publishing(), environment=over_tcp) as prefill,
        sglang(folder, *flags, "decode", *WITHOUT_CUDA, environment=over_tcp) as decode,
    ):
        prefill.wait_ready()
        decode.wait_ready()
        with routing(folder, prefill, decode) as router, Clients(router.url) as clients:
            router.wait_ready("/readiness")
            router.wait_for(available=True)
            yield prefill, decode, clients


class TestPair:
    @pytest.mark.parametrize("stream", [False, True])
    def test_every_api_is_answered_by_both(self, pair, stream):
        prefill, decode, clients = pair
        for api, field in FIELDS.items():
            assert "Paris" in getattr(clients, api)({field: QUESTION}, stream).text
            assert clients.headers["x-warmroute-prefill-worker"] == prefill.url
            assert clients.worker == decode.url

    def test_the_prefill_workers_cache_is_predicted(self, pair):
        *_, clients = pair
        found = [cached_as_predicted(clients, "chat", body) for body in conversations.chat()]
        assert found[-1].cached_tokens > found[-2].prompt_tokens - 2 * BLOCK_TOKENS

    def test_a_batch_is_answered_as_its_prompts_are(self, pair):
        def texts(prompt):
            reply = pair[-1].openai.completions.create(
                model=MODEL, prompt=prompt, max_tokens=6, temperature=0
            )
            return [each.text for each in reply.choices]

        assert texts(["One day", "The sea"]) == texts("One day") + texts("The sea")
