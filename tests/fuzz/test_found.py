"""The fuzzers' starting points, and every input with which they have broken a parser."""

from pathlib import Path

import pytest

from benchmarks.fuzz_targets import TARGETS, seeds

CASES = [pytest.param(name, seed, id=name) for name, found in seeds().items() for seed in found]
CASES += [
    pytest.param(p.name.partition("-")[0], p.read_bytes(), id=p.name[:24])
    for p in sorted(Path(__file__).parent.glob("found/*"))
]


@pytest.mark.parametrize(("target", "data"), CASES)
def test_the_parser_keeps_its_promise(target, data):
    TARGETS[target](data)
