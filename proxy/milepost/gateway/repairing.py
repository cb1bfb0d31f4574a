"""Make the repairs that `--repair` has turned on. A fault in one leaves the request as it was."""

from milepost.dialects import Dialect
from milepost.dialects.repairs import repaired
from milepost.gateway.context import Context
from milepost.gateway.exchange import Exchange


async def repair(context: Context, exchange: Exchange, dialect: Dialect) -> None:
    """Repair a request's body.

    This comes before it is parsed, so that each repaired turn extends the bytes of the one before.
    """
    repairs = context.settings.repairs
    with context.metrics.survive("repair"):
        exchange.body = repaired(exchange.body, repairs)
    if "system-prompt" not in repairs:
        return
    with context.metrics.survive("repair"):
        sender = exchange.caller.account
        result = await context.carryover.system_prompts.repair(dialect, exchange.body, sender)
        exchange.body = result.body
        exchange.folding.conversation = result.conversation


def remember_system_prompt(context: Context, exchange: Exchange) -> None:
    """Remember an identified request's conversation, under the chain by which it can be deleted."""
    conversation = exchange.folding.conversation
    if conversation is None or exchange.identity is None:
        return
    with context.metrics.survive("repair"):
        context.carryover.system_prompts.keep(conversation, exchange.identity.prompt.chain)
