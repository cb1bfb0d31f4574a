"""What the checkpoint store needs of an engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import orjson

from milepost.engines.engine import Description, whole_number
from milepost.engines.link import Link
from milepost.steering.stance import Finding
from milepost.steering.steps import Written
from milepost.steering.vault import Vault


class StepRefused(Exception):
    """The engine answered, but did not do it."""


@dataclass(frozen=True, slots=True)
class Read:
    slot: int
    cached: int
    tokens: int  # that it had to read
    seconds: float


@runtime_checkable
class Saving(Protocol):
    """An engine with llama.cpp's routes to save and restore a slot. Its mirror is `Slotted`.

    Every method may raise StepRefused or one of the link's NETWORK_ERRORS.
    """

    async def instance(self, link: Link) -> str:
        """As `Description.instance`, but of this moment; empty if the engine does not show it."""

    async def try_out(
        self, link: Link, name: str, description: Description, vaults: Sequence[Vault]
    ) -> tuple[Finding, Vault | None]:
        """Find out what it can do, and which of `vaults` it belongs to. `vault_id` names a new one."""


@runtime_checkable
class Priming(Saving, Protocol):
    async def read(self, link: Link, slot: int | None, ids: Sequence[int]) -> Read:
        """Leave a slot holding just these tokens."""

    async def scrub(self, link: Link, slot: int, mark: int) -> None: ...

    async def erase(self, link: Link, slot: int) -> None: ...

    async def is_marked(self, link: Link, slot: int, mark: int) -> bool:
        """False if the engine shows that the slot has run something since the scrub with this mark."""

    async def busy_slots(self, link: Link) -> set[int] | None:
        """None if the engine does not show them."""


async def can_save(link: Link) -> bool:
    """An engine without a save path says so before it finds the action unknown, so no slot is touched."""
    return (await link.call("/slots/0?action=none", b"{}")).status == 400


async def save(link: Link, slot: int, name: str) -> Written:
    fields = await _act(link, slot, "save", name)
    tokens, size = whole_number(fields, "n_saved"), whole_number(fields, "n_written")
    if tokens is None or not size:  # a failed write still gives 200
        raise StepRefused("the engine wrote nothing")
    return Written(tokens, size, _seconds(fields, "save_ms"))


async def restore(link: Link, slot: int, name: str) -> Written:
    fields = await _act(link, slot, "restore", name)
    tokens, size = whole_number(fields, "n_restored"), whole_number(fields, "n_read")
    return Written(tokens or 0, size or 0, _seconds(fields, "restore_ms"))


async def _act(link: Link, slot: int, action: str, name: str) -> dict[str, object]:
    answer = await link.call(f"/slots/{slot}?action={action}", orjson.dumps({"filename": name}))
    if answer.status != 200:
        raise StepRefused(f"{action} gave {answer.status}")
    return dict(answer.fields)


def _seconds(fields: dict[str, object], name: str) -> float:
    timings = fields.get("timings")
    milliseconds = timings.get(name) if isinstance(timings, dict) else None
    return milliseconds / 1000 if isinstance(milliseconds, int | float) else 0.0
