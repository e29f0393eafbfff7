"""What a simulated gRPC engine says about itself, with the real servicers' mistakes."""

import json

from tests.support.sim import grpc_tokenizer


def report(engine, method):
    is_sglang = engine.settings.framework == "sglang"
    match method:
        case "HealthCheck":
            return {"healthy": engine.healthy}
        case "GetModelInfo":
            told = _model_info(engine)
            return told | _sglang_model_info(engine, told) if is_sglang else told
        case "GetServerInfo":
            return _sglang_server_info(engine) if is_sglang else _vllm_server_info(engine)
    return {"loads": _loads(engine)[: None if engine.has_statistics else 1]}


def _model_info(engine):
    return {
        "served_model_name": engine.settings.model,
        "tokenizer_path": engine.settings.model,
        "is_generation": engine.generates,
        "max_context_length": engine.context_tokens or engine.ranks[0].scheduler.max_context,
        "vocab_size": grpc_tokenizer.VOCABULARY,
        "eos_token_ids": [grpc_tokenizer.EOS_TOKEN],
        "default_sampling_params_json": json.dumps(engine.model_defaults),
    }


def _sglang_model_info(engine, true):
    if engine.settings.rust:
        return {"max_req_input_len": true["max_context_length"]}
    return {
        "max_context_length": engine.ranks[0].scheduler.max_context,
        "max_req_input_len": true["max_context_length"] - 6,
        "vocab_size": 128256,
        "eos_token_ids": [],
    }


def _vllm_server_info(engine):
    settings, parser = engine.settings, engine.reasoning_parser
    return {
        "block_size": settings.block_size,
        "data_parallel_size": settings.group_ranks or settings.ranks,
        "engine_reasoning_parser": parser,
        "constrained_decoding_start": "after_reasoning" if parser else "first_token",
    }


def _sglang_server_info(engine):
    """Its flags are as they were typed, and not as the engine resolved them."""
    settings = engine.settings
    flags = {
        "page_size": settings.block_size,
        "dp_size": settings.ranks,
        "load_balance_method": "auto",
        "disaggregation_mode": settings.role.replace("regular", "null"),
        "disaggregation_bootstrap_port": settings.bootstrap_port,
        "engine_reasoning_parser": engine.reasoning_parser,
    }
    return {
        "server_args": flags | engine.flags,
        "scheduler_info": {} if settings.rust else {"status": "ready"},
        "sglang_version": "0.5.23",
    }


def _loads(engine):
    return [
        {
            "dp_rank": number,
            "num_running_reqs": rank.scheduler.running,
            "num_waiting_reqs": len(rank.scheduler.waiting),
            "max_total_num_tokens": rank.scheduler.max_context,
            "token_usage": rank.scheduler.cache.in_use / rank.scheduler.cache.capacity,
        }
        for number, rank in enumerate(engine.ranks, engine.settings.first_rank)
    ]
