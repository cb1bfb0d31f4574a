"""Rewrite the tables of settings in docs/ from their declarations. With --check, only say whether they are current."""

import re
import sys
from pathlib import Path

from milepost.config import BackendSettings
from milepost.config.kinds import BOOLEAN
from milepost.config.option import Option, options_of
from milepost.config.settings import CONFIG, OPTIONS
from milepost.engines import ENGINES

DOCS = Path(__file__).resolve().parent.parent / "docs"


def table(options: list[Option], flags: bool = False) -> str:
    rows = [f"| {'Flag' if flags else 'Key'} | Default | Meaning |", "|---|---|---|"]
    for option in options:
        name, meaning, words = option.key, option.help, option.kind.metavar.split("|")
        if flags:
            metavar = "NAME" if len(words) > 1 else option.kind.metavar
            name = option.flag if option.kind is BOOLEAN else f"{option.flag} {metavar}"
        if len(words) > 1 and f"`{words[-1]}`" not in meaning:
            meaning += " One of " + ", ".join(f"`{word}`" for word in words) + "."
        default = f"`{option.shown_default}`" if option.shown_default else option.unset
        rows.append(f"| `{name}` | {default} | {meaning}{' A list.' * option.many} |")
    return "\n".join(rows) + "\n"


def backend_tables() -> str:
    text = table(options_of(BackendSettings))
    for engine in ENGINES:
        owner = engine.options_type
        own = [option for option in options_of(owner) if option.field in owner.__annotations__]
        if own and owner.__doc__ and owner.__doc__ not in text:
            sharing = " and ".join(f"`{each.name}`" for each in ENGINES if each.options_type is owner)
            text += f"\n## {sharing}\n\n{owner.__doc__}\n\n{table(own)}"
    return text


def main() -> int:
    status = 0
    for name, tables in (("settings.md", table([CONFIG, *OPTIONS], flags=True)), ("backends.md", backend_tables())):
        old = (DOCS / name).read_text()
        start, _, end = re.split(r"(?s)(?<=<!-- generated -->\n)(.*)(?=<!-- end -->)", old)
        if "--check" not in sys.argv:
            (DOCS / name).write_text(start + tables + end)
        elif old != start + tables + end:
            print(f"docs/{name} is out of date; run `make settings`")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
