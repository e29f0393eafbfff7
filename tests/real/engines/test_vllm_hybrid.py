"""Predictions against vLLM on tiny hybrid models, whose weights are random: `make test-vllm`."""

import json
import shutil
import time
from contextlib import ExitStack
from random import Random

import pytest

from tests.real.engines.clients import Clients
from tests.real.engines.predictions import FEED_DELAY_SECS, is_live, routing
from tests.real.engines.servers import (
    MODEL,
    MODEL_FOLDER,
    Router,
    vllm_and_bridge,
    vllm_over_grpc,
    wait_until,
)
from tests.support.command import free_ports

pytestmark = [pytest.mark.opt_in("WARMROUTE_TEST_ENGINES"), pytest.mark.timeout(1200)]

SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 128,
    "intermediate_size": 256,
    "head_dim": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 4,
    "max_position_embeddings": 32768,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WINDOW = {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "sliding_window": 128,
    "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
}
LINEAR = {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
# The configuration, the tokens in a part of a prompt, and further flags. Both caches overflow.
MODELS = {
    "window": (WINDOW, 300, ("--max-model-len", 3072, "--num-gpu-blocks-override", 330)),
    "linear": (LINEAR, 1100, ("--max-model-len", 9000, "--num-gpu-blocks-override", 80)),
}


@pytest.fixture(params=MODELS)
def model(request, tmp_path):
    """Its flags, and the tokens in a part of a prompt."""
    config, part_tokens, flags = MODELS[request.param]
    (folder := tmp_path / "model").mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copy(MODEL_FOLDER / name, folder)
    (folder / "config.json").write_text(json.dumps(SHAPE | config))
    flags += ("--max-num-batched-tokens", 512 if config is WINDOW else 2048)
    return ("--model", folder, "--load-format", "dummy", "--dtype", "bfloat16", *flags), part_tokens


def prompts(seed, part_tokens):
    """A conversation that is resent, edited and rewound, and three questions on one document."""
    random = Random(seed)

    def part(parts=1):
        length = parts * part_tokens + random.randrange(part_tokens // 4)
        return [random.randrange(100, 40_000) for _ in range(length)]

    system, document = part(2), part(4)
    second = (first := system + part(2)) + part()
    yield from (first, second, third := second + part(), third)
    yield from (system + part(2), system + part(2), third[:-50] + part(), first + part())
    yield from (document + part() for _ in range(3))
    yield third + part()


def outcomes(clients, sent):
    """Each prompt's predicted and reported cached tokens."""
    found = []
    for prompt in sent:
        time.sleep(FEED_DELAY_SECS)
        reply = clients.openai.completions.create(model=MODEL, prompt=prompt, max_tokens=2)
        details = reply.usage.prompt_tokens_details
        found.append((clients.predicted_tokens, details.cached_tokens if details else 0))
    print(found)
    return found


def check_exact(clients, sent):
    predicted, reported = zip(*outcomes(clients, sent), strict=True)
    assert predicted == reported
    return reported


def test_predictions_equal_cached_tokens_with_evictions_and_after_a_restart(tmp_path, model):
    flags, part_tokens = model
    engine, bridge = servers = vllm_and_bridge(tmp_path, flags)
    with engine, bridge:
        engine.wait_ready()
        with routing(tmp_path, servers) as (router, clients):
            router.wait_for(checkpoints="presumed")  # by its metrics, before any event
            check_exact(clients, prompts(1, part_tokens))
            reported = check_exact(clients, prompts(2, part_tokens))
            assert reported[9] == 0 < reported[10]  # a document's second question, and its third
            router.wait_for(status="ready", checkpoints="announced")
        with routing(tmp_path, servers) as (router, clients):
            router.wait_for(checkpoints="announced")
            assert check_exact(clients, list(prompts(2, part_tokens))[::-1])[1] > 0
            assert check_exact(clients, list(prompts(1, part_tokens))[:1]) == (0,)  # evicted


def test_over_grpc_they_are_exact_with_zeromq_and_near_without(tmp_path, model):
    """The gRPC server relays only the events of full attention."""
    flags, part_tokens = model
    [port] = free_ports(1)
    events = {"enable_kv_cache_events": True, "publisher": "zmq"}
    events["endpoint"] = source = f"ipc://{tmp_path}/hybrid-events"
    events["replay_endpoint"] = replay = f"tcp://127.0.0.1:{port}"
    engine = vllm_over_grpc(tmp_path, *flags, "--kv-events-config", json.dumps(events))
    worker = f'[[workers]]\nurl = "{engine.url.replace("http", "grpc")}"\n'

    def routed(stack, config):
        router = stack.enter_context(Router(tmp_path, config))
        router.wait_ready("/readiness")
        wait_until(lambda: is_live(router))
        return router, stack.enter_context(Clients(router.url))

    with engine:
        with ExitStack() as stack:
            config = f'{worker}kv_events = "{source}"\nkv_replay = "{replay}"\n'
            router, clients = routed(stack, config)
            check_exact(clients, prompts(1, part_tokens))
            router.wait_for(status="ready", checkpoints="announced")
        with ExitStack() as stack:
            router, clients = routed(stack, worker)
            outcomes(clients, [[7] * 2 * part_tokens])  # its events show that it is a hybrid
            router.wait_for(checkpoints="presumed")
            found = outcomes(clients, prompts(2, part_tokens))
            near = [abs(predicted - reported) <= 64 for predicted, reported in found]
            assert near[9] and near[10] and sum(near) >= 8
