"""This module writes a LoRA adapter with random weights for one of the tiny models."""

from pathlib import Path

import gguf
import numpy as np

from rig.models.tiny import ARCHITECTURES, FEED_FORWARD, LAYERS, WIDTH
from rig.models.writing import finish

RANK = 4


def write_adapter(path: Path, kind: str) -> None:
    """Write an adapter that changes the model's cached state as well as its logits.

    It adapts every layer's keys and values, or the input of its recurrent state. A cache that was
    computed with the adapter therefore gives wrong answers without it, and a test can see that.
    """
    writer = gguf.GGUFWriter(path, ARCHITECTURES[kind])
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, RANK)
    random = np.random.default_rng(1)

    def adapt(name: str, rows: int) -> None:
        # The product of the two factors is about as large as the weights that it is added to.
        writer.add_tensor(f"{name}.weight.lora_a", random.normal(0, 0.3, (RANK, WIDTH)).astype(np.float32))
        writer.add_tensor(f"{name}.weight.lora_b", random.normal(0, 0.3, (rows, RANK)).astype(np.float32))

    for layer in range(LAYERS):
        block = f"blk.{layer}"
        adapt(f"{block}.ffn_up", FEED_FORWARD)
        if kind == "hybrid" and layer == 0:
            adapt(f"{block}.shortconv.in_proj", 3 * WIDTH)
        else:
            adapt(f"{block}.attn_k", WIDTH)
            adapt(f"{block}.attn_v", WIDTH)
    finish(writer)
