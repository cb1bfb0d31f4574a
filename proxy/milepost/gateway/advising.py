"""Choose the advice on a cache miss that suits how Milepost and a backend were started."""

from milepost.core.errors import Advice
from milepost.core.protocols import has_slots
from milepost.gateway.context import Context
from milepost.insight.advice import Setup, advice_for, lacks_folder
from milepost.insight.causes import Detail


def advise(context: Context, kind: str, backend: str, detail: Detail | None) -> Advice:
    """Return the advice on a kind of miss, which is a cause or a pattern, on a named backend."""
    return advice_for(kind, _setup(context, kind, backend, detail))


def _setup(context: Context, kind: str, name: str, detail: Detail | None) -> Setup:
    """Return what advice depends on, of the settings and of a named backend."""
    settings = context.settings
    ledger = context.state.ledger
    backend = context.fleet.backends.get(name)
    state = ledger.backends.get(name)
    if backend is None or state is None:  # it has left the fleet
        return Setup(strategy=settings.strategy, repairs=settings.repairs, detail=detail)
    can_save = backend.can_save
    if ledger.store:
        probed = ledger.store.backends.get(name)
        if probed:
            can_save = not lacks_folder(probed.capabilities.reason or "")
    has_ram_tier = ledger.store is not None and ledger.store.limits.owns_memory
    return Setup(
        engine_fixes=list(backend.engine.miss_fixes(kind, has_ram_tier=has_ram_tier)),
        template=str(backend.engine.info.props.get("chat_template") or ""),
        has_slots=has_slots(state.mirror),
        can_save=can_save,
        store=ledger.store is not None,
        thins=settings.checkpoint_dir is not None,
        has_ram_tier=has_ram_tier,
        policy=settings.prompt_cache_policy,
        strategy=settings.strategy,
        repairs=settings.repairs,
        detail=detail,
    )
