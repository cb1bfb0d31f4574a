"""The routes that save and restore a slot, which llama.cpp defined and Strata shares."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from milepost.core.plan import Transfer
from milepost.core.protocols import NeverReached, StepFailed, Unreachable
from milepost.engines.base import whole_number
from milepost.engines.client import NETWORK_ERRORS, NEVER_CONNECTED, Answer, BackendClient, NotLoaded


class SlotRoutes:
    """A `SlotDriver` for an engine that can save and restore, and nothing more."""

    def __init__(self, client: BackendClient) -> None:
        self._client = client

    async def instance(self) -> str:
        return ""

    async def adapters(self) -> tuple[float, ...]:
        return ()

    async def inspect(self) -> Sequence[int | None]:
        return ()

    async def busy_slots(self) -> Collection[int] | None:
        return None

    async def can_save(self) -> bool:
        """Ask for an unknown action. An engine without a save path says so before it finds that out."""
        return (await self.call("/slots/0?action=none", {})).status == 400

    async def save(self, slot: int, name: str) -> Transfer:
        fields = await self._act(slot, "save", {"filename": name})
        tokens, size = whole_number(fields, "n_saved"), whole_number(fields, "n_written")
        if tokens is None or not size:  # on older builds a failed write still gives 200
            raise StepFailed("the engine wrote nothing")
        return Transfer(tokens, size, reported_seconds(fields, "save_ms"))

    async def restore(self, slot: int, name: str) -> Transfer:
        fields = await self._act(slot, "restore", {"filename": name})
        tokens, size = whole_number(fields, "n_restored"), whole_number(fields, "n_read")
        return Transfer(tokens or 0, size or 0, reported_seconds(fields, "restore_ms"))

    async def erase(self, slot: int) -> None:
        await self._act(slot, "erase", {})

    async def scrub(self, slot: int) -> None:
        raise StepFailed("the engine cannot scrub a slot")

    async def call(self, path: str, body: Mapping[str, Any] | None = None) -> Answer:
        try:
            return await self._client.call(path, body)
        except (*NEVER_CONNECTED, NotLoaded) as error:
            raise NeverReached(type(error).__name__) from error
        except NETWORK_ERRORS as error:
            raise Unreachable(type(error).__name__) from error

    async def _act(self, slot: int, action: str, body: Mapping[str, Any]) -> Mapping[str, Any]:
        answer = await self.call(f"/slots/{slot}?action={action}", body)
        if answer.status != 200:
            raise StepFailed(f"{action} gave {answer.status}")
        return answer.fields


def reported_seconds(fields: Mapping[str, Any], name: str) -> float:
    timings = fields.get("timings")
    milliseconds = timings.get(name) if isinstance(timings, dict) else None
    return milliseconds / 1000 if isinstance(milliseconds, int | float) else 0.0
