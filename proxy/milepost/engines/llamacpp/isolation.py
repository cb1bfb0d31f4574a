"""Test whether tenants can share a llama.cpp server, which has no `cache_salt`.

They can if a request that names a slot reaches nothing but that slot, and the slot can be erased.
No route shows `--cache-ram`, so the test pushes a prompt out of a slot and looks whether it comes
back from the prompt cache.
"""

from milepost.engines.base import whole_number
from milepost.engines.llamacpp.driver import LlamaDriver

# Ids that every vocabulary has. The prompts are too short for checkpoints, so even a small cache
# takes them.
PUSHED_OUT = [131, 137, 139, 149]
OTHER = [151]
EXTENDED = [*PUSHED_OUT, 157]


async def slots_stand_alone(driver: LlamaDriver, slot: int) -> bool:
    """Run the test, which prefills ten tokens and leaves the slot erased. Raises StepFailed."""
    await driver.complete(slot, PUSHED_OUT, cache_prompt=False)
    await driver.complete(slot, OTHER, cache_prompt=True)
    answer = await driver.complete(slot, EXTENDED, cache_prompt=True)
    await driver.erase(slot)
    return whole_number(answer, "timings", "cache_n") == 0
