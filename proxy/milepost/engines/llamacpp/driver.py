"""Work llama.cpp's slots, over HTTP."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from milepost.core.protocols import StepFailed, Unreachable
from milepost.engines.base import Prefilled, whole_number
from milepost.engines.client import BackendClient, NotLoaded
from milepost.engines.slots.routes import SlotRoutes, reported_seconds

UNLOADED = "unloaded"  # in place of an instance, for a router's model that has no process
SCRUB_PROMPT = [5]  # a token id that every vocabulary has
# Unless it is asked for only some fields, an answer repeats the prompt and every setting.
RESPONSE_FIELDS = ("id_slot", "timings", "completion_probabilities")


class LlamaDriver(SlotRoutes):
    """The `SlotDriver` of a llama-server. Every method may raise StepFailed.

    `lora` is that field of the request for which the driver works. A scrub carries it, because a
    restored slot keeps the adapters of its last task.
    """

    def __init__(self, client: BackendClient, lora: object = None) -> None:
        super().__init__(client)
        self._lora = lora

    async def instance(self) -> str:
        """Name the engine's process at this moment, or return UNLOADED if a model has none."""
        try:
            instance = instance_of((await self.call("/props")).fields)
        except Unreachable as error:
            if not isinstance(error.__cause__, NotLoaded):
                raise
            instance = ""
        if not instance and self._client.model:
            return UNLOADED
        return instance

    async def adapters(self) -> tuple[float, ...]:
        """Return the scale in force of each LoRA adapter that is loaded."""
        listed = (await self.call("/lora-adapters")).body
        if not isinstance(listed, list):
            return ()
        return tuple(float(adapter["scale"]) for adapter in listed)

    async def inspect(self) -> Sequence[int | None]:
        """Return each slot's length in tokens, with None where it is busy or not shown."""
        return [_length(slot) for slot in await self._slots()]

    async def busy_slots(self) -> Collection[int] | None:
        """Return the slots that are running a request, or None if `/slots` is turned off."""
        slots = await self._slots()
        if not slots:
            return None
        return {index for index, slot in enumerate(slots) if is_busy_slot(slot)}

    async def scrub(self, slot: int) -> None:
        """Run a task of one token in a slot."""
        options: dict[str, Any] = {"cache_prompt": False}
        if self._lora:
            options["lora"] = self._lora
        await self.complete(slot, SCRUB_PROMPT, **options)

    async def prefill(self, slot: int, ids: Sequence[int]) -> Prefilled:
        """Leave exactly these tokens in a slot, and return what the engine reports of that."""
        answer = await self.complete(slot, ids)
        cached = whole_number(answer, "timings", "cache_n") or 0
        return Prefilled(cached, reported_seconds(answer, "prompt_ms"))

    async def complete(self, slot: int, ids: Sequence[int], **options: Any) -> Mapping[str, Any]:
        """Send token ids to `/completion`, by default to generate nothing. Return the answer."""
        body = {
            "prompt": list(ids),
            "id_slot": slot,
            "n_predict": 0,
            "response_fields": RESPONSE_FIELDS,
            **options,
        }
        answer = await self.call("/completion", body)
        if whole_number(answer.fields, "id_slot") is None:
            raise StepFailed(f"/completion gave {answer.status} and no result")
        return answer.fields

    async def _slots(self) -> Sequence[Any]:
        answer = await self.call("/slots")
        if answer.status == 200 and isinstance(answer.body, list):
            return answer.body
        return []


def instance_of(props: Mapping[str, Any]) -> str:
    """Name the process that gave these `/props`, by a marker that each one draws at random."""
    return str(props.get("media_marker") or "")


def is_busy_slot(slot: Any) -> bool:
    """Tell whether an item of `/slots` is running a task."""
    return isinstance(slot, dict) and bool(slot.get("is_processing"))


def is_unused_slot(slot: Any) -> bool:
    """Tell whether an item of `/slots` has run no task since the server started or woke."""
    return isinstance(slot, dict) and "id_task" not in slot


def _length(slot: Any) -> int | None:
    if is_busy_slot(slot):
        return None
    if is_unused_slot(slot):
        return 0
    return whole_number(slot, "n_prompt_tokens")
