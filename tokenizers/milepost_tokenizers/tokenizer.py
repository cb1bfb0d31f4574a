"""What the exact tokenizers have in common."""

from array import array
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, TypeVar, TypeVarTuple

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")

INLINE_CHARACTERS = 4096  # less text than this is done sooner than a thread could be woken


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
