"""vLLM's and SGLang's /tokenize. Neither shows its template, but both tokenise a whole chat request."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from milepost_tokenizers.engine import Post
from milepost_tokenizers.normalise import Message


class WholeTokenizer:
    def __init__(self, post: Post, engine: str, model: str) -> None:
        self._post, self._engine, self._model = post, engine, model

    async def encode(self, texts: Sequence[str], parse_special: bool = True) -> "list[array[int]]":
        """These routes always parse special tokens. Asked not to, this gives no tokens, so that none seems plain."""
        if not parse_special:
            return [array("I") for _ in texts]
        return [await self._ids({"prompt": text, "add_special_tokens": False}) for text in texts]

    async def encode_prompt(self, text: str) -> "array[int]":
        return await self._ids({"prompt": text, "add_special_tokens": True})

    async def encode_chat(
        self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], options: Mapping[str, Any]
    ) -> "array[int]":
        return await self._ids({**options, "messages": messages, **({"tools": tools} if tools else {})})

    async def decode(self, ids: "array[int]") -> str:
        sglang = self._engine == "sglang"
        request = {"model": self._model, "tokens": ids.tolist(), **({"skip_special_tokens": False} if sglang else {})}
        return str((await self._post("/detokenize", orjson.dumps(request)))["text" if sglang else "prompt"])

    async def _ids(self, request: Mapping[str, Any]) -> "array[int]":
        return array("I", (await self._post("/tokenize", orjson.dumps({"model": self._model, **request})))["tokens"])
