"""llama.cpp's slots, over HTTP."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from milepost.core.protocols import StepFailed, Unreachable
from milepost.engines.base import Prefilled, whole_number
from milepost.engines.client import BackendClient, NotLoaded
from milepost.engines.slot_routes import SlotRoutes, reported_seconds

UNLOADED = "unloaded"  # in place of an instance, for a router's model that has no process
SCRUB = [5]  # a token id that every vocabulary has
FIELDS = ("id_slot", "timings", "completion_probabilities")  # or the answer repeats the prompt and every setting


class LlamaDriver(SlotRoutes):
    """`lora` is the field of the request for which it works: a restored slot keeps the adapters of its last task."""

    def __init__(self, client: BackendClient, lora: object = None) -> None:
        super().__init__(client)
        self._lora = lora

    async def instance(self) -> str:
        try:
            instance = instance_of((await self.call("/props")).fields)
        except Unreachable as error:
            if not isinstance(error.__cause__, NotLoaded):
                raise
            instance = ""
        return instance or (UNLOADED if self._client.model else "")

    async def adapters(self) -> tuple[float, ...]:
        listed = (await self.call("/lora-adapters")).body
        return tuple(float(each["scale"]) for each in listed) if isinstance(listed, list) else ()

    async def inspect(self) -> Sequence[int | None]:
        return [_length(slot) for slot in await self._slots()]

    async def busy_slots(self) -> Collection[int] | None:
        if not (listed := await self._slots()):
            return None
        return {index for index, slot in enumerate(listed) if isinstance(slot, dict) and slot.get("is_processing")}

    async def scrub(self, slot: int) -> None:
        await self.complete(slot, SCRUB, cache_prompt=False, **({"lora": self._lora} if self._lora else {}))

    async def prefill(self, slot: int, ids: Sequence[int]) -> Prefilled:
        answer = await self.complete(slot, ids)
        return Prefilled(whole_number(answer, "timings", "cache_n") or 0, reported_seconds(answer, "prompt_ms"))

    async def complete(self, slot: int, ids: Sequence[int], **options: Any) -> Mapping[str, Any]:
        """Prefill token ids, and by default generate nothing."""
        body = {"prompt": list(ids), "id_slot": slot, "n_predict": 0, "response_fields": FIELDS, **options}
        answer = await self.call("/completion", body)
        if whole_number(answer.fields, "id_slot") is None:
            raise StepFailed(f"/completion gave {answer.status} and no result")
        return answer.fields

    async def _slots(self) -> Sequence[Any]:
        answer = await self.call("/slots")
        return answer.body if answer.status == 200 and isinstance(answer.body, list) else []


def instance_of(props: Mapping[str, Any]) -> str:
    return str(props.get("media_marker") or "")  # drawn at random by each process


def _length(slot: Any) -> int | None:
    if not isinstance(slot, dict) or slot.get("is_processing"):
        return None
    if "id_task" not in slot:
        return 0  # it has run no task since the server started or woke
    return whole_number(slot, "n_prompt_tokens")
