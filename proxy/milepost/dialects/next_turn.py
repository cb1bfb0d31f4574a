"""Read what the model said in a response, and write the request that would follow it."""

from collections.abc import Iterator
from typing import Any

from milepost.dialects.dialect import Dialect
from milepost.dialects.raw_json import parse_document
from milepost.dialects.request import Json

PLACEHOLDER = "."  # stands for the user's next message


def final_text(dialect: Dialect, response: bytes, *, streamed: bool) -> str:
    """Return the text with which a response ends the model's turn, or "" if it calls a tool."""
    if dialect.read_said is None:
        return ""
    pieces = []
    for document in _documents(response, streamed):
        said = dialect.read_said(document)
        if said.calls_tool:
            return ""
        pieces.append(said.text)
    return "".join(pieces)


def next_request(dialect: Dialect, fields: Json, reply: str) -> dict[str, Any] | None:
    """Return a request with its reply and a `PLACEHOLDER` added, or None if it has no history.

    The reply's reasoning is left out, since a template that kept it would have kept the earlier
    turns' too.
    """
    history = fields.get(dialect.history)
    if not isinstance(history, list):
        return None
    added = [{"role": "assistant", "content": reply}, {"role": "user", "content": PLACEHOLDER}]
    return {**fields, dialect.history: [*history, *added]}


def _documents(response: bytes, streamed: bool) -> Iterator[Json]:
    """Yield a whole response, or each event of a stream, if it is a JSON object."""
    texts = [response]
    if streamed:
        lines = response.splitlines()
        texts = [line.removeprefix(b"data:") for line in lines if line.startswith(b"data:")]
    for text in texts:
        document = parse_document(text)
        if isinstance(document, dict):
            yield document
