"""From a request to its `Identity`: keys for its blocks of tokens, and where its messages start.

With the model's template and tokenizer, the keys come from the rendered prompt (`rendered`). Without them they come
from the request's structure, and the counts are calibrated (`structural`). Either way a prompt is a row of *pieces*,
each worked out once and remembered. When the first way fails for one request, `lineage` continues from the
conversation's last good prompt.

Fields that no dialect reads count too: those of the body and its tools from the first block, and those of a message
from that message (`placing`).

An agent sends its whole history with every turn. `bodies` recognises the bytes that it has parsed before, and each
later stage starts from its own result for that earlier turn. The outcome is the same as without.
"""

from typing import TYPE_CHECKING, Any

from milepost.prompts.identity import EngineRefused, EngineRoutes, EngineUnavailable, Identity
from milepost.prompts.spec import check_tokenizer

if TYPE_CHECKING:
    from milepost.prompts.identifier import Identifier

__all__ = ["EngineRefused", "EngineRoutes", "EngineUnavailable", "Identifier", "Identity", "check_tokenizer"]


def __getattr__(name: str) -> Any:
    """Checking a flag should not cost the import of Jinja and the tokenizers."""
    if name != "Identifier":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from milepost.prompts.identifier import Identifier

    return Identifier
