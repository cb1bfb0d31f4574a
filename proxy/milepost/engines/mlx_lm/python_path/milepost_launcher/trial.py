"""Test that the installed mlx-lm fits the hooks, on the user's own model, before anyone is served.

A short prompt is sent as a client would send it, in both of the server's ways to generate.
Its slot is saved and restored, and each restored state must give the next token's scores as the
original does.
"""

import copy
import json
import tempfile
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from . import files
from .hooks import TRIAL_SLOT, HookedServer
from .identity import UNKNOWN
from .protocol import SLOT_FIELD, Status
from .routes import Refused
from .slots import Chain

PROMPT = "one two three four five six seven eight"
WAYS: tuple[dict[str, int], ...] = ({}, {"seed": 0})  # a request with a seed is never batched
NEXT_TOKEN = 100  # an id that every vocabulary has
MAX_ERROR = 0.01  # in any score, as a share of the largest


class TriedSaver(HookedServer):
    """A `Saver` that can test itself."""

    def __init__(self, folder: Path) -> None:
        if mx.distributed.init().size() > 1:
            raise Refused("its state is spread over several processes")
        super().__init__(folder)

    def try_out(self, port: int, key: str) -> Status:
        """Test saving and restoring, and measure the model. This waits for the model to load."""
        provider = self.generator.model_provider
        if not provider.cli_args.model:
            raise Refused("it was started without --model, so there is no model to test it on")
        for way in WAYS:
            _complete(port, key, way)
            sizes = self.generator.run_job(self._save_and_restore)
        if provider.identity.startswith(UNKNOWN):
            raise Refused("its model's files cannot be found, or changed while it read them")
        return Status(
            identity=provider.identity,
            rewinds=sizes.rewinds,
            batches=provider.is_batchable and getattr(provider.cli_args, "kv_bits", None) is None,
            token_bytes=sizes.token_bytes,
            state_bytes=sizes.state_bytes,
        )

    def _save_and_restore(self) -> files.Sizes:
        """Try each state of the trial's slot, and leave the server's cache empty."""
        cache = self.generator.prompt_cache
        chain = cache.slots.chain(TRIAL_SLOT)
        if chain is None:
            raise Refused("a trial prompt left nothing in its cache that can be saved")
        with tempfile.TemporaryDirectory(prefix="milepost-") as folder:
            path = Path(folder, "trial.bin")
            self.save_now(TRIAL_SLOT, path)
            cache.trim_to(n_sequences=0)
            for state in (*chain.checkpoints, chain.end):
                self.restore_now(TRIAL_SLOT, path)
                self._compare(chain, state.length, state.layers)
        cache.next_slot = None
        return files.measure(chain.end.layers)

    def _compare(self, chain: Chain, length: int, original: list[Any]) -> None:
        """Resume from the restored file after `length` tokens, as a request would."""
        cache = self.generator.prompt_cache
        cache.next_slot = TRIAL_SLOT
        other_token = NEXT_TOKEN
        while other_token in chain.tokens:
            other_token += 1
        restored, rest = cache.fetch_nearest_cache(None, [*chain.tokens[:length], other_token])
        if len(rest) != 1:
            raise Refused("a restored trial prompt was not reused")
        expected = self._scores(copy.deepcopy(original))
        error = mx.abs(self._scores(restored) - expected).max().item()
        is_alike = error <= MAX_ERROR * mx.abs(expected).max().item()
        if not is_alike:
            raise Refused("a restored trial prompt gave another answer")

    def _scores(self, layers: list[Any]) -> Any:
        model = self.generator.model_provider.model
        own_layers = layers[: len(make_prompt_cache(model))]  # a draft model's come after them
        return model(mx.array([[NEXT_TOKEN]]), cache=own_layers).astype(mx.float32)


def _complete(port: int, key: str, more_fields: dict[str, int]) -> None:
    """Send the trial's prompt to this process's own server."""
    fields = {"prompt": PROMPT, "max_tokens": 1, "temperature": 0, SLOT_FIELD: TRIAL_SLOT}
    body = json.dumps(fields | more_fields)
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/completions", body, {"Authorization": f"Bearer {key}"})
        response = connection.getresponse()
        response.read()
    if response.status != HTTPStatus.OK:
        raise Refused(f"it answered a trial prompt with status {response.status}")
