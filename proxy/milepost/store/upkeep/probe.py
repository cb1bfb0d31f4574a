"""Find the compat group of a backend's files, and whose disk they are on, with no computing."""

import socket
from collections.abc import Collection, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from ipaddress import ip_address

import structlog
from yarl import URL

from milepost.config import Settings
from milepost.core.protocols import SlotFolder, StepFailed, Unreachable
from milepost.core.slot_files import Capabilities, CompatGroup, Probed, Weights
from milepost.engines.slots.probe import Survey, Turn
from milepost.fleet.pools import Backend
from milepost.store import recognition
from milepost.store.catalogue import Catalogue
from milepost.store.io.folder import MountedFolder

log = structlog.get_logger()

OTHER_FOLDER = "--checkpoint-dir is not this backend's --slot-save-path"
UNSEEN = (
    "this backend's model files cannot be seen, "
    "so its weights are told apart by its answers, in idle time"
)
CHANGED = (
    "the model or its flags have changed, so the conversations that were saved before are not used"
)


def mounted_folder(
    settings: Settings, backend: Backend, executor: Executor
) -> MountedFolder | None:
    """Return the folder of `--checkpoint-dir`, if one was given."""
    if path := settings.checkpoint_dir:
        return MountedFolder(path, executor, backend.engine.thin_file)
    return None


def founder_of(backend: Backend, settings: Settings) -> str:
    """Return a lasting name for this Milepost and backend, unlike any other on one folder."""
    milepost = f"{socket.gethostname()} {settings.host} {settings.port} {settings.state_dir}"
    return f"{milepost} {backend.settings.url}"


def known_group(
    survey: Survey, before: Capabilities, groups: Collection[CompatGroup], *, may_continue: bool
) -> CompatGroup | None:
    """Return the group on record for an engine's set-up, or else the one that its process had.

    Without `may_continue`, the process may have loaded other files since.
    """
    for setup in survey.fingerprints[:1]:
        matching = [group for group in groups if setup in group.fingerprints]
        if matching:
            return max(
                matching, key=lambda group: (group.id == before.group, group.resumes is not None)
            )
    last = next((group for group in groups if group.id == before.group), None)
    if last is None or not recognition.is_same_process(before, survey.capabilities):
        return None
    from_earlier_release = bool(last.weights.answer)
    if from_earlier_release:
        return replace(last, weights=Weights(last.weights.shape), resumes=before.resumes)
    if may_continue and not survey.fingerprints:
        return last
    return None


async def has_whole_marker(group: CompatGroup, folder: SlotFolder | None) -> bool:
    """Check a group's marker, where the folder can be seen. One cut short aborts the engine."""
    return folder is None or await folder.size(group.marker) == group.marker_bytes


async def placed(
    backend: Backend, found: Capabilities, group: CompatGroup, mounted: SlotFolder | None
) -> Probed:
    """Put an engine in a group, and note whether the mounted folder is theirs, or whose disk is."""
    other_folder = group.marker_bytes > 0 and not await has_whole_marker(group, mounted)
    if mounted and not other_folder:
        group = replace(group, disk="")
    else:
        group = replace(group, disk=group.disk or _host(backend.settings.url))
    return replace(found, group=group.id, resumes=group.resumes, other_folder=other_folder), group


def report(
    name: str,
    before: Capabilities,
    found: Capabilities,
    survey: Survey | None,
    catalogue: Catalogue,
) -> None:
    """Log what has been found of a backend. `survey` is None for an engine that needs no trials."""
    if found.reason and found.reason != before.reason:
        log.warning(f"no checkpoints are saved for this backend: {found.reason}", backend=name)
    group = catalogue.groups.get(found.group or "")
    if group is None:
        return
    if found.resumes:
        sizes = {
            "bytes_per_token": round(group.sizes.per_token),
            "bytes_per_checkpoint": group.sizes.checkpoint,
        }
        log.info("backend saves checkpoints", backend=name, group=group.id, **sizes)
    if found.other_folder:
        log.warning(OTHER_FOLDER, backend=name)
    if survey is None or found.group == before.group or found.instance == before.instance:
        return
    left_behind = any(file.group == before.group for file in catalogue.files.values())
    if not survey.fingerprints:
        log.info(UNSEEN, backend=name)
    elif left_behind and before.group not in dict(found.prospects):
        log.warning(CHANGED, backend=name)


async def probe_files(
    backend: Backend, groups: Sequence[CompatGroup], folder: SlotFolder | None, settings: Settings
) -> Probed:
    """Test a backend in one go, for the doctor, overwriting its last slot. Raises StepFailed."""
    engine = backend.engine
    founder = founder_of(backend, settings)
    probe = engine.slot_probe()
    driver = engine.driver()
    if probe is None or driver is None:
        return await engine.probe_capabilities(groups, founder)
    if settings.ram_dir:  # the engine then does not save in the folder of --checkpoint-dir
        folder = None
    survey = await probe.survey()
    turn = Turn((engine.info.n_slots or 1) - 1)
    if survey.capabilities.reason:
        return survey.capabilities, None
    try:
        for group in groups:
            alike = group.weights.shape == survey.shape and await has_whole_marker(group, folder)
            if alike and await probe.restores_marker(turn, group):
                return _checked(*await placed(backend, survey.capabilities, group, folder))
        trial_group = recognition.found_group(survey.shape, f"{founder} trial", groups)
        group = await probe.measure(turn, trial_group)
    except Unreachable:
        raise
    except StepFailed as error:
        return replace(survey.capabilities, reason=str(error)), None
    finally:
        with suppress(StepFailed):
            await driver.erase(turn.slot)
    return _checked(*await placed(backend, survey.capabilities, group, folder))


def _checked(capabilities: Capabilities, group: CompatGroup | None) -> Probed:
    """Return a trial's outcome as the store would take it."""
    capabilities = capabilities.checked_against(group)
    if capabilities.reason:
        return capabilities, None
    return capabilities, group


def _host(url: str) -> str:
    """Return the host of a URL, or "" if that is this machine."""
    host = URL(url).host or ""
    if host == "localhost":
        return ""
    with suppress(ValueError):  # it is a name
        if ip_address(host).is_loopback:
            return ""
    return host
