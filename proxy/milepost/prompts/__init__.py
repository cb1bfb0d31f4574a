"""Turn a request into its `Identity`: a key for each block of its tokens, and where messages start.

`Identifier.identify` takes a request through these stages:

1. `reading` converts the body to one form for all dialects, and hashes its messages. `scope` works
   out what keeps it from sharing a cache with an equal prompt, such as its model and its tenant.
   `traits` hashes the parts that most often explain a cache miss.
2. If the model's template and tokenizer have loaded (`loading`), `renderer` writes the text that
   the engine will prefill, and `rendered` makes keys of its tokens.
3. If they have not, `structural` makes keys of the request's own bytes. Token counts are then
   estimates, except as far as an engine has counted them (`counts`). If they fail on this one
   request, `lineage` goes on from the conversation's last prompt.

Either way, a prompt is a row of *pieces*, such as one message's text. Each piece is worked out once
and cached (`pieces`). The prompt's first block stands for its scope.

An agent sends its whole history with every turn. `bodies` recognises the bytes that it has parsed
before, and each later stage starts from its own result for that *earlier* turn. This only saves
work: the identity is the same as without it.

Saved conversations are found by their keys, so a request's keys must never change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from milepost.prompts.spec import check_tokenizer

if TYPE_CHECKING:
    from milepost.prompts.bodies import Bodies
    from milepost.prompts.identifier import Identifier
    from milepost.prompts.identity import Identity
    from milepost_tokenizers.engine import EngineRefused, EngineRoutes, EngineUnavailable

__all__ = [
    "Bodies",
    "EngineRefused",
    "EngineRoutes",
    "EngineUnavailable",
    "Identifier",
    "Identity",
    "check_tokenizer",
]

_MODULES_BY_NAME = {
    "Bodies": "milepost.prompts.bodies",
    "EngineRefused": "milepost_tokenizers.engine",
    "EngineRoutes": "milepost_tokenizers.engine",
    "EngineUnavailable": "milepost_tokenizers.engine",
    "Identifier": "milepost.prompts.identifier",
    "Identity": "milepost.prompts.identity",
}


def __getattr__(name: str) -> Any:
    """Import a name on first use, so that checking a flag does not wait for Jinja to load."""
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES_BY_NAME[name]), name)
