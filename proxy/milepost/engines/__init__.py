"""One module for each engine: detect it, build its mirror, word its hints."""

from milepost.engines.engine import Engine
from milepost.engines.generic import Generic
from milepost.engines.llamacpp import LlamaCpp
from milepost.engines.mlx_lm import MlxLm
from milepost.engines.ollama import Ollama
from milepost.engines.sglang import Sglang
from milepost.engines.strata import Strata
from milepost.engines.swiftlm import SwiftLm
from milepost.engines.vllm import Vllm

# In the order of detection. The last takes any server.
ENGINES: tuple[Engine, ...] = (LlamaCpp(), Vllm(), Sglang(), Strata(), SwiftLm(), Ollama(), MlxLm(), Generic())
KNOWN_ROUTES = tuple(engine.routes for engine in ENGINES)
