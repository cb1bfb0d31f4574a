"""One module for each engine: detect it, build its mirror, word its hints."""

from milepost.engines.engine import Engine
from milepost.engines.generic import Generic
from milepost.engines.llamacpp import LlamaCpp

# In the order of detection. The last takes any server.
ENGINES: tuple[Engine, ...] = (LlamaCpp(), Generic())
