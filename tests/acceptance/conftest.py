import pytest


@pytest.fixture
async def milepost(llama, milepost_process):
    """`milepost serve` with default settings, before two real engines whose model cannot rewind."""
    engines = [await llama("hybrid", "-np", "2") for _ in range(2)]
    return await milepost_process(*engines)
