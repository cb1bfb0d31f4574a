"""This module writes a multimodal projector with random weights, which lets a tiny model take images."""

from pathlib import Path

import gguf
import numpy as np

from rig.models.tiny import WIDTH as MODEL_WIDTH
from rig.models.writing import finish

WIDTH, HEADS, FEED_FORWARD = 32, 1, 64
IMAGE_PIXELS, PATCH_PIXELS = 64, 4  # along one side
POOLED_PATCHES = 4  # along one side of the square that becomes a token
PATCHES = (IMAGE_PIXELS // PATCH_PIXELS) ** 2
IMAGE_TOKENS = PATCHES // POOLED_PATCHES**2


def write_projector(path: Path) -> None:
    """Write a one-layer vision encoder in Gemma 3's layout, which makes `IMAGE_TOKENS` tokens of any image.

    llama-server asks only that its output is as wide as the model, so it fits all the tiny models.
    """
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type(gguf.GGUFType.MMPROJ)
    writer.add_clip_projector_type(gguf.VisionProjectorType.GEMMA3)
    writer.add_clip_has_vision_encoder(True)
    writer.add_vision_image_size(IMAGE_PIXELS)
    writer.add_vision_patch_size(PATCH_PIXELS)
    writer.add_vision_projector_scale_factor(POOLED_PATCHES)
    writer.add_vision_embedding_length(WIDTH)
    writer.add_vision_feed_forward_length(FEED_FORWARD)
    writer.add_vision_projection_dim(MODEL_WIDTH)
    writer.add_vision_block_count(1)
    writer.add_vision_head_count(HEADS)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    random = np.random.default_rng(2)

    def matrix(name: str, *shape: int) -> None:
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.2, shape).astype(np.float32))

    matrix("v.patch_embd", WIDTH, 3, PATCH_PIXELS, PATCH_PIXELS)
    matrix("v.position_embd", PATCHES, WIDTH)
    for part in ("q", "k", "v", "out"):
        matrix(f"v.blk.0.attn_{part}", WIDTH, WIDTH)
    matrix("v.blk.0.ffn_up", FEED_FORWARD, WIDTH)
    matrix("v.blk.0.ffn_down", WIDTH, FEED_FORWARD)
    matrix("mm.input_projection", WIDTH, MODEL_WIDTH)
    for norm in ("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln", "mm.soft_emb_norm"):
        writer.add_tensor(f"{norm}.weight", np.ones(WIDTH, np.float32))
    finish(writer)
