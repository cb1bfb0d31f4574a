"""Write small GGUF models that make a real llama-server usable on two cores.

    python -m benchmarks.make_models [attention hybrid window smollm2]

attention, hybrid and window have random weights and SmolLM2's tokenizer. They
talk nonsense, but llama-server caches them exactly as it caches a large model
of the same kind: trimmable, recurrent + attention, and sliding-window.
smollm2 is the real SmolLM2-135M-Instruct, for readable answers.
Each is made once, in $MILEPOST_TEST_MODELS or .tools/models.
"""

import argparse
import json
import os
import shutil
import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from benchmarks.tools import TOOLS, smollm2_file

ARCHITECTURES = {"attention": "llama", "hybrid": "lfm2", "window": "gemma3"}
KINDS = (*ARCHITECTURES, "smollm2")
WIDTH, HEADS, FEED_FORWARD, LAYERS, CONTEXT = 64, 2, 128, 2, 262_144
HEAD = WIDTH // HEADS

# ChatML that also renders tools and tool calls, as agent models' templates do.
TOOL_TEMPLATE = (
    "{%- if tools %}<|im_start|>system\n# Tools\n"
    "{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}<|im_end|>\n{% endif %}"
    "{%- for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{%- for call in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{%- if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def hub_json(name: str) -> Any:
    return json.loads(smollm2_file(name).read_bytes())


def add_tokenizer(writer: gguf.GGUFWriter, template: str) -> list[str]:
    spec = hub_json("tokenizer.json")
    vocabulary = sorted(spec["model"]["vocab"], key=spec["model"]["vocab"].get)
    control = {token["content"] for token in spec["added_tokens"]}
    kinds = [gguf.TokenType.CONTROL if t in control else gguf.TokenType.NORMAL for t in vocabulary]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(vocabulary)
    writer.add_token_types(kinds)
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)
    return vocabulary


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_random(path: Path, kind: str) -> None:
    writer = gguf.GGUFWriter(path, ARCHITECTURES[kind])
    random = np.random.default_rng(0)

    def matrix(name: str, *shape: int, dtype: type = np.float16) -> None:
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.2, shape).astype(dtype))

    def norm(name: str, size: int = WIDTH) -> None:
        writer.add_tensor(f"{name}.weight", np.ones(size, np.float32))

    writer.add_name(f"tiny-{kind}")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(FEED_FORWARD)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv([0, HEADS] if kind == "hybrid" else HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    if kind == "hybrid":
        writer.add_shortconv_l_cache(3)
    if kind == "window":
        writer.add_sliding_window(512)
        writer.add_sliding_window_pattern(2)
    vocabulary = add_tokenizer(writer, TOOL_TEMPLATE)

    # Only whole lower-case words can win, so every reply is valid text that re-tokenises alike.
    is_word = [t[0] == "Ġ" and t[1:].isascii() and t[1:].isalpha() and t[1:].islower() for t in vocabulary]
    output = random.normal(0, 0.5, (len(vocabulary), WIDTH)) * np.array(is_word)[:, None]
    matrix("token_embd", len(vocabulary), WIDTH)
    writer.add_tensor("output.weight", output.astype(np.float16))
    norm("token_embd_norm" if kind == "hybrid" else "output_norm")

    for layer in range(LAYERS):
        block = f"blk.{layer}"
        norm(f"{block}.attn_norm")
        norm(f"{block}.ffn_norm")
        matrix(f"{block}.ffn_gate", FEED_FORWARD, WIDTH)
        matrix(f"{block}.ffn_up", FEED_FORWARD, WIDTH)
        matrix(f"{block}.ffn_down", WIDTH, FEED_FORWARD)
        if kind == "hybrid" and layer == 0:
            matrix(f"{block}.shortconv.conv", WIDTH, 3, dtype=np.float32)
            matrix(f"{block}.shortconv.in_proj", 3 * WIDTH, WIDTH)
            matrix(f"{block}.shortconv.out_proj", WIDTH, WIDTH)
            continue
        for part in ("q", "k", "v", "output"):
            matrix(f"{block}.attn_{part}", WIDTH, WIDTH)
        if kind != "attention":
            norm(f"{block}.attn_q_norm", HEAD)
            norm(f"{block}.attn_k_norm", HEAD)
        if kind == "window":
            norm(f"{block}.post_attention_norm")
            norm(f"{block}.post_ffw_norm")
    finish(writer)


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


def write_hf_tokenizer(folder: Path) -> Path:
    """The random models' tokenizer and chat template, laid out as a model hub would."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(smollm2_file("tokenizer.json"), folder / "tokenizer.json")
    config = hub_json("tokenizer_config.json") | {"chat_template": TOOL_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def model_path(kind: str) -> Path:
    """The model's file, made now if this is its first use."""
    folder = Path(os.environ.get("MILEPOST_TEST_MODELS") or TOOLS / "models")
    path = folder / f"{kind}.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        # An interrupted or concurrent run must never leave half a model under the real name.
        draft = path.with_suffix(f".{os.getpid()}.part")
        try:
            write_smollm2(draft) if kind == "smollm2" else write_random(draft, kind)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", metavar="KIND", default=list(ARCHITECTURES))
    for kind in parser.parse_args().kinds:
        if kind not in KINDS:
            parser.error(f"unknown model {kind!r}: choose from {', '.join(KINDS)}")
        print(model_path(kind))


if __name__ == "__main__":
    main()
