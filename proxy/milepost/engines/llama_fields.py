"""The fields of a request that llama.cpp takes for its own."""

from collections.abc import Mapping
from typing import Any


def engine_fields(dialect: str, body: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the fields that llama.cpp takes for its own, such as `id_slot` and `lora`.

    Messages and Responses take them in `extra_params`. Messages passes on no other from the top but `id_slot`.
    """
    extra = body.get("extra_params")
    if dialect == "messages":
        body = {"id_slot": body["id_slot"]} if "id_slot" in body else {}
    return {**body, **extra} if dialect in ("messages", "responses") and isinstance(extra, dict) else body
