"""Call the launcher that `milepost run` has put around the server, and find its compat group."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import structlog

from milepost.core.file_sizes import FileSizes
from milepost.core.protocols import StepFailed
from milepost.core.slot_files import Capabilities, CompatGroup, Probed, Resumes, Weights, group_id
from milepost.engines.base import whole_number
from milepost.engines.client import Answer, BackendClient
from milepost.engines.mlx_lm.python_path.milepost_launcher import protocol
from milepost.engines.mlx_lm.python_path.milepost_launcher.protocol import Status
from milepost.engines.slots.routes import SlotRoutes

log = structlog.get_logger()

HEADER_BYTES = 64 * 1024  # of a file, besides its tokens' ids
ID_BYTES = 8  # of a token's id in that header
NO_LAUNCHER = Status(
    reason="its Python did not start Milepost's launcher; leave out any -E, -I or -S, "
    "and have a start script keep PYTHONPATH"
)
CHANGED = (
    "mlx-lm, its model or its flags have changed, "
    "so the conversations that were saved before are not used"
)


class LauncherDriver(SlotRoutes):
    """The `SlotDriver` of a server behind the launcher, whose private key is `key`."""

    def __init__(self, client: BackendClient, key: str) -> None:
        super().__init__(client)
        self._key = key

    async def call(self, path: str, body: Mapping[str, Any] | None = None) -> Answer:
        """Call the launcher, with the key in the body."""
        return await super().call(path, {**(body or {}), protocol.KEY_FIELD: self._key})

    async def instance(self) -> str:
        """Return the launcher's name for its process."""
        return status_in(await self.call(protocol.STATUS_PATH)).instance

    async def inspect(self) -> Sequence[int | None]:
        """Return each slot's length, and a last None for the entries that no slot stands for."""
        lengths = (await self.call(protocol.SLOTS_PATH)).fields.get("lengths", ())
        return [*lengths, None]

    async def busy_slots(self) -> Collection[int] | None:
        """Return no slots. A request runs only in the one that it names, and holds up no step."""
        return ()

    async def can_save(self) -> bool:
        """Tell whether the launcher has a folder, and the server has passed its trial."""
        return not status_in(await self.call(protocol.STATUS_PATH)).reason

    async def probe(self, groups: Sequence[CompatGroup], founder: str) -> Probed:
        """Return what the files can do, and the group of the model that the server started with.

        The files of a model that it swaps to are in that group too. Each file names its weights,
        and the launcher gives it to no others.
        """
        status = status_in(await self.call(protocol.STATUS_PATH))
        found = Capabilities(status.instance, status.identity)
        if status.reason:
            return replace(found, reason=status.reason), None
        group = _group_of(status, groups, founder)
        written = await self.call(protocol.MARKER_PATH, {"filename": group.marker})
        marker_bytes = whole_number(written.fields, "n_written")
        if not marker_bytes:
            raise StepFailed("its launcher cannot write to the folder")
        resumes: Resumes = "checkpoints"
        if status.rewinds:
            resumes = "anywhere"
        found = replace(found, resumes=resumes, max_checkpoints=protocol.MAX_CHECKPOINTS)
        return found, replace(group, marker_bytes=marker_bytes)


def status_in(answer: Answer) -> Status:
    """Return the status in an answer on its route. The stock server has no such route."""
    if not answer.fields:
        return NO_LAUNCHER
    return msgspec.convert(answer.fields, Status)


def _group_of(status: Status, groups: Sequence[CompatGroup], founder: str) -> CompatGroup:
    """Return the group that is on record for the launcher's identity, or a new one."""
    weights = Weights(status.identity)
    for group in groups:
        if group.weights == weights:
            return group
    if any(group.marker_bytes for group in groups):
        log.warning(CHANGED)
    sizes = FileSizes(
        base=HEADER_BYTES + status.state_bytes,
        per_token=ID_BYTES + status.token_bytes,
        checkpoint_base=status.state_bytes,
    )
    return CompatGroup(group_id(weights, founder, {group.id for group in groups}), weights, sizes)
