"""This module compares lists of tokens."""

from milepost.sim.model import SPECIAL, Tokens

TURN_START = SPECIAL["<|im_start|>"]


def common_prefix(a: Tokens, b: Tokens) -> int:
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


def starts_with(tokens: Tokens, prefix: Tokens) -> bool:
    return tokens[: len(prefix)] == prefix
