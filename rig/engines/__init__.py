"""This package has the simulated HTTP engines that only tests and benchmarks use.

An engine is a server in front of a cache. llama.cpp's cache and the paged one are `milepost.sim`'s.
They share no code with Milepost's mirrors or tokenizers. If they did, a prediction that agreed
with a simulated engine would prove nothing.

    async with PlainEngine(EntryCache(entries=4)) as x, LlamaEngine(SlotCache(hybrid=True)) as y:
        ...  # send requests to x.url and y.url, then look at x.tokens_read and y.served
"""

from milepost.sim.slot_cache import SlotCache
from rig.engines.caches.chain import ChainCache
from rig.engines.caches.entries import EntryCache
from rig.engines.caches.paged import PagedCache
from rig.engines.caches.turns import TurnCache
from rig.engines.caches.typed import TypedCache
from rig.engines.llama import LlamaEngine
from rig.engines.mlx_lm import MlxEngine
from rig.engines.model import Speed
from rig.engines.ollama import OllamaEngine
from rig.engines.paged import SglangEngine, VllmEngine
from rig.engines.plain import PlainEngine
from rig.engines.strata import StrataEngine
from rig.engines.swiftlm import SwiftEngine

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
    "Speed",
    "StrataEngine",
    "SwiftEngine",
    "TurnCache",
    "TypedCache",
    "VllmEngine",
]
