"""The catalogue as bytes. It holds hashes, positions and sizes, and neither text nor token ids.

It is a msgpack map with a `version`. From version 2, its `contents` are a `wire.StateFolder`, as
`codec` encodes it. It may also have `key_names`, a map of strings.
"""

from array import array
from collections.abc import Mapping
from typing import Any

import msgpack

from milepost.core.entry import Entry
from milepost.core.file_sizes import FileSizes
from milepost.core.prompt import Prompt
from milepost.core.slot_files import Capabilities, CompatGroup, SlotFile, Tombstone, Weights
from milepost.state.codec import Corrupt, NewerFormat, checked, decode, encode
from milepost.state.wire import VERSION, StateFolder
from milepost.store.changes import CatalogueContents


def dump(contents: StateFolder, key_names: Mapping[str, str] | None = None) -> bytes:
    """Return a catalogue as bytes, in the present version."""
    document = {"version": VERSION, "contents": encode(contents), "key_names": key_names or {}}
    return bytes(msgpack.packb(document, unicode_errors="surrogatepass"))


def load_key_names(data: bytes) -> dict[str, str]:
    """Read the `key_names` of a catalogue that `load` has accepted."""
    found = _unpack(data).get("key_names")
    if not isinstance(found, dict):
        return {}
    return {str(record): str(name) for record, name in found.items()}


def load(data: bytes) -> StateFolder:
    """Read any version. Raises NewerFormat or Corrupt."""
    try:
        document = _unpack(data)
        if document["version"] > VERSION:
            raise NewerFormat(f"format {document['version']}; this release reads up to {VERSION}")
        contents: object
        if document["version"] == 1:
            contents = _version_1(document)
        else:
            contents = decode(document["contents"])
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, IndexError) as error:
        raise Corrupt(type(error).__name__) from error
    if not isinstance(contents, StateFolder):
        raise Corrupt("not a catalogue")
    return contents


def _unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, use_list=False, unicode_errors="surrogatepass")


def _version_1(document: Mapping[str, Any]) -> StateFolder:
    """Read version 1, whose files resume only at their end unless they are trimmable.

    Its backends are probed again.
    """
    groups = map(_group_1, document["vaults"])
    files = map(_file_1, document["files"])
    tombstones = (
        checked(Tombstone(junk["name"], str(junk["vault"]), int(junk["size"])))
        for junk in document["junk"]
    )
    backends = {
        str(name): Capabilities(
            found["instance"], found["model"], found["context"], found["vault"], found["reason"]
        )
        for name, found in document["backends"].items()
    }
    return StateFolder(
        CatalogueContents(tuple(groups), tuple(files), tuple(tombstones)), backends, {}
    )


def _file_1(plain: Mapping[str, Any]) -> SlotFile:
    system_end, first_turn_end, last_message_end = map(int, plain["marks"])
    keys = bytes(memoryview(plain["keys"]))
    ends = array("I", plain["ends"])
    boundaries = [int(boundary) for boundary in plain["boundaries"]]
    prompt = checked(
        Prompt(
            keys, ends, system_end, first_turn_end, last_message_end, boundaries, bool(plain["raw"])
        )
    )
    entry = Entry(prompt, float(plain["used"]), int(plain["tip"]), int(plain["reply"]))
    size = int(plain["size"])
    tokens = int(plain["tokens"])
    pinned_until = float(plain["pinned_until"])
    return checked(
        SlotFile(
            plain["name"],
            str(plain["vault"]),
            entry,
            size,
            tokens,
            bool(plain["trimmable"]),
            pinned_until,
        )
    )


def _group_1(plain: Mapping[str, Any]) -> CompatGroup:
    answer = tuple((int(token), float(logprob)) for token, logprob in plain["weights"]["answer"])
    weights = Weights(str(plain["weights"]["shape"]), answer)
    sizes = FileSizes(int(plain["sizes"]["base"]), float(plain["sizes"]["per_token"]))
    members = tuple(map(str, plain["members"]))
    return checked(
        CompatGroup(str(plain["id"]), weights, sizes, int(plain["marker_bytes"]), members)
    )
