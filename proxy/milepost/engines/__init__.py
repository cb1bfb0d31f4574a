"""One module or folder for each kind of server, which owns all that is particular to it.

An `Engine` detects its server, builds its mirror, reads and adds its request fields, lists its
routes and gives its advice; `base` says how. To add one, write a subclass and list it in `ENGINES`.

The other modules here are parts that several engines use: the HTTP client, the common kinds of
mirror, the routes and probe of slot files, and the index of KV events.
"""

from milepost.engines.base import Engine
from milepost.engines.generic import Generic
from milepost.engines.llamacpp import LlamaCpp
from milepost.engines.mlx_lm.engine import MlxLm
from milepost.engines.ollama import Ollama
from milepost.engines.sglang import Sglang
from milepost.engines.strata import Strata
from milepost.engines.swiftlm import SwiftLm
from milepost.engines.vllm.engine import Vllm

# In the order of detection. The last takes any server.
ENGINES: list[type[Engine]] = [LlamaCpp, Vllm, Sglang, Strata, SwiftLm, Ollama, MlxLm, Generic]
