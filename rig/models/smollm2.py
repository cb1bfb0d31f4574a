"""This module converts the real SmolLM2-135M-Instruct to GGUF, for tests that need readable answers."""

import json
import struct
from pathlib import Path

import gguf
import numpy as np

from rig.models.tokenizer import add_tokenizer, hub_json
from rig.models.writing import finish
from rig.tools import smollm2_file


def read_bfloat16(path: Path) -> dict[str, np.ndarray]:
    data = path.read_bytes()
    (header_size,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + header_size])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        raw = np.frombuffer(data, np.uint16, (end - start) // 2, 8 + header_size + start)
        tensors[name] = (raw.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])
    return tensors


def write_smollm2(path: Path) -> None:
    config = hub_json("config.json")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name("smollm2")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    add_tokenizer(writer, hub_json("tokenizer_config.json")["chat_template"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in read_bfloat16(smollm2_file("model.safetensors")).items():
        if count := heads.get(name.split(".")[-2]):
            # GGUF pairs each head's rotary dimensions; the hub layout splits them in halves.
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        dtype = np.float32 if tensor.ndim == 1 else np.float16
        writer.add_tensor(names[name.removesuffix(".weight")] + ".weight", tensor.astype(dtype))
    finish(writer)
