"""Probe a backend's slot files, and find out whose disk they are on."""

import socket
from collections.abc import Sequence
from dataclasses import replace
from ipaddress import ip_address

from yarl import URL

from milepost.config import Settings
from milepost.core.compat import Capabilities, CompatGroup
from milepost.core.drivers import SlotFolder
from milepost.engines.backend import Backend
from milepost.engines.engine import Description
from milepost.engines.slot_routes import SavesSlots

OTHER_FOLDER = "--checkpoint-dir is not this backend's --slot-save-path"


def founder(settings: Settings) -> str:
    """Tell this Milepost from any other that could use the same folder, and in the same way after a restart."""
    return f"{socket.gethostname()} {settings.host} {settings.port} {settings.state_dir}"


async def probe_files(
    backend: Backend,
    engine: SavesSlots,
    description: Description,
    groups: Sequence[CompatGroup],
    folder: SlotFolder | None,
    milepost: str,
) -> tuple[Capabilities, CompatGroup | None]:
    """Test a backend, which overwrites one of its slots. Raises StepFailed."""
    sound = [group if await _is_sound(group, folder) else replace(group, marker_bytes=0) for group in groups]
    link, settings = backend.link, backend.settings
    capabilities, group = await engine.probe_capabilities(
        link, settings, description, sound, f"{milepost} {settings.url}"
    )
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
    """A marker that has been cut short would abort the engine."""
    return folder is None or await folder.size(group.marker) in (group.marker_bytes, None)


def _host(url: str) -> str:
    host = URL(url).host or ""
    try:
        return "" if host == "localhost" or ip_address(host).is_loopback else host
    except ValueError:
        return host
