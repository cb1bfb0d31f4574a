"""Turns a request into its `Identity`: a key for each block of its tokens, and where its messages start.

`identifier` leads. It first has the body converted and hashed (`reading`). With the model's template and tokenizer,
the keys then come from the rendered prompt (`rendered`). Without them they come from the request's structure, and the
counts are estimates (`structural`), except as far as an engine has counted the conversation before (`counts`). When
tokenising fails for one request, `lineage` continues from the conversation's last good prompt.

Either way a prompt is a row of *pieces*, such as one message's text, each worked out once and cached (`pieces`). Its
first block is its *scope*: the model, tenant, salt, adapters and unknown fields, which keep equal prompts apart.

An agent sends its whole history with every turn. `bodies` recognises the bytes that it has parsed before, and each
later stage starts from its own result for that *earlier* turn. The outcome is the same as without.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from milepost.prompts.spec import check_tokenizer

if TYPE_CHECKING:
    from milepost.prompts.bodies import Bodies
    from milepost.prompts.identifier import Identifier
    from milepost.prompts.identity import Identity
    from milepost_tokenizers.engine import EngineRefused, EngineRoutes, EngineUnavailable

__all__ = ["Bodies", "EngineRefused", "EngineRoutes", "EngineUnavailable", "Identifier", "Identity", "check_tokenizer"]


def __getattr__(name: str) -> Any:
    """Imports a name on its first use, so that checking a flag does not wait for Jinja and the tokenizers."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "milepost_tokenizers.engine" if name.startswith("Engine") else f"{__name__}.{name.lower()}"
    return getattr(import_module(home), name)
