"""Fold the system messages of a request that a model's template has refused.

The engine alone decides: every request is first sent as its client wrote it. What Milepost
remembers of earlier refusals only lets it route such a request, and prepare its slot, by the prompt
that it will probably end up with.
"""

import structlog

from milepost.dialects import ROUTED, Dialect
from milepost.dialects.errors import is_about_roles
from milepost.dialects.folding import Fold, folded, possible_folds
from milepost.dialects.request import replace_fields
from milepost.gateway.context import Context
from milepost.gateway.exchange import Content, Exchange, Outgoing
from milepost.prompts.bodies import Body

log = structlog.get_logger()


async def fold(context: Context, exchange: Exchange) -> None:
    """Make the folds that a request's model is known to need, and the one that it is trying."""
    dialect = _dialect(exchange)
    if dialect is None:
        return
    fields = exchange.fields
    possible = possible_folds(dialect, fields)
    folds = [candidate for candidate in possible if _is_wanted(exchange, candidate)]
    if not folds:
        return

    if exchange.folding.as_written is None:
        exchange.folding.as_written = Content(exchange.body, fields)
    changes = folded(dialect, fields, folds)
    exchange.body = replace_fields(exchange.body, fields, changes)
    exchange.fields = {**fields, **changes}
    if parsed := await context.carryover.bodies.parse(exchange.body):
        exchange.fields = parsed
    if isinstance(fields, Body):
        fields.keep(None, 0)  # the client's next turn extends these bytes, and not the folded ones


def fold_to_try(exchange: Exchange, sent: Outgoing, error: str) -> Fold | None:
    """Return a fold that may cure the error with this message, or None if there is none left."""
    dialect = _dialect(exchange)
    if dialect is None or not is_about_roles(error):
        return None
    remaining = possible_folds(dialect, exchange.fields)
    as_written = exchange.folding.as_written
    if as_written is not None and sent.folded_body:
        # It was sent as written, with a folded body ready. Name the first fold that that has had.
        at_first = possible_folds(dialect, as_written.fields)
        return next(made for made in at_first if made not in remaining)
    last_fold_failed = exchange.folding.trial in remaining
    if not remaining or last_fold_failed:
        return None
    return remaining[0]


def remember_fold(exchange: Exchange) -> None:
    """Remember that a request's model needs the fold with which it has just been served."""
    trial = exchange.folding.trial
    pool = exchange.pool
    if trial is None or pool is None or trial in pool.folds:
        return
    pool.folds[trial] = True
    message = f"the chat template refuses a {trial.place} system message; folding such messages in"
    log.info(message, model=pool.model, dialect=trial.dialect)


def _is_wanted(exchange: Exchange, possible: Fold) -> bool:
    """Tell whether a fold is known to be needed, or is the one that a request is trying."""
    is_known = exchange.pool is not None and possible in exchange.pool.folds
    return is_known or possible == exchange.folding.trial


def _dialect(exchange: Exchange) -> Dialect | None:
    """Return the dialect of a request, or of the route whose tokens it counts.

    For `/v1/messages/count_tokens`, that is the dialect of `/v1/messages`.
    """
    if exchange.dialect:
        return exchange.dialect
    parent_path, _, _ = exchange.path.rpartition("/")
    return ROUTED.get(parent_path)
