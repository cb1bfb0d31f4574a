"""llama.cpp's own template and tokenizer, through /apply-template and /tokenize."""

from array import array
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import orjson

from milepost_tokenizers.build import Build
from milepost_tokenizers.normalise import Abilities, Message
from milepost_tokenizers.template import ChatTemplate
from milepost_tokenizers.tokenizer import batches

Post = Callable[[str, bytes], Awaitable[Any]]

# /tokenize takes a list of texts and ids, tokenises each text alone and echoes the ids. No token has this one.
_SEPARATOR = -1
_BATCH_CHARACTERS = 1 << 17  # bounds the answer, which is parsed in one go


class EngineTokenizer:
    def __init__(self, post: Post, batched: bool = True) -> None:
        self._post, self._batch_characters = post, _BATCH_CHARACTERS if batched else 0

    async def encode(self, texts: Sequence[str], parse_special: bool = True) -> "list[array[int]]":
        results: list[array[int]] = []
        for batch in batches(texts, self._batch_characters):
            content = batch[0] if len(batch) == 1 else [item for text in batch for item in (text, _SEPARATOR)][:-1]
            body = orjson.dumps({"content": content, "add_special": False, "parse_special": parse_special})
            results += _separate((await self._post("/tokenize", body))["tokens"], len(batch))
        return results

    async def encode_prompt(self, text: str) -> "array[int]":
        answer = await self._post("/tokenize", orjson.dumps({"content": text, "add_special": True}))
        return array("I", answer["tokens"])


async def apply_template(
    post: Post, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], options: Mapping[str, Any]
) -> str:
    request = {**options, "messages": messages, **({"tools": tools} if tools else {})}
    prompt = (await post("/apply-template", orjson.dumps(request)))["prompt"]
    if not isinstance(prompt, str):
        raise TypeError("/apply-template gave no text")
    return prompt


def template_from_props(props: Mapping[str, Any]) -> ChatTemplate:
    caps = props.get("chat_template_caps")
    return ChatTemplate(
        props.get("chat_template") or "",
        props.get("bos_token") or "",
        props.get("eos_token") or "",
        Abilities.reported(caps) if caps else None,
        props.get("chat_template_tool_use"),
        Build.of(props),
    )


def _separate(tokens: list[int], count: int) -> "list[array[int]]":
    results, start = [], 0
    for _ in range(count - 1):
        end = tokens.index(_SEPARATOR, start)
        results.append(array("I", tokens[start:end]))
        start = end + 1
    return [*results, array("I", tokens[start:])]
