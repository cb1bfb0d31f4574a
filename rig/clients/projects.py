"""Writes small Python projects for the clients to work on, each with a bug that fails one test."""

import random
import subprocess
from dataclasses import dataclass
from pathlib import Path

from rig.tools import find_program

BUG = "items[: limit + 1]"
FIX = "items[:limit]"

NOTES = """\
# {name}

A library that keeps track of {nouns}.

- Each module under `{name}/` holds one record type and the queries over it.
- Run the tests with `python -m unittest -v`. Every query has one.
- Use the standard library only, and keep the functions free of side effects.
"""

RECORD = '''\
"""The {noun} record, and the queries over a list of them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class {record}:
    name: str
{fields}


def page(items, limit):
    """Return the first `limit` {noun}s."""
    return {page}
'''

QUERIES = {
    "total": '''

def total_{field}(items):
    """Return the {field} of all the {noun}s together."""
    return sum({noun}.{field} for {noun} in items)
''',
    "highest": '''

def highest_{field}(items):
    """Return the highest {field}, or raise ValueError if there are no {noun}s."""
    if not items:
        raise ValueError("no {noun}s to compare")
    best = page(sorted(items, key=lambda {noun}: -{noun}.{field}), 1)
    return best[0].{field}
''',
    "mean": '''

def mean_{field}(items, default=0):
    """Return the mean {field}, leaving out the {noun}s that have none."""
    values = [{noun}.{field} for {noun} in items if {noun}.{field}]
    if not values:
        return default
    return round(sum(values) / len(values), 2)
''',
}

TESTS = """\
import unittest

from {name} import {noun}s


class {record}Test(unittest.TestCase):
    def test_page(self):
        self.assertEqual({noun}s.page([1, 2, 3], 2), [1, 2])
"""

TEST = """
    def test_{query}_{field}(self):
        items = [{noun}s.{record}("first", {field}={value})]
        self.assertEqual({noun}s.{query}_{field}(items), {value})
"""


@dataclass(frozen=True, slots=True)
class Project:
    """A package with one module for each noun. The first noun's module has the bug."""

    name: str
    nouns: tuple[str, ...]
    fields: tuple[str, ...]

    def module(self, index: int) -> str:
        return f"{self.name}/{self.nouns[index]}s.py"

    def tests(self, index: int) -> str:
        return f"tests/test_{self.nouns[index]}s.py"

    def write(self, folder: Path) -> None:
        """Writes the project into `folder` as a Git repository, since the clients describe one in their prompts."""
        for name, text in self._files().items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        git = [find_program("git"), "-c", "user.name=Ann", "-c", "user.email=ann@example.com"]
        for arguments in (["init", "-b", "main"], ["add", "."], ["commit", "-m", f"Add the {self.name} package"]):
            subprocess.run([*git, *arguments], cwd=folder, env={}, check=True, capture_output=True)

    def _files(self) -> dict[str, str]:
        rng = random.Random(self.name)
        notes = NOTES.format(name=self.name, nouns=", ".join(f"{noun}s" for noun in self.nouns))
        files = {"AGENTS.md": notes, "CLAUDE.md": notes, ".gitignore": "__pycache__/\n"}
        files |= {f"{self.name}/__init__.py": "", "tests/__init__.py": ""}
        for index, noun in enumerate(self.nouns):
            names = {"name": self.name, "noun": noun, "record": noun.title()}
            fields = "\n".join(f"    {field}: int = 0" for field in self.fields)
            source = RECORD.format(**names, fields=fields, page=FIX if index else BUG)
            tests = TESTS.format(**names)
            queries = [(query, field) for query in QUERIES for field in self.fields]
            for query, field in rng.sample(queries, rng.randint(8, 14)):
                source += QUERIES[query].format(**names, field=field)
                tests += TEST.format(**names, query=query, field=field, value=rng.randint(1, 999))
            files |= {self.module(index): source, self.tests(index): tests}
        return files


SHOP = Project("shop", ("order", "invoice", "refund", "parcel"), ("price", "tax", "discount", "weight", "quantity"))
RAILWAY = Project("railway", ("train", "route", "ticket", "signal"), ("delay", "length", "speed", "fare", "load"))
