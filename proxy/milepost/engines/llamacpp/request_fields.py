"""The fields of a request that llama.cpp takes for its own, such as `id_slot` and `lora`."""

from milepost.core.request import SLOTS
from milepost.engines.base import Fields
from milepost.engines.llamacpp.cache.rules import CACHE_PROMPT, ID_SLOT

_DIALECTS_WITH_EXTRA_PARAMS = ("messages", "responses")


def native_fields(fields: Fields, dialect: str) -> Fields:
    """Return the fields of a body among which the server looks for its own.

    Messages and Responses take them in `extra_params`. From the top of the body, Messages passes
    on only `id_slot`.
    """
    native = fields
    if dialect == "messages":
        native = {}
        if "id_slot" in fields:
            native = {"id_slot": fields["id_slot"]}
    extra = fields.get("extra_params")
    if dialect in _DIALECTS_WITH_EXTRA_PARAMS and isinstance(extra, dict):
        return {**native, **extra}
    return native


def for_mirror(native: Fields, n_slots: int) -> Fields:
    """Return what the mirror must know of a client's native fields, for `RoutingRequest.engine`."""
    found: dict[str, object] = {}
    slot = native.get("id_slot")
    # Several completions take several slots, which one hint cannot name.
    wants_one = native.get("n") in (None, 1) and native.get("n_cmpl") in (None, 1)
    if type(slot) is int and slot >= 0:
        found[ID_SLOT] = slot
    elif "id_slot" in native or not wants_one:
        found[ID_SLOT] = None

    completions = native.get("n_cmpl", native.get("n"))
    if type(completions) is int and 1 < completions <= n_slots:
        found[SLOTS] = completions
    if native.get("cache_prompt") is False:
        found[CACHE_PROMPT] = False
    if native.get("return_progress") is True:  # it would see none during cuts, so it gets no cuts
        found["return_progress"] = True
    return found


def forcing_slot(fields: Fields, slot: int, *, reuses: bool) -> Fields:
    """Return the fields that send a request to one slot, whatever its own `fields` say."""
    forced: dict[str, object] = {"id_slot": slot}
    if not reuses:
        forced["cache_prompt"] = False
    extra = fields.get("extra_params")  # on Messages and Responses these override the others
    if not isinstance(extra, dict):
        extra = {}
    return {**forced, "extra_params": {**extra, **forced}}
