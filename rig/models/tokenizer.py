"""Every test model has SmolLM2's tokenizer, and the random ones share one chat template."""

import json
import shutil
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from rig.tools import smollm2_file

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


def word_mask(vocabulary: list[str]) -> np.ndarray:
    """Return a column that is true for the tokens that are whole lower-case words.

    A random model's output matrix is multiplied by it. Only such words can then win, so every
    reply is valid text that tokenises again to the same ids.
    """
    is_word = [t[0] == "Ġ" and t[1:].isascii() and t[1:].isalpha() and t[1:].islower() for t in vocabulary]
    return np.array(is_word)[:, None]


def write_hf_tokenizer(folder: Path) -> Path:
    """The random models' tokenizer and chat template, laid out as a model hub would."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(smollm2_file("tokenizer.json"), folder / "tokenizer.json")
    config = hub_json("tokenizer_config.json") | {"chat_template": TOOL_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
