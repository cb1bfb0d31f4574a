"""Probe a backend's slot files, and find out whose disk they are on."""

import socket
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from ipaddress import ip_address

from yarl import URL

from milepost.config import Settings
from milepost.core.protocols import SlotFolder
from milepost.core.slot_files import CompatGroup, Probed
from milepost.fleet.pools import Backend
from milepost.store.folder import MountedFolder

OTHER_FOLDER = "--checkpoint-dir is not this backend's --slot-save-path"


def mounted_folder(settings: Settings, backend: Backend, executor: Executor) -> MountedFolder | None:
    path = settings.checkpoint_dir
    return MountedFolder(path, executor, backend.engine.thin_file) if path else None


async def probe_files(
    backend: Backend, groups: Sequence[CompatGroup], folder: SlotFolder | None, settings: Settings
) -> Probed:
    """Test a backend, which overwrites one of its slots. Raises StepFailed."""
    sound = [group if await _is_sound(group, folder) else replace(group, marker_bytes=0) for group in groups]
    # It tells this Milepost from any other that could use the same folder, and in the same way after a restart.
    founder = f"{socket.gethostname()} {settings.host} {settings.port} {settings.state_dir} {backend.settings.url}"
    capabilities, group = await backend.engine.probe_capabilities(sound, founder)
    if group is None:
        return capabilities, None
    if folder and group.marker_bytes and await folder.size(group.marker) != group.marker_bytes:
        capabilities = replace(capabilities, other_folder=True)
    if folder and not capabilities.other_folder:
        group = replace(group, disk="")
    elif not group.members:
        group = replace(group, disk=_host(backend.settings.url))
    return capabilities, group


async def _is_sound(group: CompatGroup, folder: SlotFolder | None) -> bool:
    """Check the group's marker, since one that has been cut short would abort the engine."""
    return folder is None or await folder.size(group.marker) in (group.marker_bytes, None)


def _host(url: str) -> str:
    host = URL(url).host or ""
    try:
        return "" if host == "localhost" or ip_address(host).is_loopback else host
    except ValueError:
        return host
