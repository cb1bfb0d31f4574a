"""The tiny models have random weights and two layers, and come in three kinds.

They talk nonsense, but llama-server caches them exactly as it caches a large model of the same
kind: one with full attention, a hybrid with recurrent layers, or one with a sliding window.
"""

from pathlib import Path

import gguf
import numpy as np

from rig.models.tokenizer import TOOL_TEMPLATE, add_tokenizer, word_mask
from rig.models.writing import finish

ARCHITECTURES = {"attention": "llama", "hybrid": "lfm2", "window": "gemma3"}
WIDTH, HEADS, FEED_FORWARD, LAYERS, CONTEXT = 64, 2, 128, 2, 262_144
HEAD = WIDTH // HEADS


def write_tiny(path: Path, kind: str) -> None:
    """Write the model of one of the kinds in `ARCHITECTURES`."""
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

    output = random.normal(0, 0.5, (len(vocabulary), WIDTH)) * word_mask(vocabulary)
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
