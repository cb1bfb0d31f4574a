"""Read the config.ini files from which every llama.cpp program takes its first settings.

The engine's grammar is not configparser's: `;` and `#` end a value even within it.
"""

import re
from collections.abc import Mapping
from pathlib import Path

SYSTEM_FOLDER = Path("/etc")
APPLIED_SECTIONS = ("*", "default")  # in this order; lines before the first header are `default`

_HEADER = re.compile(r"\[[ \t]*([^]]+)\]")
_ENTRY = re.compile(r"([A-Za-z_][\w.-]*)[ \t]*=([^;#]*)")
_LENIENT_ENTRY = re.compile(r"\s*([\w.-]+)\s*=\s*(.*?)\s*([;#].*)?")


def possible_paths(environ: Mapping[str, str]) -> list[Path]:
    """Return where a program with this environment looks for the files, in the order it reads."""
    home = environ.get("HOME", "/")
    user_folder = environ.get("XDG_CONFIG_HOME") or Path(home, ".config")
    return [Path(folder, "llama.cpp", "config.ini") for folder in (SYSTEM_FOLDER, user_folder)]


def read_entries(environ: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return each name and value in the order in which the engine applies them. It blocks."""
    entries = []
    for path in possible_paths(environ):
        try:
            text = path.read_text(errors="replace")
        except OSError:
            continue  # the engine ends if the file is there but cannot be read
        entries += parse_entries(text)
    return entries


def parse_entries(text: str) -> list[tuple[str, str]]:
    """Return the names and values of one file that the engine applies, in its order."""
    section: dict[str, str] = {}
    sections = {"default": section}
    for line in text.splitlines():
        if header := _HEADER.match(line):
            section = {}
            sections[header[1]] = section  # it replaces an earlier one of the same name
        elif entry := _ENTRY.match(line):
            section[entry[1]] = entry[2].strip(" \t")
    return [entry for name in APPLIED_SECTIONS for entry in sections.get(name, {}).items()]


def names_in(text: str) -> set[str]:
    """Return the names that any section of a file sets. A router's presets have this grammar."""
    return {entry[1] for entry in map(_LENIENT_ENTRY.fullmatch, text.splitlines()) if entry}
