"""Immutable values that are cheap to make."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def value(*, eq: bool = True) -> Callable[[type[T]], type[T]]:
    """Make a dataclass that only the type checker keeps frozen.

    A request makes dozens of these, and one that is frozen at run time takes three times as long to
    make. With `eq=False`, instances are compared and hashed by identity.
    """
    return dataclass(slots=True, eq=eq, unsafe_hash=eq)
