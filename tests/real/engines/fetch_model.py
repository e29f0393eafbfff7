"""Downloads the tests' model into a folder, and writes it there again as GGUF for llama.cpp."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
import safetensors
from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read_json(folder, name):
    return json.loads((folder / f"{name}.json").read_bytes())


def describe_network(writer, config):
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    for add, name in (
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_rope_freq_base, "rope_theta"),
        (writer.add_bos_token_id, "bos_token_id"),
        (writer.add_eos_token_id, "eos_token_id"),
    ):
        add(config[name])


def describe_tokenizer(writer, folder):
    ids, settings = read_json(folder, "vocab"), read_json(folder, "tokenizer_config")
    tokens = sorted(ids, key=ids.get)
    kinds = [gguf.TokenType.NORMAL] * len(tokens)
    for number in settings["added_tokens_decoder"]:
        kinds[int(number)] = gguf.TokenType.CONTROL
    _version, *merges = (folder / "merges.txt").read_text("utf-8").splitlines()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges(merges)
    writer.add_add_bos_token(False)
    writer.add_chat_template(settings["chat_template"])


def add_weights(writer, folder, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in safetensors.deserialize((folder / "model.safetensors").read_bytes()):
        assert tensor["dtype"] == "BF16", name
        # numpy has no bfloat16, which is the upper half of a float32.
        widened = np.frombuffer(tensor["data"], "<u2").astype("<u4") << 16
        weights = widened.view("<f4").reshape(tensor["shape"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Rotary pairs are half a head apart in transformers, and neighbours in llama.cpp.
            rows = np.arange(len(weights)).reshape(-1, 2, head_size // 2)
            weights = weights[rows.transpose(0, 2, 1).ravel()]
        stored = weights if weights.ndim == 1 else weights.astype("<f2")
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored)


def main(folder):
    snapshot_download(MODEL, local_dir=folder, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    config, draft = read_json(folder, "config"), folder / "model.draft"
    writer = gguf.GGUFWriter(draft, "llama")
    describe_network(writer, config)
    describe_tokenizer(writer, folder)
    add_weights(writer, folder, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    draft.replace(folder / "model.gguf")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
