"""This module writes tiny random-weight models in Hugging Face's layout, which vLLM and mlx-lm serve on one core.

They have the same three kinds as the GGUF models of `make_models`, and are kept in the same folder. The weights are
float32, which mlx-lm needs on a CPU. vLLM converts them as it loads them.
"""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from rig.models.tokenizer import hub_json, word_mask, write_hf_tokenizer
from rig.tools import TOOLS

VOCABULARY, WIDTH, FEED_FORWARD, CONVOLUTION = 49152, 64, 128, 3
CONTEXT = 32768
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": FEED_FORWARD,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": WIDTH,
    "max_position_embeddings": CONTEXT,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
    "tie_word_embeddings": True,
}
CONFIGS: dict[str, dict[str, object]] = {
    "attention": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    },
    "window": {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 512,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": WIDTH,
    },
    "hybrid": {
        "architectures": ["Lfm2ForCausalLM"],
        "model_type": "lfm2",
        "layer_types": ["conv", "full_attention"],
        "norm_eps": 1e-6,
        "conv_bias": False,
        "conv_L_cache": CONVOLUTION,
        "conv_dim": WIDTH,
        "block_dim": WIDTH,
        "block_ff_dim": FEED_FORWARD,
        "block_multiple_of": 256,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False,
    },
}

Shapes = dict[str, tuple[int, ...]]
NORM, SQUARE, UP, DOWN = (WIDTH,), (WIDTH, WIDTH), (FEED_FORWARD, WIDTH), (WIDTH, FEED_FORWARD)
QKV: Shapes = {f"self_attn.{name}_proj": SQUARE for name in "qkv"}
LLAMA_LAYER: Shapes = {
    **QKV,
    "self_attn.o_proj": SQUARE,
    "mlp.gate_proj": UP,
    "mlp.up_proj": UP,
    "mlp.down_proj": DOWN,
    "input_layernorm": NORM,
    "post_attention_layernorm": NORM,
}
GEMMA_LAYER: Shapes = {
    **LLAMA_LAYER,
    "self_attn.q_norm": NORM,
    "self_attn.k_norm": NORM,
    "pre_feedforward_layernorm": NORM,
    "post_feedforward_layernorm": NORM,
}
LFM2_LAYER: Shapes = {
    "feed_forward.w1": UP,
    "feed_forward.w2": DOWN,
    "feed_forward.w3": UP,
    "operator_norm": NORM,
    "ffn_norm": NORM,
}
LFM2_CONVOLUTION: Shapes = {
    **LFM2_LAYER,
    "conv.conv": (WIDTH, 1, CONVOLUTION),
    "conv.in_proj": (3 * WIDTH, WIDTH),
    "conv.out_proj": SQUARE,
}
LFM2_ATTENTION: Shapes = {
    **LFM2_LAYER,
    **QKV,
    "self_attn.out_proj": SQUARE,
    "self_attn.q_layernorm": NORM,
    "self_attn.k_layernorm": NORM,
}
LAYERS = {
    "attention": (LLAMA_LAYER, LLAMA_LAYER),
    "window": (GEMMA_LAYER, GEMMA_LAYER),
    "hybrid": (LFM2_CONVOLUTION, LFM2_ATTENTION),
}


def hf_model_path(kind: str) -> Path:
    """Return the folder of the model of this kind, and write it if this is its first use."""
    models = Path(os.environ.get("MILEPOST_TEST_MODELS") or TOOLS / "models").absolute()
    path = models / f"{kind}-hf"
    if not path.exists():
        models.mkdir(parents=True, exist_ok=True)
        # An interrupted or concurrent run must never leave half a model under the real name.
        with tempfile.TemporaryDirectory(dir=models) as scratch:
            draft = write_hf_model(Path(scratch) / kind, kind)
            try:
                draft.rename(path)
            except OSError:
                if not path.exists():
                    raise
    return path


def write_hf_model(folder: Path, kind: str) -> Path:
    write_hf_tokenizer(folder)
    tokenizer_config = folder / "tokenizer_config.json"
    tokenizer_config.write_text(json.dumps(json.loads(tokenizer_config.read_text()) | {"model_max_length": CONTEXT}))
    (folder / "config.json").write_text(json.dumps(SIZES | CONFIGS[kind]))
    save_file(random_weights(kind), folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def random_weights(kind: str) -> dict[str, np.ndarray]:
    """Return weights whose greedy output is whole words, so that it tokenises again to the same ids."""
    shapes: Shapes = {"model.embed_tokens": (VOCABULARY, WIDTH)}
    shapes["model.embedding_norm" if kind == "hybrid" else "model.norm"] = NORM
    for number, layer in enumerate(LAYERS[kind]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    output = "model.embed_tokens" if (SIZES | CONFIGS[kind])["tie_word_embeddings"] else "lm_head"
    shapes[output] = (VOCABULARY, WIDTH)

    rng = np.random.default_rng(0)
    weights = {name: np.ones(shape) if shape == NORM else rng.normal(0, 0.02, shape) for name, shape in shapes.items()}
    ids = hub_json("tokenizer.json")["model"]["vocab"]
    # The other tokens' rows are shrunk and not zeroed, since a tied matrix must still embed them.
    weights[output] *= np.where(word_mask(sorted(ids, key=ids.get)), 1, 0.05)
    return {f"{name}.weight": weight.astype(np.float32) for name, weight in weights.items()}
