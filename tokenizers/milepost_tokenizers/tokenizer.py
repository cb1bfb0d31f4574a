"""What the exact tokenizers have in common."""

from array import array
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Protocol, TypeVar, TypeVarTuple

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")

INLINE_CHARACTERS = 16_384  # less text than this is tokenised about as soon as a thread could be woken
_TEXT_CHARACTERS = 64  # what one more text costs, however short


class Run(Protocol):
    """Calls a function, here or on another thread."""

    def __call__(
        self, function: Callable[[*_Arguments], _Result], /, *arguments: *_Arguments
    ) -> Awaitable[_Result]: ...


async def inline(function: Callable[[*_Arguments], _Result], /, *arguments: *_Arguments) -> _Result:
    return function(*arguments)


class Tokenizer(Protocol):
    async def encode(self, texts: Sequence[str], parse_special: bool = True) -> "list[array[int]]":
        """Each text's own tokens, with nothing added."""

    async def encode_prompt(self, text: str) -> "array[int]":
        """The tokens with whatever the model puts around a whole prompt, such as BOS."""


def batches(texts: Sequence[str], characters: int) -> Iterator[list[str]]:
    """Runs of texts within that size. A longer text goes alone."""
    batch: list[str] = []
    size = 0
    for text in texts:
        if batch and size + len(text) > characters:
            yield batch
            batch, size = [], 0
        batch.append(text)
        size += len(text) + _TEXT_CHARACTERS
    if batch:
        yield batch
