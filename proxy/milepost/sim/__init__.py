"""Simulated engines, for the demo and for tests.

They share no code with Milepost's mirrors or tokenizers. If they did, a prediction that agreed
with a simulated engine would prove nothing.

    async with PlainEngine(EntryCache(entries=4)) as x, LlamaEngine(SlotCache(hybrid=True)) as y:
        ...  # send requests to x.url and y.url, then look at x.tokens_read and y.served
"""

from milepost.sim.caches.chain import ChainCache
from milepost.sim.caches.entries import EntryCache
from milepost.sim.caches.paged import PagedCache
from milepost.sim.caches.slots import SlotCache
from milepost.sim.caches.turns import TurnCache
from milepost.sim.caches.typed import TypedCache
from milepost.sim.llama import LlamaEngine
from milepost.sim.mlx_lm import MlxEngine
from milepost.sim.ollama import OllamaEngine
from milepost.sim.paged import SglangEngine, VllmEngine
from milepost.sim.plain import PlainEngine
from milepost.sim.strata import StrataEngine
from milepost.sim.swiftlm import SwiftEngine

__all__ = [
    "ChainCache",
    "EntryCache",
    "LlamaEngine",
    "MlxEngine",
    "OllamaEngine",
    "PagedCache",
    "PlainEngine",
    "SglangEngine",
    "SlotCache",
    "StrataEngine",
    "SwiftEngine",
    "TurnCache",
    "TypedCache",
    "VllmEngine",
]
