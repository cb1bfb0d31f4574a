"""A whole engine: it has a setting, reads one request field, adds another, and gives one piece of advice."""

from dataclasses import dataclass

from milepost.config.kinds import integer
from milepost.config.option import setting
from milepost.core.errors import Advice
from milepost.engines.base import Engine, owned_by
from milepost.engines.mirrors.entries import EntryMirror
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator


@dataclass(frozen=True)
class ToyOptions:
    toy_entries: int = setting(1, integer(1), "Prompts that it keeps.")


class Toy(Engine):
    name = "toy"
    options_type = ToyOptions

    @classmethod
    def recognises(cls, cards):
        return owned_by(cards, "toy")

    def mirror(self, max_entries):
        return EntryMirror(MemoryTypeEstimator.of(self.settings), self.options.toy_entries)

    def read_fields(self, fields, dialect, prompt):
        return {"toy_quiet": bool(fields.get("toy_quiet"))}

    def hint_fields(self, request, candidate, fields):
        return {} if request.engine["toy_quiet"] else {"toy_resume_at": candidate.reuse}

    def advice(self, uncounted):
        if self.options.toy_entries < 4:
            yield Advice("It keeps few prompts", "Start it with --toy-entries 4.")
