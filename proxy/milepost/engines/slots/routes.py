"""The routes that save and restore a slot, which llama.cpp defined and Strata shares."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from milepost.core.plan import Transfer
from milepost.core.protocols import NeverReached, StepFailed, Unreachable
from milepost.engines.base import whole_number
from milepost.engines.client import (
    NETWORK_ERRORS,
    NEVER_CONNECTED,
    Answer,
    BackendClient,
    NotLoaded,
)


class SlotRoutes:
    """A `SlotDriver` for an engine that can save and restore, and nothing more."""

    def __init__(self, client: BackendClient) -> None:
        self._client = client

    async def instance(self) -> str:
        """Return "", since these routes do not show which process answers."""
        return ""

    async def adapters(self) -> tuple[float, ...]:
        """Return no scales, since these routes show no LoRA adapters."""
        return ()

    async def inspect(self) -> Sequence[int | None]:
        """Return no lengths, since these routes do not show what a slot holds."""
        return ()

    async def busy_slots(self) -> Collection[int] | None:
        """Return None, since these routes do not show which slots are busy."""
        return None

    async def can_save(self) -> bool:
        """Tell whether the engine has a folder for slot files, by asking for an unknown action.

        One with a folder calls that a bad request. One without complains of the folder first.
        """
        answer = await self.call("/slots/0?action=none", {})
        return answer.status == 400

    async def save(self, slot: int, name: str) -> Transfer:
        """Write a slot to the named file, in the engine's folder."""
        fields = await self._act(slot, "save", {"filename": name})
        tokens = whole_number(fields, "n_saved")
        size = whole_number(fields, "n_written")
        if tokens is None or not size:  # on older builds a failed write still gives 200
            raise StepFailed("the engine wrote nothing")
        return Transfer(tokens, size, reported_seconds(fields, "save_ms"))

    async def restore(self, slot: int, name: str) -> Transfer:
        """Replace a slot's contents with those of the named file."""
        fields = await self._act(slot, "restore", {"filename": name})
        tokens = whole_number(fields, "n_restored") or 0
        size = whole_number(fields, "n_read") or 0
        return Transfer(tokens, size, reported_seconds(fields, "restore_ms"))

    async def erase(self, slot: int) -> None:
        """Empty a slot."""
        await self._act(slot, "erase", {})

    async def scrub(self, slot: int) -> None:
        """Raise StepFailed, since these routes cannot run a task."""
        raise StepFailed("the engine cannot scrub a slot")

    async def call(self, path: str, body: Mapping[str, Any] | None = None) -> Answer:
        """Call the engine. With no answer, raise Unreachable, or NeverReached if none was there."""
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


def reported_milliseconds(fields: Mapping[str, Any], name: str) -> float | None:
    """Return one of an answer's `timings`, or None if it has no such number."""
    timings = fields.get("timings")
    if not isinstance(timings, dict):
        return None
    milliseconds = timings.get(name)
    if not isinstance(milliseconds, int | float):
        return None
    return milliseconds


def reported_seconds(fields: Mapping[str, Any], name: str) -> float:
    """Return one of an answer's `timings` in seconds, or 0 if it has no such number."""
    return (reported_milliseconds(fields, name) or 0) / 1000
