"""The catalogue as bytes. It holds hashes, positions and sizes, and neither text nor token ids.

A change to the layout needs a new version, and a way to read the old one.
"""

import re
from array import array
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import msgpack

from milepost.cache.entry import Entry
from milepost.cache.prompt import KEY_BYTES, Prompt
from milepost.steering.catalogue import Catalogue
from milepost.steering.saved import Junk, Saved
from milepost.steering.stance import Finding
from milepost.steering.steps import Progress
from milepost.steering.vault import Sizes, Vault, Weights

VERSION = 1
FILE_NAME = re.compile(r"milepost-[0-9a-f]+-\w+\.bin", re.ASCII)


class NewerFormat(Exception):
    """A later release wrote it."""


class Corrupt(Exception):
    pass


def settled_copy(catalogue: Catalogue) -> Catalogue:
    """As it would be after a crash, with whatever is being written spoilt. Cheap, and safe to hand to a thread."""
    copy = Catalogue(dict(catalogue.vaults), dict(catalogue.files), dict(catalogue.junk), dict(catalogue.plans))
    for ticket, plan in catalogue.plans.items():
        copy.settle(ticket, Progress(begun=[save.file.name for save in plan.saves]))
    return copy


def dump(catalogue: Catalogue, findings: Mapping[str, Finding]) -> bytes:
    document = {
        "version": VERSION,
        "vaults": [asdict(vault) for vault in catalogue.vaults.values()],
        "files": [_dump_file(file) for file in catalogue.files.values()],
        "junk": [asdict(junk) for junk in catalogue.junk.values()],
        "backends": {name: asdict(finding) for name, finding in findings.items()},
    }
    return bytes(msgpack.packb(document))


def load(data: bytes) -> tuple[Catalogue, dict[str, Finding]]:
    try:
        document = msgpack.unpackb(data, use_list=False)
        if document["version"] > VERSION:
            raise NewerFormat(f"format {document['version']}; this release reads up to {VERSION}")
        vaults = [_load_vault(**vault) for vault in document["vaults"]]
        files = [_load_file(**file) for file in document["files"]]
        junk = [Junk(_name(each["name"]), str(each["vault"]), int(each["size"])) for each in document["junk"]]
        findings = {str(name): Finding(**finding) for name, finding in document["backends"].items()}
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, IndexError) as error:
        raise Corrupt(type(error).__name__) from error
    named = {file.name: file for file in files}, {each.name: each for each in junk}
    return Catalogue({vault.id: vault for vault in vaults}, *named), findings


def _dump_file(file: Saved) -> dict[str, Any]:
    entry, prompt = file.entry, file.entry.prompt
    return {
        "name": file.name,
        "vault": file.vault,
        "size": file.size,
        "tokens": file.tokens,
        "trimmable": file.trimmable,
        "tail": file.tail,
        "pinned_until": file.pinned_until,
        "used": entry.used,
        "tip": entry.tip,
        "reply": entry.reply,
        "keys": prompt.keys,
        "ends": prompt.ends.tolist(),
        "marks": (prompt.root, prompt.opening, prompt.settled),
        "boundaries": list(prompt.boundaries),
        "raw": prompt.raw,
    }


def _load_file(**plain: Any) -> Saved:
    keys, ends = plain["keys"], array("I", plain["ends"])
    if not isinstance(keys, bytes) or not ends or len(keys) != KEY_BYTES * len(ends):
        raise ValueError("keys and positions differ in number")
    root, opening, settled = map(int, plain["marks"])
    prompt = Prompt(keys, ends, root, opening, settled, [*map(int, plain["boundaries"])], bool(plain["raw"]))
    entry = Entry(prompt, float(plain["used"]), int(plain["tip"]), int(plain["reply"]))
    size, tokens, pinned_until = int(plain["size"]), int(plain["tokens"]), float(plain["pinned_until"])
    flags = bool(plain["trimmable"]), bool(plain["tail"])
    return Saved(_name(plain["name"]), str(plain["vault"]), entry, size, tokens, *flags, pinned_until)


def _load_vault(weights: Any, sizes: Any, **plain: Any) -> Vault:
    answer = tuple((int(token), float(logprob)) for token, logprob in weights["answer"])
    samples = tuple((int(tokens), int(size)) for tokens, size in sizes["samples"])
    vault = Vault(
        str(plain["id"]),
        Weights(str(weights["shape"]), answer),
        Sizes(int(sizes["base"]), float(sizes["per_token"]), samples, int(sizes["whole_to"])),
        bool(plain["rewinds"]),
        int(plain["marker_bytes"]),
        tuple(map(str, plain["members"])),
    )
    _name(vault.marker)
    return vault


def _name(name: str) -> str:
    """Names are joined to a folder and unlinked, so only Milepost's own are taken."""
    if not FILE_NAME.fullmatch(name):
        raise ValueError("not a checkpoint's name")
    return name
