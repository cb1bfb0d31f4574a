"""The requests that a client sent, and their form on disk: one JSON line each, in the order of the replay."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from rig.clients.streams import Json

Kind = Literal["main", "subagent", "side"]


@dataclass(frozen=True, slots=True)
class Request:
    """One request as the client sent it, without the headers that belong to its connection."""

    session: str  # the project's name
    kind: Kind
    path: str  # with its query
    headers: dict[str, str]
    body: Json


def save(requests: list[Request], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".part")
    draft.write_text("".join(json.dumps(asdict(request)) + "\n" for request in requests))
    draft.replace(path)


def load(path: Path) -> list[Request]:
    return [Request(**json.loads(line)) for line in path.read_text().splitlines()]
