"""Working llama.cpp's slots by hand."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import orjson

from milepost.engines.engine import Description, whole_number
from milepost.engines.link import Link
from milepost.engines.slot_files import Read, StepRefused, restore, save
from milepost.steering.stance import Finding
from milepost.steering.vault import Sizes, Vault, Weights, marker_name, vault_id

SCRUB = [5]
TRIAL = [*range(100, 220, 10)]  # ids that every vocabulary has
LONGER = [*TRIAL, *range(220, 252)]
BRANCH = [*TRIAL[:6], 7]
LIKELIEST = 4
LAST_EVENT = 64 * 1024
FIELDS = ("id_slot", "timings", "completion_probabilities")  # or the answer repeats the whole prompt
NO_SAVE_PATH = "it does not save slots; start it with --slot-save-path (a model with a projector cannot)"


class LlamaSlots:
    async def instance(self, link: Link) -> str:
        return instance_of((await link.call("/props")).fields)

    async def read(self, link: Link, slot: int | None, ids: Sequence[int]) -> Read:
        return _as_read(await _complete(link, slot, ids))

    async def scrub(self, link: Link, slot: int, mark: int) -> None:
        await _complete(link, slot, SCRUB, cache_prompt=False, seed=mark)

    async def erase(self, link: Link, slot: int) -> None:
        if (status := (await link.call(f"/slots/{slot}?action=erase", b"{}")).status) != 200:
            raise StepRefused(f"erase gave {status}")

    async def is_marked(self, link: Link, slot: int, mark: int) -> bool:
        seeds = [whole_number(each, "params", "seed") for each in await _slots(link) if each.get("id") == slot]
        return all(seed in (mark, None) for seed in seeds)

    async def busy_slots(self, link: Link) -> set[int] | None:
        slots = await _slots(link)
        return {whole_number(each, "id") or 0 for each in slots if each.get("is_processing")} if slots else None

    async def try_out(
        self, link: Link, name: str, description: Description, vaults: Sequence[Vault]
    ) -> tuple[Finding, Vault | None]:
        # The slot is the engine's choice, so that what it held goes to the host cache.
        first = await _complete(link, None, TRIAL, cache_prompt=False, n_predict=1, n_probs=LIKELIEST, temperature=0)
        slot = _as_read(first).slot
        weights = Weights(repr([card.get("meta") for card in description.cards]), _likeliest(first))
        rewinds = (await self.read(link, slot, BRANCH)).cached > 0
        finding = Finding(description.instance, description.model, description.context, True, aborts=not rewinds)
        try:
            await self.erase(link, slot)
        except StepRefused:
            return replace(finding, reason=NO_SAVE_PATH), None
        for vault in sorted(vaults, key=lambda vault: name not in vault.members):
            with suppress(StepRefused):
                if vault.marker_bytes and vault.weights.match(weights):
                    marker = await restore(link, slot, vault.marker)
                    if marker.tokens == len(TRIAL):
                        return replace(finding, vault=vault.id), vault
        try:
            vault = await _found(link, slot, vault_id(weights, name, {each.id for each in vaults}), weights, rewinds)
        except StepRefused as error:
            return replace(finding, reason=f"a trial save failed ({error}); is its --slot-save-path writable?"), None
        return replace(finding, vault=vault.id), vault


def instance_of(props: Mapping[str, Any]) -> str:
    return str(props.get("media_marker") or "")  # drawn at random by each process


async def _found(link: Link, slot: int, identifier: str, weights: Weights, rewinds: bool) -> Vault:
    """Two lengths give the size of any file. The second stays, as the marker."""
    written = []
    for ids in (LONGER, TRIAL):
        await _complete(link, slot, ids, cache_prompt=False)
        written.append(await save(link, slot, marker_name(identifier)))
        if written[-1].tokens != len(ids):
            raise StepRefused("the slot did not hold the trial prompt")
    long, short = written
    per_token = max(long.size - short.size, 0) / (long.tokens - short.tokens)
    sizes = Sizes(short.size - int(per_token * short.tokens), per_token)
    return Vault(identifier, weights, sizes, rewinds, short.size)


async def _complete(link: Link, slot: int | None, ids: Sequence[int], **options: Any) -> Mapping[str, Any]:
    """The last event. It is streamed with progress, because only then does the engine notice a cancellation."""
    streamed = "n_probs" not in options
    body = {"prompt": list(ids), "n_predict": 0, "cache_prompt": True, "response_fields": FIELDS, **options}
    body |= {"stream": streamed, "return_progress": streamed} | ({} if slot is None else {"id_slot": slot})
    headers = {**link.credentials, "Content-Type": "application/json"}
    async with await link.send("POST", "/completion", headers, orjson.dumps(body), fresh=True) as response:
        tail = b""
        async for chunk in response.content.iter_any():
            tail = (tail + chunk)[-LAST_EVENT:]
    for line in reversed(tail.splitlines()):
        with suppress(orjson.JSONDecodeError):
            event = orjson.loads(line.removeprefix(b"data:"))
            if response.status == 200 and isinstance(event, dict) and whole_number(event, "id_slot") is not None:
                return event
    raise StepRefused(f"/completion gave {response.status} and no result")


def _as_read(event: Mapping[str, Any]) -> Read:
    cached, read = whole_number(event, "timings", "cache_n"), whole_number(event, "timings", "prompt_n")
    if cached is None or read is None:
        raise StepRefused("/completion gave no counts")
    milliseconds = event["timings"].get("prompt_ms")
    return Read(event["id_slot"], cached, read, milliseconds / 1000 if isinstance(milliseconds, int | float) else 0.0)


def _likeliest(event: Mapping[str, Any]) -> tuple[tuple[int, float], ...]:
    try:
        tops = event["completion_probabilities"][0]["top_logprobs"]
        return tuple((int(each["id"]), float(each["logprob"])) for each in tops[:LIKELIEST])
    except (LookupError, TypeError, ValueError):
        raise StepRefused("/completion gave no probabilities, so its weights cannot be told from others") from None


async def _slots(link: Link) -> list[Mapping[str, Any]]:
    answer = await link.call("/slots")
    listed = answer.body if answer.status == 200 and isinstance(answer.body, list) else []
    return [each for each in listed if isinstance(each, dict)]
