"""Writes a Llama with a byte-pair tokenizer as llama.cpp reads it: write_gguf.py FOLDER OUT.gguf

The folder is one of Transformers', in float32. This runs in the environment that has llama.cpp.
"""

import json
import sys
from pathlib import Path

import gguf
from safetensors.numpy import load_file


def main() -> None:
    folder, writer = Path(sys.argv[1]), gguf.GGUFWriter(sys.argv[2], "llama")
    config = json.loads((folder / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])

    pairs = json.loads((folder / "tokenizer.json").read_text())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(pairs["vocab"], key=pairs["vocab"].get))
    writer.add_token_merges([" ".join(pair) for pair in pairs["merges"]])
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, array in load_file(folder / "model.safetensors").items():
        # Its rotary embedding pairs neighbours, where Transformers' pairs the halves of a head.
        own = array
        if count := heads.get(name.split(".")[-2]):
            own = array.reshape(count, 2, -1, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
