"""Fold the system messages of a request that a model's template has refused.

The engine alone decides: every request is first sent as its client wrote it. What Milepost remembers of earlier
refusals only lets it route such a request, and prepare its slot, by the prompt that it will probably end up with.
"""

import structlog

from milepost.dialects import ROUTED, Dialect
from milepost.dialects.errors import is_about_roles
from milepost.dialects.folding import Fold, folded, possible_folds
from milepost.dialects.request import replace_fields
from milepost.gateway.context import Context
from milepost.gateway.exchange import Exchange
from milepost.prompts.bodies import Body

log = structlog.get_logger()


async def fold(context: Context, exchange: Exchange) -> None:
    """Make the folds that the model is known to need, and the one that this request is trying."""
    known = exchange.pool.folds if exchange.pool else ()
    if (dialect := _dialect(exchange)) is None:
        return
    fields = exchange.fields
    if folds := [each for each in possible_folds(dialect, fields) if each in known or each == exchange.fold]:
        exchange.as_written = exchange.as_written or (exchange.body, fields)
        changes = folded(dialect, fields, folds)
        exchange.body, exchange.fields = replace_fields(exchange.body, fields, changes), {**fields, **changes}
        exchange.fields = await context.bodies.parse(exchange.body) or exchange.fields
        if isinstance(fields, Body):
            fields.keep(None, 0)  # the client's next turn extends these bytes, and not the folded ones


def fold_to_try(exchange: Exchange, error: str) -> Fold | None:
    """Return a fold that may cure the error with this message."""
    if (dialect := _dialect(exchange)) is None or not is_about_roles(error):
        return None
    folds = possible_folds(dialect, exchange.fields)
    if exchange.as_written and exchange.attempt and exchange.attempt.folded_body:
        return next(made for made in possible_folds(dialect, exchange.as_written[1]) if made not in folds)
    return folds[0] if folds and exchange.fold not in folds else None  # or making the last one has failed


def note_served(exchange: Exchange) -> None:
    if exchange.fold and exchange.pool and exchange.fold not in exchange.pool.folds:
        exchange.pool.folds[exchange.fold] = True
        message = f"the chat template refuses a {exchange.fold.place} system message; folding such messages in"
        log.info(message, model=exchange.pool.model, dialect=exchange.fold.dialect)


def _dialect(exchange: Exchange) -> Dialect | None:
    """Give the dialect of a request, or of the route whose tokens it counts, as `/v1/messages/count_tokens` does."""
    return exchange.dialect or ROUTED.get(exchange.path.rpartition("/")[0])
