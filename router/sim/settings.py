"""What a simulated engine is like.

The defaults have the reference engine's speed. They describe no real GPU: for an 8B model, the
cache alone would take about 160 GB. `hardware.py` has some that do.
"""

from typing import Annotated, Literal

from messages.config import (
    Count,
    CountOrZero,
    Name,
    NonNegative,
    Port,
    Positive,
    Ranks,
    Role,
    Settings,
    about,
)


class StepCosts(Settings, frozen=True, kw_only=True):
    """A step takes the sum of the first five."""

    step_secs: Positive = 8e-3
    prefill_token_secs: Positive = 32e-6
    attention_pair_secs: NonNegative = 1.05e-9  # a token that is prefilled, and an earlier one
    decoder_secs: NonNegative = 0.0  # for each request that is decoding,
    context_token_secs: NonNegative = 50e-9  # and for each token of its context
    # Tokenizing and the network, which hold up no other request. Only virtual time adds it.
    overhead_secs: NonNegative = 0.0


class EngineSettings(Settings, frozen=True, kw_only=True):
    model: Annotated[Name, about("The model's name.")] = "sim"
    adapters: Annotated[tuple[Name, ...], about("The LoRA adapters' names.")] = ()
    framework: Annotated[Literal["vllm", "sglang"], about("The engine to imitate.")] = "vllm"
    role: Annotated[Role, about("Its part in disaggregated serving.")] = "regular"
    kv_connector: Annotated[Literal["nixl", "mooncake"], about("vLLM's hand-off.")] = "nixl"
    ranks: Annotated[Ranks, about("Data-parallel ranks, each with its own cache.")] = 1
    block_size: Annotated[Count, about("Tokens in a KV block.")] = 64
    layers: Annotated[
        Literal["dense", "sliding_window", "mamba"], about("What it has beside full attention.")
    ] = "dense"
    window_tokens: Annotated[Count, about("The length of a sliding window.")] = 1024
    kv_capacity_tokens: Annotated[Count, about("KV cache size of one rank.")] = 1_228_800
    host_capacity_tokens: Annotated[CountOrZero, about("The size of its host tier.")] = 0
    p2p_tokens_per_sec: Annotated[
        Positive | None, about("Gives it a p2p tier, which sends to peers at this rate.")
    ] = None
    max_running: Annotated[Count | None, about("The most requests in a batch.")] = None
    costs: Annotated[StepCosts, about("What its steps take.")] = StepCosts()
    speed: Annotated[Positive, about("How many times faster than those costs it is.")] = 1
    attention_cost: Annotated[NonNegative, about("Scales the cost of attention in prefill.")] = 1
    decode_cost: Annotated[Positive, about("Scales the cost of a decoding step.")] = 1
    tokens_per_chunk: Annotated[Count, about("The most tokens in one chunk of a stream.")] = 1
    api_key: Annotated[Name | None, about("A key that requests must present.")] = None
    events: Annotated[bool, about("Publish KV events on ZeroMQ.")] = True
    replay_batches: Annotated[Count, about("Event batches kept for replay.")] = 10_000
    port: Annotated[Port, about("Its port; 0 picks a free one.")] = 0
    bootstrap_port: Annotated[Port, about("A prefill engine's second port; 0 picks one.")] = 0
    p2p_port: Annotated[Port, about("Rank 0's p2p tier; 0 picks a free port.")] = 0
    events_port: Annotated[Port, about("Rank 0's publisher; 0 picks a free port.")] = 0
    replay_port: Annotated[Port, about("Rank 0's replay socket; 0 picks a free port.")] = 0

    def __post_init__(self) -> None:
        if self.layers != "dense" and self.host_capacity_tokens:
            raise ValueError("a host tier is simulated only where layers is dense")
