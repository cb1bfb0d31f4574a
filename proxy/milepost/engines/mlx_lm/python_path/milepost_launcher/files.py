"""A slot as a file, which mlx-lm's own functions write and read. Call these where it generates.

The file is a prompt cache in safetensors, whose metadata has a `Header` as JSON. Its layers are
those of the slot's end, and then for each checkpoint only those that cannot be taken back. The
others are made by trimming the end's, so each token's keys and values are stored once.
"""

import copy
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models import cache as stock

from .identity import ModelKey
from .routes import Refused
from .slots import Chain, State

VERSION = 1
METADATA_KEY = "milepost"
PRIVATE = 0o600
REWINDING = ("KVCache", "QuantizedKVCache")  # the kinds of layer that keep every token
PADDED = (*REWINDING, "RotatingKVCache")  # those with spare rows, which may be another prompt's


@dataclass(frozen=True)
class Header:
    """What a file holds."""

    version: int
    identity: str
    model: ModelKey
    tokens: list[int]
    n_layers: int
    own_layers: list[int]  # the indices of those that each checkpoint has of its own
    checkpoints: list[tuple[str, int]]  # role and length


class Sizes(NamedTuple):
    """What a model's state takes up."""

    token_bytes: int
    state_bytes: int
    rewinds: bool


def can_be_read_back(layers: Sequence[Any]) -> bool:
    """Tell whether mlx-lm could load these layers. It cannot if a model has a kind of its own."""
    return all(getattr(stock, type(part).__name__, None) is type(part) for part in _parts(layers))


def write(path: Path, chain: Chain, model: ModelKey) -> None:
    """Write a file that only this user can read."""
    end = chain.end.layers
    own_layers = [index for index, layer in enumerate(end) if not layer.is_trimmable()]
    checkpoints: list[State] = []
    if own_layers:
        checkpoints = chain.checkpoints
    layers = [*end, *(state.layers[index] for state in checkpoints for index in own_layers)]
    places = [(state.role, state.length) for state in checkpoints]
    header = Header(VERSION, chain.identity, model, chain.tokens, len(end), own_layers, places)
    metadata = {METADATA_KEY: json.dumps(asdict(header))}
    write_private(path, b"")  # mlx keeps the mode of a file that is there
    with _as_safetensors(path) as name:
        stock.save_prompt_cache(name, [_without_padding(layer) for layer in layers], metadata)


def read(path: Path) -> tuple[Chain, ModelKey]:
    """Read a file into memory, and return it with the key of the model that wrote it."""
    with _as_safetensors(path) as name:
        layers, metadata = stock.load_prompt_cache(name, return_metadata=True)
        mx.eval([layer.state for layer in layers])
    fields = json.loads(metadata[METADATA_KEY])
    if fields["version"] != VERSION:
        raise Refused("the file is another release's")
    header = Header(**fields)

    end = State("assistant", len(header.tokens), layers[: header.n_layers])
    stored = iter(layers[header.n_layers :])
    checkpoints = []
    for role, length in header.checkpoints:
        own = {index: next(stored) for index in header.own_layers}
        if taken_back := _taken_back(end, length, own):
            checkpoints.append(State(role, length, taken_back))
    return Chain(header.identity, header.tokens, end, checkpoints), header.model


def write_private(path: Path, data: bytes) -> None:
    """Write a file that only this user can read, and never through a link."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
    with os.fdopen(os.open(path, flags, PRIVATE), "wb") as file:
        os.fchmod(file.fileno(), PRIVATE)
        file.write(data)


def measure(layers: Sequence[Any]) -> Sizes:
    """Work out from any one entry what a long one will take up."""
    token_bytes = 0
    state_bytes = 0
    parts = _parts(layers)
    for part in parts:
        if part.empty():
            continue
        if getattr(part, "keys", None) is None:
            state_bytes += part.nbytes
            continue
        _, keys = tree_flatten([part.keys])[0]
        row_bytes = part.nbytes // keys.shape[2]
        if window := getattr(part, "max_size", None):
            state_bytes += row_bytes * window
        else:
            token_bytes += row_bytes
    return Sizes(token_bytes, state_bytes, all(type(part).__name__ in REWINDING for part in parts))


def _taken_back(end: State, length: int, own: dict[int, Any]) -> list[Any] | None:
    """Return a checkpoint's layers: its `own`, and the end's others trimmed, if they can be."""
    surplus = end.length - length
    layers = []
    for index, layer in enumerate(end.layers):
        if index in own:
            layers.append(own[index])
            continue
        trimmed = copy.deepcopy(layer)  # which shares the arrays' memory
        if not trimmed.empty() and trimmed.trim(surplus) != surplus:
            return None
        layers.append(trimmed)
    return layers


def _without_padding(layer: Any) -> Any:
    """Return a layer without the rows past its end. The server's own is left as it is."""
    layer = copy.copy(layer)
    if hasattr(layer, "caches"):
        layer.caches = [_without_padding(part) for part in layer.caches]
    elif type(layer).__name__ in PADDED and not layer.empty():
        layer.keys, layer.values = layer.keys_and_values()
    return layer


def _parts(layers: Sequence[Any]) -> list[Any]:
    """List some layers' caches. A layer with both attention and a recurrent state has two."""
    return [part for layer in layers for part in getattr(layer, "caches", [layer])]


@contextmanager
def _as_safetensors(path: Path) -> Iterator[str]:
    """Yield another name for a file, since mlx goes by the suffix."""
    with tempfile.TemporaryDirectory(prefix="milepost-") as folder:
        link = Path(folder, "slot.safetensors")
        link.symlink_to(path.absolute())
        yield str(link)
