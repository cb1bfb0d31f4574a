"""The routes that save and restore a slot, which llama.cpp defined and Strata shares."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import orjson

from milepost.config import BackendSettings
from milepost.core.compat import Capabilities, CompatGroup
from milepost.core.drivers import SlotDriver, StepFailed, Transfer, Unreachable
from milepost.engines.engine import Description, whole_number
from milepost.engines.link import NETWORK_ERRORS, Answer, Link


@runtime_checkable
class SavesSlots(Protocol):
    """An engine with these routes. Its mirror is a `SlotMirror`."""

    def driver(self, link: Link) -> SlotDriver: ...

    async def probe_capabilities(
        self,
        link: Link,
        settings: BackendSettings,
        description: Description,
        groups: Sequence[CompatGroup],
        founder: str,
    ) -> tuple[Capabilities, CompatGroup | None]:
        """Find out what its files can do, and which of `groups` it belongs to, if not a new one. Raises StepFailed."""


class SlotRoutes:
    """A `SlotDriver` for an engine that can save and restore, and nothing more."""

    def __init__(self, link: Link) -> None:
        self._link = link

    async def instance(self) -> str:
        return ""

    async def adapters(self) -> tuple[float, ...]:
        return ()

    async def inspect(self) -> Sequence[int | None]:
        return ()

    async def can_save(self) -> bool:
        """An engine without a save path says so before it finds the action unknown, so no slot is touched."""
        return (await self.call("/slots/0?action=none", {})).status == 400

    async def save(self, slot: int, name: str) -> Transfer:
        fields = await self._act(slot, "save", {"filename": name})
        tokens, size = whole_number(fields, "n_saved"), whole_number(fields, "n_written")
        if tokens is None or not size:  # on older builds a failed write still gives 200
            raise StepFailed("the engine wrote nothing")
        return Transfer(tokens, size, _seconds(fields, "save_ms"))

    async def restore(self, slot: int, name: str) -> Transfer:
        fields = await self._act(slot, "restore", {"filename": name})
        tokens, size = whole_number(fields, "n_restored"), whole_number(fields, "n_read")
        return Transfer(tokens or 0, size or 0, _seconds(fields, "restore_ms"))

    async def erase(self, slot: int) -> None:
        await self._act(slot, "erase", {})

    async def scrub(self, slot: int, adapters: object = None) -> None:
        raise StepFailed("the engine cannot scrub a slot")

    async def call(self, path: str, body: Mapping[str, Any] | None = None) -> Answer:
        try:
            return await self._link.call(path, None if body is None else orjson.dumps(body))
        except NETWORK_ERRORS as error:
            raise Unreachable(type(error).__name__) from error

    async def _act(self, slot: int, action: str, body: Mapping[str, Any]) -> Mapping[str, Any]:
        answer = await self.call(f"/slots/{slot}?action={action}", body)
        if answer.status != 200:
            raise StepFailed(f"{action} gave {answer.status}")
        return answer.fields


def _seconds(fields: Mapping[str, Any], name: str) -> float:
    timings = fields.get("timings")
    milliseconds = timings.get(name) if isinstance(timings, dict) else None
    return milliseconds / 1000 if isinstance(milliseconds, int | float) else 0.0
