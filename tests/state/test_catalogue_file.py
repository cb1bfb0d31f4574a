import pytest

from milepost.core.file_sizes import FileSizes
from milepost.core.slot_files import Capabilities, CompatGroup, Weights
from milepost.state.wire import StateFolder
from milepost.store.changes import CatalogueContents
from milepost.store.upkeep.catalogue_file import CatalogueFile


def run(folder, port, backend, group):
    """Start and stop a Milepost, and return the group that it found in its catalogue."""
    file = CatalogueFile(folder, port, [backend])
    found = file.open()
    groups = (CompatGroup(group, Weights(""), FileSizes(0, 0)),)
    file.write(StateFolder(CatalogueContents(groups, (), ()), {backend: Capabilities()}, {}))
    file.close()
    return found and found.contents.groups[0].id


@pytest.mark.parametrize(
    ("port", "backend", "found"),
    [(2, "b", "bbb"), (1, "a", "aaa"), (9, "b", "bbb"), (2, "moved", "bbb"), (9, "new", None)],
)
def test_a_milepost_finds_its_catalogue_by_its_backends_or_its_port(tmp_path, port, backend, found):
    assert [run(tmp_path, 1, "a", "aaa"), run(tmp_path, 2, "b", "bbb")] == [None, None]
    assert run(tmp_path, port, backend, "ccc") == found
