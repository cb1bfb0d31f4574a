"""Read the config.ini files from which every llama.cpp program takes its first settings."""

import re
from collections.abc import Mapping
from pathlib import Path

SYSTEM_FOLDER = Path("/etc")
APPLIED_SECTIONS = ("*", "default")  # in this order; lines before the first header are `default`
_HEADER = re.compile(r"\[[ \t]*([^]]+)\]")
_ENTRY = re.compile(r"([A-Za-z_][\w.-]*)[ \t]*=([^;#]*)")


def read_entries(environ: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return each name and value in the order in which the engine applies them. It blocks."""
    user_folder = Path(environ.get("XDG_CONFIG_HOME") or Path(environ.get("HOME", "/"), ".config"))
    entries = []
    for folder in (SYSTEM_FOLDER, user_folder):
        try:
            text = (folder / "llama.cpp" / "config.ini").read_text(errors="replace")
        except OSError:
            continue  # the engine ends if the file is there but cannot be read
        entries += parse_entries(text)
    return entries


def parse_entries(text: str) -> list[tuple[str, str]]:
    """Parse one file by the engine's grammar, which is not configparser's: `;` and `#` end a value even within it."""
    section: dict[str, str] = {}
    sections = {"default": section}
    for line in text.splitlines():
        if header := _HEADER.match(line):
            section = sections[header[1]] = {}
        elif entry := _ENTRY.match(line):
            section[entry[1]] = entry[2].strip(" \t")
    return [entry for name in APPLIED_SECTIONS for entry in sections.get(name, {}).items()]
