"""Engines that take the small model for one that reasons."""

import json
from pathlib import Path

from tests.real.engines import servers

TEMPLATE = Path(__file__).with_name("thinking.jinja")
_MARKERS = {"Question": "<think>", "Answer": "</think>"}


def model_with_markers(folder):
    """Some parsers need a token for each marker, so two words that the model knows are renamed."""
    (copy := folder / "model").mkdir(exist_ok=True)
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        (copy / name).symlink_to(servers.MODEL_FOLDER / name)
    config = json.loads((servers.MODEL_FOLDER / "tokenizer_config.json").read_text())
    del config["added_tokens_decoder"]  # so that those of the other file count
    (copy / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = json.loads((servers.MODEL_FOLDER / "tokenizer.json").read_text())
    model, added = tokenizer["model"], tokenizer["added_tokens"]
    for word, marker in _MARKERS.items():
        model["vocab"][marker] = number = model["vocab"].pop(word)
        added.append(added[0] | {"id": number, "content": marker, "special": False})
    model["merges"] = [
        merge
        for merge in model["merges"]
        if _MARKERS.keys().isdisjoint([*merge.split(), merge.replace(" ", "")])
    ]
    (copy / "tokenizer.json").write_text(json.dumps(tokenizer))
    return copy


def llamacpp(folder):
    return servers.llamacpp(folder, TEMPLATE, slots=4)


def vllm(folder):
    model = ("--model", model_with_markers(folder), "--chat-template", TEMPLATE)
    return servers.vllm_and_bridge(folder, (*model, "--reasoning-parser", "qwen3"))[0]


def vllm_over_grpc(folder):
    return servers.vllm_over_grpc(folder, "--model", model_with_markers(folder))


def sglang(folder):
    model = ("--model-path", model_with_markers(folder), "--chat-template", TEMPLATE)
    parsers = ("--tool-call-parser", "qwen", "--reasoning-parser", "qwen3")
    return servers.sglang(folder, *model, *parsers, "--sleep-on-idle")
