"""The sized models have random weights, and a cache as large as a real model's or in proportion to one.

The tiny models' checkpoints cost almost nothing, which hides what a store writes. hybrid-27b,
hybrid-9b and attention-8b have the layer shapes of Qwen3.5-27B, Qwen3.5-9B and Llama-3-8B, so on a
GPU they prefill, decode and save as those models do. hybrid-scale is for two CPU cores. It has the
27B's architecture, with a recurrent state that is worth an eighth as many tokens, for workloads an
eighth as long. thin-35b, thin-27b and thin-8b have the caches of Qwen3.5-35B-A3B, Qwen3.5-27B and
Llama-3-8B, and almost no weights. They are for the paced engine of `rig.paced`.
"""

from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from rig.models.tokenizer import TOOL_TEMPLATE, add_tokenizer, word_mask
from rig.models.writing import finish


@dataclass(frozen=True)
class Shape:
    """A shape gives the sizes of a model's layers. In a hybrid, three layers of every four are recurrent."""

    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head: int
    value_heads: int = 0  # of the recurrent layers; none in an attention model
    key_heads: int = 16
    state: int = 128


SHAPES = {
    "hybrid-27b": Shape(64, 5120, 17408, 24, 4, 256, value_heads=48),
    "hybrid-9b": Shape(32, 4096, 12288, 16, 4, 256, value_heads=32),
    "attention-8b": Shape(32, 4096, 14336, 32, 8, 128),
    "thin-35b": Shape(40, 64, 64, 2, 2, 256, value_heads=32),
    "thin-27b": Shape(64, 64, 64, 4, 4, 256, value_heads=48),
    "thin-8b": Shape(32, 64, 64, 8, 8, 128),
    "hybrid-scale": Shape(4, 64, 128, 1, 1, 64, value_heads=6, key_heads=2, state=32),
}
BLOCK, BLOCK_BYTES = 32, 18  # Q4_0: a half-precision scale, then 32 nibbles


def write_sized(path: Path, shape: Shape) -> None:
    """Write a model of this shape, in 4-bit weights."""
    hybrid = bool(shape.value_heads)
    writer = gguf.GGUFWriter(path, "qwen35" if hybrid else "llama")
    random = np.random.default_rng(0)
    width, keys, values = shape.width, shape.key_heads * shape.state, shape.value_heads * shape.state
    writer.add_context_length(262_144)
    writer.add_embedding_length(width)
    writer.add_block_count(shape.layers)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head)
    writer.add_value_length(shape.head)
    writer.add_layer_norm_rms_eps(1e-6)
    if hybrid:
        writer.add_rope_dimension_count(64)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(values)
        writer.add_ssm_state_size(shape.state)
        writer.add_ssm_time_step_rank(shape.value_heads)
        writer.add_ssm_group_count(shape.key_heads)
    vocabulary = add_tokenizer(writer, TOOL_TEMPLATE)

    # Every matrix is a window on one pool of random blocks, so a 15 GB file needs little memory.
    pool = random.integers(0, 256, (2 * len(vocabulary) * width // BLOCK, BLOCK_BYTES), np.uint8)
    scales = random.choice([-1, 1], len(pool)) * 0.2 / width**0.5
    pool[:, :2] = scales.astype(np.float16)[:, None].view(np.uint8)

    def blocks(rows: int, columns: int) -> np.ndarray:
        count = rows * columns // BLOCK
        start = random.integers(len(pool) - count)
        return pool[start : start + count].reshape(rows, -1)

    def matrix(name: str, data: np.ndarray) -> None:
        writer.add_tensor(f"{name}.weight", data, raw_dtype=gguf.GGMLQuantizationType.Q4_0)

    def constant(name: str, value: float, *size: int) -> None:
        writer.add_tensor(name, np.full(size, value, np.float32))

    matrix("output", blocks(len(vocabulary), width) * word_mask(vocabulary))
    matrix("token_embd", blocks(len(vocabulary), width))
    constant("output_norm.weight", 1, width)
    for layer in range(shape.layers):
        block = f"blk.{layer}"
        constant(f"{block}.attn_norm.weight", 1, width)
        constant(f"{block}.{'post_attention_norm' if hybrid else 'ffn_norm'}.weight", 1, width)
        matrix(f"{block}.ffn_gate", blocks(shape.feed_forward, width))
        matrix(f"{block}.ffn_up", blocks(shape.feed_forward, width))
        matrix(f"{block}.ffn_down", blocks(width, shape.feed_forward))
        if hybrid and (layer + 1) % 4:
            matrix(f"{block}.attn_qkv", blocks(2 * keys + values, width))
            matrix(f"{block}.attn_gate", blocks(values, width))
            matrix(f"{block}.ssm_alpha", blocks(shape.value_heads, width))
            matrix(f"{block}.ssm_beta", blocks(shape.value_heads, width))
            matrix(f"{block}.ssm_out", blocks(width, values))
            constant(f"{block}.ssm_conv1d.weight", 0.5, 2 * keys + values, 4)
            constant(f"{block}.ssm_dt.bias", 0, shape.value_heads)
            constant(f"{block}.ssm_a", -0.02, shape.value_heads)
            constant(f"{block}.ssm_norm.weight", 1, shape.state)
            continue
        matrix(f"{block}.attn_q", blocks(shape.heads * shape.head * (2 if hybrid else 1), width))
        matrix(f"{block}.attn_k", blocks(shape.kv_heads * shape.head, width))
        matrix(f"{block}.attn_v", blocks(shape.kv_heads * shape.head, width))
        matrix(f"{block}.attn_output", blocks(width, shape.heads * shape.head))
        if hybrid:
            constant(f"{block}.attn_q_norm.weight", 1, shape.head)
            constant(f"{block}.attn_k_norm.weight", 1, shape.head)
    finish(writer)
